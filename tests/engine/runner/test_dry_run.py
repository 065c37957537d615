"""The dry run against what the back ends really take from scratch."""

from dataclasses import replace

import pytest

from moe_engine._native import MAX_ROWS
from moe_engine.arithmetic import round_up
from moe_engine.memory.scratch import ALIGNMENT, Scratch
from moe_engine.model_file.header import read_gguf
from moe_engine.models import build_model
from moe_engine.ops.phase import Phase, prefill_phase
from moe_engine.runner.batch import Feed, table_bytes
from moe_engine.runner.dry_run import measure_decode, measure_prefill
from moe_engine.runner.memory_plan import (
    CPU_PACING,
    GPU_PACING,
    chunk_scratch_bytes,
    counting_ops,
    decode_scratch_bytes,
    fitting_chunk,
)
from moe_engine.sampling.sampler import Draw
from standins import qwen
from tests.support.engine.driver import running
from tests.support.engine.headers import hollow_header

variants = pytest.mark.parametrize(
    "variant",
    ["default", "dense", "granite", "gpt_oss", "gemma", "glm_flash", "qwen4", "deepseek41"],
)


@pytest.fixture
def levels(monkeypatch):
    """The bytes in use after each take from an engine's scratch."""
    seen = []
    take = Scratch.take

    def watched(self, nbytes):
        address = take(self, nbytes)
        if type(self) is Scratch:
            seen.append(sum(self._used))
        return address

    monkeypatch.setattr(Scratch, "take", watched)
    return seen


@variants
def test_a_chunk_takes_what_was_measured(tiny_model, tuned_backend, variant, levels):
    tokens = {"cpu": 150, "emulated": 2, "cuda": 2100}[tuned_backend]  # two tiles, if it is quick
    with running(tiny_model(variant), tuned_backend, draft_tokens=1) as engine:
        runner = engine.runner
        pacing = runner.pacing
        # With the chunk's own length as the context, the dry run's page table is the real one.
        for count, whole in [(tokens, None), (min(tokens, 500), 500)]:
            config = replace(runner.model.config, trained_context=count)
            model = replace(runner.model, config=config)
            levels.clear()
            runner.ops.scratch.trim()
            held = runner.arena.use["scratch"]
            runner.prefill(Feed(runner.sequences.create(), [7] * count), whole=whole)
            ops = counting_ops(model, pacing)
            use = measure_prefill(model, ops, prefill_phase(whole), count, pacing.tile_rows)
            assert max(levels) == use.peak
            assert runner.arena.use["scratch"] - held <= chunk_scratch_bytes(model, pacing, count)


@variants
def test_a_decode_step_takes_what_was_measured(tiny_model, tuned_backend, variant, levels):
    with running(tiny_model(variant), tuned_backend, draft_tokens=1) as engine:
        runner = engine.runner
        model = runner.model
        sequence = runner.sequences.create()
        levels.clear()  # of a card's self-test
        runner.decode([Feed(sequence, [7] * MAX_ROWS)], [Draw()])
        if model.draft_head:
            runner.draft(sequence, 7, 1)
        measured = measure_decode(model, counting_ops(model, runner.pacing))
        if tuned_backend == "cpu":
            assert max(levels) == measured + round_up(table_bytes(MAX_ROWS, 1), ALIGNMENT)
        else:
            assert max(levels) == measured - 4 * MAX_ROWS * model.hidden  # inputs lie elsewhere
        assert max(levels) <= decode_scratch_bytes(model, runner.pacing)


@pytest.mark.parametrize("pacing", [CPU_PACING, GPU_PACING])
def test_a_chosen_chunk_fits_its_room(tiny_model, pacing):
    model = build_model(read_gguf(tiny_model("dense")))
    for room in (chunk_scratch_bytes(model, pacing, tokens) for tokens in (64, 300, 1000)):
        for left in (1, 65, 513, 1500, 20_000):
            assert (
                chunk_scratch_bytes(model, pacing, fitting_chunk(model, pacing, room, left)) <= room
            )


def test_a_chunk_that_starts_in_the_decode_block_borrows_no_more_than_planned(tmp_path):
    """At these widths, 1,350 tokens borrow 28 MiB more with the decode block than without."""
    size = replace(qwen.SIZES["full"], hidden=3072, heads=32, value_heads=64, expert_width=1024)
    model = build_model(hollow_header(tmp_path, qwen.blueprint(size)))
    for tokens in range(1300, 1400, 10):
        ops = counting_ops(model, GPU_PACING, decode_scratch_bytes(model, GPU_PACING))
        use = measure_prefill(model, ops, Phase.PREFILL, tokens, GPU_PACING.tile_rows)
        assert use.blocks <= chunk_scratch_bytes(model, GPU_PACING, tokens)
