"""Results depend on the request alone: not on caches, batches or how a prompt was cut."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

from moe_engine import _native
from moe_engine._native import DELTA_CHUNK
from moe_engine.memory.base import MIB
from moe_engine.runner.batch import Feed
from moe_engine.runner.memory_plan import make_plan
from moe_engine.sampling.sampler import Draw
from tests.support.engine.driver import feed, logits, relative_error, running
from tests.support.engine.greedy_run import TOKENS, greedy


@pytest.fixture
def case(tiny_model):
    """A model and a number of tokens that the back end gets through quickly."""
    return lambda backend, variant="default": (
        (tiny_model("granite"), 12) if backend == "emulated" else (tiny_model(variant), 120)
    )


@pytest.fixture
def few_working_slots(monkeypatch):
    """The tiny models would otherwise fit in the smallest RAM tier."""
    monkeypatch.setattr("moe_engine.experts.layout.MOVING_EXPERTS", 4)


@pytest.mark.usefixtures("few_working_slots")
@pytest.mark.parametrize("variant", ["default", "all_types", "other_types", "fused"])
def test_the_smallest_cache_gives_the_same_bits_on_the_cpu(tiny_model, variant):
    with running(tiny_model(variant)) as engine:
        expected = greedy(engine, 40, warm=True)
        assert engine.runner.expert_stats().disk_hits == 0
    with running(tiny_model(variant), experts_ram=0, threads=1) as engine:
        assert np.array_equal(greedy(engine, 40), expected)
        assert engine.runner.expert_stats().disk_hits > 20 or variant.endswith("_types")


@pytest.mark.usefixtures("few_working_slots")
@pytest.mark.parametrize("variant", ["default", "all_types", "outliers"])
def test_every_tier_and_split_gives_the_same_bits(case, gpu_backend, variant):
    if gpu_backend == "emulated" and variant != "default":
        pytest.skip("too slow without a GPU")
    path, count = case(gpu_backend, variant)
    with running(path, gpu_backend) as engine:
        expected = greedy(engine, count, warm=True)
        stats = engine.runner.expert_stats()
        assert stats.in_vram == stats.total and stats.ram_hits == stats.disk_hits == 0
    with running(path, gpu_backend, experts_vram=0) as engine:
        assert np.array_equal(greedy(engine, count), expected)
        assert engine.runner.expert_stats().vram_hits == 0
    for share in (None, 0, 1):
        small = {"experts_vram": (8 if count < 100 else 24) * MIB, "experts_ram": 0}
        with running(path, gpu_backend, upload_share=share, **small) as engine:
            assert np.array_equal(greedy(engine, count, warm=share == 1), expected), share
            stats = engine.runner.expert_stats()
            assert stats.ram_hits and stats.disk_bytes and (stats.uploads > 0) == (share != 0)
            assert share != 0 or stats.promotions >= stats.in_vram > 0


@pytest.mark.usefixtures("few_working_slots")
def test_borrowing_from_the_slots_changes_nothing(case, tuned_backend):
    path, count = case(tuned_backend)
    with running(path, tuned_backend) as engine:
        expected = greedy(engine, count)
    with running(path, tuned_backend) as engine:
        arena, slots = engine.runner.arena, set()
        full, least = arena.lender.nbytes, arena.lender.least_bytes

        def lend(step):
            size = least + (full - least) * [1, 4, 0, 2][step // 2 % 4] // 4
            arena.lender.shrink(size)
            arena.lender.grow(size)
            assert arena.use["experts"] <= size
            stats = engine.runner.expert_stats()
            slots.add((stats.vram_slots, stats.ram_slots))

        assert np.array_equal(greedy(engine, count, True, lend), expected)
        assert len(slots) >= 3


def test_a_prompt_gives_the_same_bits_however_it_is_cut(case, tuned_backend):
    path, count = case(tuned_backend)
    tokens = TOKENS[: 3 * count]
    whole = logits(path, tokens, tuned_backend, [len(tokens)])
    # Only the card's case has DeltaNet layers that work in chunks.
    cuts = [7 * DELTA_CHUNK, DELTA_CHUNK] if tuned_backend == "cuda" else [count + 1, 2]
    cuts.append(len(tokens) - sum(cuts))
    assert np.array_equal(logits(path, tokens, tuned_backend, cuts), whole)
    if tuned_backend == "cpu":
        assert np.array_equal(logits(path, tokens, "cpu", [count]), whole)


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_short_prompts_agree_with_the_reference(tiny_model, gpu_backend, share):
    path, tokens, rows = tiny_model("granite_f32"), TOKENS[:45], []
    with running(path, gpu_backend, kv_type="f32", experts_vram=0, upload_share=share) as engine:
        runner, sequence = engine.runner, engine.runner.sequences.create()
        while runner.warm():
            pass
        for part in (tokens[:43], tokens[43:]):
            runner.prefill(Feed(sequence, part), on_logits=rows.extend, whole=45)
    expected = logits(path, tokens, "reference", [45], kv_type="f32")
    assert np.median(list(map(relative_error, rows, expected))) < 2e-3


def test_a_long_prompts_bits_do_not_depend_on_how_experts_are_grouped(tiny_model, gpu_backend):
    """A row's first expert in each group is added by its product, and the others afterwards."""
    found = []
    with running(tiny_model("granite"), gpu_backend) as engine:
        runner = engine.runner
        layout = runner.ops.experts
        for size in (layout.group_size, 3, 1):
            layout.group_size = size
            found.append([])
            runner.prefill(Feed(runner.sequences.create(), TOKENS[:7]), found[-1].extend)
    assert np.array_equal(found[0], found[1]) and np.array_equal(found[0], found[2])


