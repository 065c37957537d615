"""A prefill keeps the disk busy, and keeps what its reply will want."""

import os
import shutil
import subprocess
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from moe_engine import _native
from moe_engine.experts.read_ahead import LEAST_LEAD, SWEEPING_ROWS, ReadAhead
from moe_engine.runner.batch import Feed
from moe_engine.sampling.sampler import Draw
from standins import qwen
from standins.writer import write_standin
from tests.support.engine.driver import feed, running
from tests.support.engine.edited_weights import edited
from tests.support.engine.scheduler_rig import rig, words
from tests.support.engine.small_models import HYBRID
from tests.support.paths import ROOT, SUPPORT

pytestmark = pytest.mark.slow

LAYERS, EXPERTS = 6, 16
SLOTS = 56  # 16 to work in, and 10 to read ahead into
PROMPT = words(40, 1)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    shape = replace(HYBRID, layers=LAYERS, experts=EXPERTS, experts_used=4)
    return write_standin(tmp_path_factory.mktemp("ahead") / "m.gguf", qwen.blueprint(shape, False))


@pytest.fixture(scope="module")
def small(path):
    """Settings under which experts are on disk."""
    with running(path) as engine:
        (pool,) = engine.runner.model.experts.pools
    ram = SLOTS * pool.slot_bytes
    return {"experts_ram": ram, "experts_vram": 0, "context": 1024, "threads": 1}


def await_arrival(store):
    """Waits until every expert with a slot is there, without asking for any."""
    deadline = time.monotonic() + 60
    while any(
        store.cache.slot(_native.Tier.RAM, expert) >= 0 and not store.cached(expert)
        for expert in range(LAYERS * EXPERTS)
    ):
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_a_needed_read_never_waits_behind_reads_ahead(tmp_path):
    sources = SUPPORT / "engine/reader_order.cpp", ROOT / "engine/csrc/reader.cpp"
    includes = [f"-I{ROOT / 'engine' / folder}" for folder in ("csrc", "moe_engine/include")]
    program = tmp_path / "reader_order"
    compiler = os.environ.get("CXX", "c++")
    flags = "-std=c++20", "-pthread", "-U_FORTIFY_SOURCE"
    subprocess.run([compiler, *flags, *includes, *sources, "-o", program], check=True)
    for urgency in ("ahead", "guess"):
        printed = subprocess.check_output([program, urgency], text=True, timeout=60)
        assert printed == "cancelled b, started aNdc, read 4\n"
    assert subprocess.check_output([program, "long"], text=True, timeout=60) == "started aaaN\n"


