"""Decoding uploads the next layer's likely experts while its mixer runs, and no bit changes."""

import contextlib
import ctypes
import time
from dataclasses import replace

import numpy as np
import pytest

from moe_engine.backends.cuda.driver import CudaError
from moe_engine.host import cores
from moe_engine.memory.arena import Refused
from moe_engine.memory.base import MIB
from moe_engine.runner.batch import Feed
from moe_engine.sampling.sampler import Draw
from standins import qwen
from standins.writer import write_standin
from tests.support.engine import emulator
from tests.support.engine.driver import running
from tests.support.engine.small_models import HYBRID

pytestmark = pytest.mark.slow

LAYERS, EXPERTS, USED = 4, 24, 4
TOKENS = list(range(3, 15))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    shape = replace(HYBRID, layers=LAYERS, experts=EXPERTS, experts_used=USED)
    return write_standin(tmp_path_factory.mktemp("early") / "m.gguf", qwen.blueprint(shape, False))


@pytest.fixture
def start(path, monkeypatch):
    """Starts a warm engine whose guesses are right. VRAM holds 6 experts, and a row takes 4."""
    monkeypatch.setattr(emulator, "EmulatedGpu", emulator.OverlappingGpu)

    @contextlib.contextmanager
    def started(backend="emulated", **settings):
        given = {"experts_vram": 2 * MIB, "context": 1024, "threads": 1} | settings
        with running(path, backend, **given) as engine:
            runner = engine.runner
            look_up = runner.embeddings.look_up
            runner.embeddings.look_up = lambda tokens: 1e3 * look_up(tokens)  # blocks add little
            while runner.warm():
                pass
            yield runner

    if not cores.leaves_a_cpu(1):
        pytest.skip("the copier needs a second CPU")
    return started


def decode(runner, rows=1):
    sequence = runner.sequences.create()
    logits = []
    for first in range(0, len(TOKENS), rows):
        runner.decode([Feed(sequence, TOKENS[first : first + rows])], [Draw()])
        logits += map(runner.logits, range(rows))
        assert runner.experts.cache.consistent()
    return np.stack(logits)


def replace_early_copies(runner, instead):
    link = runner._link
    copy = link.copy

    def each(stream, given, **more):
        is_early = link._is_copier and stream is link._early
        return instead(copy, stream, given) if is_early else copy(stream, given, **more)

    link._early = object()
    link.copy = each


@pytest.mark.parametrize("rows", [1, 4])
def test_right_and_wrong_guesses_give_the_same_bits(start, gpu_backend, rows):
    with start(gpu_backend, upload_share=0.5) as runner:
        expected = decode(runner, rows)
        assert runner._link.service.early.count == 0  # a fixed share is kept
    with start(gpu_backend, experts_vram=2 * rows * MIB) as runner:
        early = runner._link.service.early

        def right_share():
            """A card's tiny steps may end before the copier has begun, so it takes many."""
            count, right = early.count, early.right
            for _ in range(500):
                assert np.array_equal(decode(runner, rows), expected)
                if early.count > count + 20:
                    return (early.right - right) / (early.count - count)
            pytest.fail("hardly any expert was uploaded early")

        assert right_share() > 0.8
        prefetcher = runner.experts.compute.prefetcher
        prefetcher.kept_share, prefetcher.wrong_share = 0, 1
        assert right_share() < 0.2


def test_an_expert_that_a_guess_brought_counts_as_a_miss(start):
    with start() as runner:
        decode(runner)
        stats = runner.expert_stats()
        assert stats.vram_hits + stats.ram_hits == len(TOKENS) * LAYERS * USED
        assert stats.ram_hits >= stats.uploads >= runner._link.service.early.right > stats.vram_hits


def test_a_slot_is_not_read_while_its_copy_is_late(start):
    def late(copy, stream, given):
        target, _, nbytes = given
        ctypes.memset(target, 0xFF, nbytes)
        time.sleep(0.05)
        copy(stream, given)

    with start(upload_share=0) as runner:
        expected = decode(runner)
    with start() as runner:
        replace_early_copies(runner, late)
        assert np.array_equal(decode(runner), expected)
        assert runner._link.service.early.right > 0


@pytest.mark.parametrize("error", [CudaError, Refused])
def test_a_failed_copy_is_a_fault_and_leaves_no_slot_half_filled(start, error):
    """A refusal would have the scheduler repeat the step, whose state has moved on."""

    def fail(copy, stream, given):
        target, _, nbytes = given
        ctypes.memset(target, 0xFF, nbytes)
        raise error("the copy failed")

    with start(upload_share=0) as runner:
        expected = decode(runner)
    with start() as runner:
        link = runner._link
        replace_early_copies(runner, fail)
        with pytest.raises(CudaError):
            decode(runner)
        link.uploads_early = False
        assert np.array_equal(decode(runner), expected)


def test_nothing_is_uploaded_early_while_experts_are_on_disk(start):
    with start(experts_ram=10 * MIB) as runner:
        decode(runner)
        assert runner.expert_stats().ram_slots < LAYERS * EXPERTS
        assert runner._link.service.early.count == 0


def test_nothing_is_uploaded_early_without_a_cpu_for_the_copier(start, monkeypatch):
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda pid: {0})
    with start() as runner:
        decode(runner)
        assert runner._link.service.early.count == 0


@pytest.mark.parametrize(("experts_vram", "are_loaded"), [(None, False), (0, True)])
def test_the_routers_are_loaded_unless_vram_holds_every_expert(start, experts_vram, are_loaded):
    with start(experts_vram=experts_vram) as runner:
        assert bool(runner.experts.compute.prefetcher.depth) == are_loaded
