"""Planning within the memory limits, and keeping to them."""

import re

import numpy as np
import pytest

from moe_engine.backends.cuda.probe import GpuUnusable
from moe_engine.errors import UserError
from moe_engine.host import machine
from moe_engine.memory.arena import Arena, OutOfMemory
from moe_engine.memory.base import MIB
from moe_engine.memory.host import HostMemory, view
from moe_engine.model_file.header import read_gguf
from moe_engine.models import build_model
from moe_engine.protocol import EngineSettings
from moe_engine.runner.batch import Feed
from moe_engine.runner.memory_plan import (
    CPU_PACING,
    GPU_PACING,
    Budget,
    DoesNotFit,
    chunk_scratch_bytes,
    cut_tokens,
    even_chunk,
    fitting_chunk,
    make_plan,
)
from moe_engine.sampling.sampler import Draw
from tests.support.engine.driver import running

SETTINGS = EngineSettings(model_path="")


@pytest.fixture
def model(tiny_model):
    return build_model(read_gguf(tiny_model()))


def suggested(error):
    return int(re.search(r"to (\d+)MiB or more", str(error))[1]) * MIB


def test_a_refusal_names_a_limit_that_works(model):
    with pytest.raises(DoesNotFit, match=r"limits\.ram allows 64 MiB") as caught:
        make_plan(model, SETTINGS, Budget(64 * MIB, 10 * MIB), None)
    plan = make_plan(model, SETTINGS, Budget(suggested(caught.value), 10 * MIB), None)
    assert 1024 <= plan.context < SETTINGS.context and "raise limits.ram by" in plan.notes[0]
    more = int(re.search(r"by (\d+) MiB", plan.notes[0])[1]) * MIB
    plan = make_plan(model, SETTINGS, Budget(suggested(caught.value) + more, 10 * MIB), None)
    assert (plan.context, plan.notes) == (SETTINGS.context, ())


def test_chunks_are_even():
    assert even_chunk(1024, largest=1024, cut=1) == 1024
    assert even_chunk(1025, largest=1024, cut=1) == 513


def test_whole_cuts_add_no_chunk_and_leave_no_scrap():
    for tokens in range(65, 700):
        chunks = []
        while left := tokens - sum(chunks):
            chunks.append(even_chunk(left, largest=64, cut=16))
        assert len(chunks) == -(-tokens // 64) and min(chunks) > 30 and max(chunks) <= 64
        assert all(chunk % 16 == 0 for chunk in chunks[:-1])


def test_only_deltanet_on_a_gpu_limits_the_cuts(model, tiny_model):
    granite = build_model(read_gguf(tiny_model("granite")))
    assert cut_tokens(model, CPU_PACING) == cut_tokens(granite, GPU_PACING) == 1
    assert cut_tokens(model, GPU_PACING) == 16 and GPU_PACING.tile_rows % 16 == 0


def test_passes_are_even_and_fit(model):
    room = chunk_scratch_bytes(model, GPU_PACING, 4096)
    assert fitting_chunk(model, GPU_PACING, room, 3000) == 3000
    assert fitting_chunk(model, GPU_PACING, room, 9000) == 3008
    assert fitting_chunk(model, GPU_PACING, 1 << 40, 9000) == 9000


def test_a_length_between_two_powers_of_two_saves_a_chunk(model):
    room = chunk_scratch_bytes(model, GPU_PACING, 12_288)
    assert room < chunk_scratch_bytes(model, GPU_PACING, 16_384)
    assert fitting_chunk(model, GPU_PACING, room, 24_000) == 12_000


def test_the_smallest_limit_serves_its_whole_context(tiny_model, tuned_backend, monkeypatch):
    monkeypatch.setattr(machine, "resident_bytes", lambda: 0)
    key = "ram_limit" if tuned_backend == "cpu" else "vram_limit"
    path, count = (
        (tiny_model("granite"), 70) if tuned_backend == "emulated" else (tiny_model(), 1023)
    )
    with pytest.raises(DoesNotFit) as caught, running(path, tuned_backend, **{key: MIB}):
        pass
    with running(path, tuned_backend, **{key: suggested(caught.value)}) as engine:
        runner, arena = engine.runner, engine.runner.arena
        sequence = runner.sequences.create()
        runner.sequences.grow(sequence, engine.context)
        while left := count - len(sequence.tokens):
            tokens = runner.next_chunk(sequence, left)
            runner.prefill(Feed(sequence, [7] * tokens))
            assert arena.free_bytes >= 0
        borrowed = arena.use["scratch"]
        assert runner.decode([Feed(sequence, [7])], [Draw()])[0] >= 0
        assert arena.use["scratch"] < borrowed or tuned_backend == "cpu"


def test_a_card_too_small_for_the_trunk_leaves_it_to_the_cpu(tiny_model):
    with running(tiny_model("granite"), "emulated", device="auto", vram_limit=MIB) as engine:
        assert engine.device == "cpu"
        assert "running on the CPU, because limits.vram allows 1 MiB" in engine.notes[0]


def test_an_unusable_gpu_is_reported(tiny_model, monkeypatch):
    def refuse():
        raise GpuUnusable("it is asleep; wake it")

    monkeypatch.setattr("moe_engine.backends.cuda.probe.open_gpu", refuse)
    with running(tiny_model("granite"), device="auto") as engine:
        assert engine.notes == ("running on the CPU, because it is asleep; wake it",)
    with pytest.raises(UserError, match="wake it, or"), running(tiny_model("granite"), "cuda"):
        pass


def test_an_arena_counts_and_really_returns_memory():
    arena = Arena(HostMemory(), 70 * MIB)
    block = arena.allocate("kv", 64 * MIB)
    view(block.address, np.uint8, block.nbytes)[:] = 1
    with pytest.raises(OutOfMemory, match="no room for 7 MiB of state within 70 MiB"):
        arena.allocate("state", 7 * MIB)
    before = machine.resident_bytes()
    arena.free(block)
    assert before - machine.resident_bytes() > 60 * MIB and arena.free_bytes == 70 * MIB


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/a/b", {"a/memory.max": "500", "a/b/memory.max": "max"}, 500),
        ("0::/a", {"a/memory.max": "max"}, None),
        ("4:cpu:/x\n3:memory:/a", {"memory/a/memory.limit_in_bytes": "700"}, 700),
        ("3:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
    ],
)
def test_cgroup_limits(tmp_path, membership, files, limit):
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert machine.cgroup_ram_limit(tmp_path / "membership", tmp_path) == limit