def test_rows_do_not_depend_on_their_batch(case, tuned_backend):
    with running(case(tuned_backend)[0], tuned_backend) as engine:
        runner, create = engine.runner, engine.runner.sequences.create
        texts = TOKENS[:6], TOKENS[10:13], TOKENS[20:22]
        alone = [feed(runner, create(), text)[-1] for text in texts]
        sequences = [create() for _ in texts]
        feed(runner, sequences[0], texts[0][:3])
        feeds = [Feed(s, text[len(s.tokens) :]) for s, text in zip(sequences, texts, strict=True)]
        tokens = runner.decode(feeds, [Draw(), Draw(forced=5), Draw()])
        assert np.array_equal([runner.logits(row) for row in (2, 5, 7)], alone)
        assert tokens == [alone[0].argmax(), 5, alone[2].argmax()]


def test_the_hybrid_model_on_the_emulated_gpu(tiny_model):
    path, tokens = tiny_model("f32"), TOKENS[:7]
    expected = logits(path, tokens, "reference", kv_type="f32")
    assert relative_error(logits(path, tokens, "emulated", [5], kv_type="f32"), expected) < 3e-3


def test_buffered_reads_give_the_same_bits(tiny_model, monkeypatch):
    expected = logits(tiny_model(), TOKENS[:20], "cpu", [15])
    reader = _native.Reader
    monkeypatch.setattr(_native, "Reader", lambda path, threads, _: reader(path, threads, False))
    assert np.array_equal(logits(tiny_model(), TOKENS[:20], "cpu", [15]), expected)


def test_embeddings_read_on_demand_give_the_same_bits(tiny_model, monkeypatch):
    expected = logits(tiny_model(), TOKENS[:90], "cpu", [40, 30])
    monkeypatch.setattr("moe_engine.runner.embedding.LARGEST_GAP_BYTES", 4000)
    monkeypatch.setattr(
        "moe_engine.backends.device_choice.make_plan",
        lambda *given: replace(make_plan(*given), embedding_rows=16),
    )
    assert np.array_equal(logits(tiny_model(), TOKENS[:90], "cpu", [40, 30]), expected)


@pytest.mark.parametrize("chunks", [(), (4,)])
def test_a_failed_read_is_an_error_and_poisons_nothing(case, tuned_backend, tmp_path, chunks):
    original = case(tuned_backend)[0]
    path = shutil.copy(original, tmp_path / "model.gguf")
    with running(path, tuned_backend) as engine:
        runner = engine.runner
        os.truncate(path, runner.model.experts.layers[1].down.offset + 5000)
        with pytest.raises(_native.ReadError, match="shrunk"):
            feed(runner, runner.sequences.create(), TOKENS[:4], chunks)
        shutil.copyfile(original, path)
        again = feed(runner, runner.sequences.create(), TOKENS[:4], chunks)
        assert runner.experts.cache.consistent()
    assert np.array_equal(again, logits(original, TOKENS[:4], tuned_backend, chunks))