@pytest.mark.parametrize("whole", [None, len(PROMPT)], ids=["long", "short"])
def test_the_next_layer_is_read_before_its_router_has_run(path, small, tuned_backend, whole):
    with running(path, tuned_backend, **small) as engine:
        runner = engine.runner
        experts = runner.experts
        before = experts.stats().disk_bytes
        rows, held = [], []
        chunk = Feed(runner.sequences.create(), PROMPT)
        for layer in runner.prefill_in_parts(chunk, rows.extend, whole):
            if layer is not None and layer + 1 < LAYERS:
                await_arrival(experts.store)
                held.append(experts.store.held_ahead)
                assert np.count_nonzero(list(experts.store.places(layer + 1))) >= held[-1]
        assert held == [(SLOTS - EXPERTS) // 4] * (LAYERS - 1)
        assert experts.store.held_ahead == 0 and experts.cache.consistent()
        one_sweep = sum(layer.nbytes + 3 * _native.SECTOR for layer in experts.layout.layers)
        assert experts.stats().disk_bytes - before <= EXPERTS * one_sweep
        expected = []
        experts.read_ahead = lambda *_: None
        runner.prefill(Feed(runner.sequences.create(), PROMPT), expected.extend, whole)
    assert np.array_equal(rows, expected)


def test_a_long_chunk_reads_its_first_layer_before_any_router(path, small, gpu_backend):
    long = SWEEPING_ROWS * EXPERTS // 4
    with running(path, gpu_backend, **small) as engine:
        runner = engine.runner
        store = runner.experts.store
        for tokens, held in (long - 1, 0), (long, (SLOTS - EXPERTS) // 4):
            chunk = Feed(runner.sequences.create(), words(tokens, 1))
            parts = runner.prefill_in_parts(chunk, None, None)
            assert next(parts) is None  # the first mixer's first tile
            await_arrival(store)
            assert store.held_ahead == held == np.count_nonzero(list(store.places(0)))
            parts.close()
            assert store.held_ahead == 0 and store.cache.consistent()


def test_a_sweep_reads_again_only_what_it_borrowed(path, small, tuned_backend):
    with running(path, tuned_backend, **small) as engine:
        runner = engine.runner
        experts = runner.experts
        while runner.warm():
            pass
        before = experts.stats()
        runner.prefill(Feed(runner.sequences.create(), PROMPT))
        read = (experts.stats().disk_bytes - before.disk_bytes) // experts.layout.layers[0].nbytes
        borrowed = EXPERTS + (SLOTS - EXPERTS) // 4  # a layer in use, and the lead
        assert 0 < read <= before.total - before.in_ram + borrowed


def test_the_lead_grows_by_what_an_idle_disk_could_have_read(monkeypatch):
    layout = SimpleNamespace(per_layer=100, layers=[SimpleNamespace(slot_bytes=1)] * 9)
    reader = SimpleNamespace(busy_seconds=1.0, bytes_read=10)  # ten experts a second
    store = mock.Mock()
    ahead = ReadAhead(layout, store, reader, 9)

    def lead(layer, idle_seconds, needed=100):
        monkeypatch.setattr("time.perf_counter", lambda: 1.0 + idle_seconds)
        ahead.advance(layer, np.ones(needed, np.intp))
        return store.read_ahead.call_args.args[2] - LEAST_LEAD

    assert [lead(0, 5), lead(1, 5), lead(2, 7), lead(3, 7), lead(4, 999)] == [0, 0, 20, 20, 200]
    ahead.stop()
    assert [lead(0, 1000, needed=50), lead(1, 2000, needed=50)] == [0, 0]


@pytest.mark.parametrize(("waiting_seconds", "more"), [(0, 0), (3, 30), (999, 200)])
def test_the_lead_starts_with_what_can_be_read_while_n_grams_are_awaited(waiting_seconds, more):
    layout = SimpleNamespace(per_layer=100, used=8, layers=[SimpleNamespace(slot_bytes=1)] * 9)
    store = mock.Mock()
    ahead = ReadAhead(layout, store, SimpleNamespace(busy_seconds=1.0, bytes_read=10), 9)
    ahead.begin(8192, waiting_seconds)
    ahead.advance(0, np.ones(100, np.intp))
    store.read_ahead.assert_called_with(list(range(300)), 0, LEAST_LEAD + more)


def test_a_few_tokens_read_only_what_they_need(path, small):
    with running(path, **small) as engine:
        runner = engine.runner
        for _ in runner.prefill_in_parts(Feed(runner.sequences.create(), [5, 6]), None, None):
            assert runner.experts.store.held_ahead == 0
        assert runner.experts.stats().in_ram <= 2 * 4 * LAYERS


def test_a_release_does_not_hand_its_own_slots_to_a_read_ahead(path, small):
    """A decode step's GPU may upload from them until its next request."""
    with running(path, **small) as engine:
        store = engine.runner.experts.store
        for expert in range(LAYERS * EXPERTS - SLOTS, LAYERS * EXPERTS):
            store.cache.touch([expert])
            store.acquire([expert])
            store.release([expert])
        store.read_ahead(list(range(2 * EXPERTS)), 0, SLOTS)
        held = store.held_ahead
        store.acquire([0])  # the coldest that could make way
        store.release([0])
        assert store.held_ahead == held and store.cached(0)


def test_reads_ahead_end_before_their_slots_go(path, small):
    with running(path, **small) as engine:
        experts = engine.runner.experts
        experts.store.read_ahead(list(range(2 * EXPERTS)), 0, SLOTS)
        assert experts.store.held_ahead
        engine.ram.squeeze(0)
        assert experts.store.held_ahead == 0 and experts.cache.consistent()


def test_a_failed_read_ahead_fails_only_whoever_needs_it(path, small, tmp_path):
    copy = shutil.copy(path, tmp_path / "copy.gguf")
    with running(copy, **small) as engine:
        store = engine.runner.experts.store
        os.truncate(copy, 0)
        store.read_ahead([0, 1], 0, SLOTS)
        assert not store.cached(0) and not any(store.places(0))
        store.acquire([0])
        with pytest.raises(_native.ReadError, match="shrunk"):
            store.locate([0])
        store.release([0])
        store.stop_reading_ahead()
        assert store.cache.cached_count(_native.Tier.RAM) == 0 and store.cache.consistent()


def test_what_the_last_tokens_read_counts_as_used_before_it_can_be_evicted(
    path, small, gpu_backend, monkeypatch
):
    monkeypatch.setattr("moe_engine.experts.host.SEEDING_TOKENS", 1)
    monkeypatch.setattr("moe_engine.experts.layout.GROUP_EXPERTS", 2)
    with running(path, gpu_backend, **small) as engine:
        runner = engine.runner
        experts = runner.experts
        seed = experts.seed
        last = []

        def note(layer, chosen):
            last.extend((chosen[-1] + layer * EXPERTS).tolist())
            seed(layer, chosen)

        experts.seed = note
        runner.prefill(Feed(runner.sequences.create(), PROMPT))
        assert len(last) == 4 * LAYERS and all(map(experts.store.cached, last))


def test_decoding_beside_a_paused_prefill_gets_the_same_bits(path, small, tuned_backend):
    with running(path, tuned_backend, **small) as engine:
        runner = engine.runner

        def step(token):
            runner.decode([Feed(runner.sequences.create(), [token])], [Draw()])
            return runner.logits(0)

        beside = []
        with runner.pauses.own_scratch():
            chunk = Feed(runner.sequences.create(), PROMPT)
            for layer in runner.prefill_in_parts(chunk, None, None):
                if layer in (0, 2):
                    with runner.pauses.paused(0):
                        assert runner.experts.store.held_ahead
                        beside.append(step(layer))
        assert np.array_equal(beside, [step(0), step(2)])


def test_decoding_reads_its_guesses_early_and_gets_the_same_bits(path, small, tuned_backend):
    with running(path, tuned_backend, **small) as engine:
        runner = engine.runner
        prefetcher = runner.experts.compute.prefetcher

        def decode():
            return feed(runner, runner.sequences.create(), PROMPT[:6])

        guessing = decode()
        assert prefetcher.guesses > 6
        prefetcher.kept_share, prefetcher.wrong_share = 0.5, 1
        spoiled = decode()
        guesses = prefetcher.guesses
        prefetcher.depth = 0
        plain = decode()
        assert prefetcher.guesses == guesses
        assert np.array_equal(guessing, plain) and np.array_equal(spoiled, plain)
        runner.experts.stop_reading_ahead()
        assert runner.experts.store.held_ahead == 0


def make_guesses_right(runner):
    """Random blocks add little to an embedding this large."""
    look_up = runner.embeddings.look_up
    runner.embeddings.look_up = lambda tokens: 1e6 * look_up(tokens)


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_right_guesses_are_there_before_their_layer_begins(path, small, depth):
    with running(path, **small) as engine:
        runner = engine.runner
        store = runner.experts.store
        prefetcher = runner.experts.compute.prefetcher
        prefetcher.depth = depth
        make_guesses_right(runner)
        add_experts = runner.ops.add_experts
        there = []

        def look_and_add(total, u, routing, *more):
            await_arrival(store)
            layers = range(routing.layer, LAYERS)
            there.append([np.count_nonzero(list(store.places(layer))) for layer in layers])
            add_experts(total, u, routing, *more)

        runner.ops.add_experts = look_and_add
        feed(runner, runner.sequences.create(), [5])
        assert there[1] == [4] * depth + [0] * (LAYERS - 1 - depth)
        assert store.hits.disk == 4 * LAYERS
        assert prefetcher.right >= 0.7 * 4 * (LAYERS - 1) if depth else not prefetcher.guesses


def test_guesses_follow_a_router_that_has_a_norm_to_itself(tiny_model, tmp_path):
    rng = np.random.default_rng(0)

    def uneven_norms(name, data):
        if data.ndim == 1 and name in ("pre_ffw_norm_2", "ffn_gate_inp"):
            data *= rng.lognormal(0, 1.5, data.shape)
            data[0] = 0

    path = edited(tiny_model("gemma"), uneven_norms, tmp_path)
    with running(path, experts_ram=0, threads=1) as engine:
        runner = engine.runner
        prefetcher = runner.experts.compute.prefetcher
        make_guesses_right(runner)
        feed(runner, runner.sequences.create(), PROMPT[:12])
        assert prefetcher.right > 0.9 * prefetcher.guesses > 10


def test_guesses_are_not_read_while_they_are_mostly_wrong(path, small):
    with running(path, prefetch_limit=0, **small) as engine:
        runner = engine.runner
        store = runner.experts.store
        prefetcher = runner.experts.compute.prefetcher
        make_guesses_right(runner)
        add_experts = runner.ops.add_experts
        held = []
        runner.ops.add_experts = lambda *given: (held.append(store.held_ahead), add_experts(*given))

        def reads_ahead_in_the_end(seed):
            feed(runner, runner.sequences.create(), words(80, seed))
            return any(held[-5 * LAYERS :])

        assert not reads_ahead_in_the_end(1) and any(held)
        prefetcher.kept_share, prefetcher.wrong_share = 1, 0
        assert reads_ahead_in_the_end(2)


def test_the_plan_counts_the_routers_only_where_experts_are_on_disk(path, small):
    with running(path, **small) as engine:
        assert engine.ram.use["prefetch"] == engine.plan.ram_needs["prefetch"]
    with running(path) as engine:
        assert "prefetch" not in engine.plan.ram_needs | engine.ram.use
        assert not engine.runner.experts.compute.prefetcher.depth


def test_the_cpu_does_not_prefetch_while_its_threads_take_every_core(path, small):
    with running(path, **small | {"threads": len(os.sched_getaffinity(0))}) as engine:
        assert "prefetch" not in engine.ram.use
        assert not engine.runner.experts.compute.prefetcher.depth


@pytest.mark.parametrize(("on_disk", "sweeps"), [(True, 1), (False, 2)])
def test_chunks_are_longer_where_each_would_sweep_the_disk(path, small, on_disk, sweeps):
    with rig(path, **small if on_disk else {}) as r:
        r.runner.pacing = replace(r.runner.pacing, largest_chunk=100, disk_factor=2)
        reply = r.ask(words(180, 1), 1)
        assert len(reply.progress) == 2 + sweeps * LAYERS
