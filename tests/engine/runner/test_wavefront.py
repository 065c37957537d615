"""Tiles whose n-grams have come run ahead of the others, which changes no bit."""

import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from moe_engine.arithmetic import pieces
from moe_engine.models.draft_file import build_with_draft_file
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import Tile
from moe_engine.protocol import EngineSettings, Trace
from moe_engine.runner import memory_plan
from moe_engine.runner.memory_plan import GPU_PACING
from moe_engine.runner.ngram_rows import NgramRows
from moe_engine.runner.wavefront import wavefront
from standins import qwen4
from standins.writer import write_standin
from tests.support.engine.headers import hollow_header
from tests.support.engine.scheduler_rig import rig, words
from tests.support.engine.small_models import STREAMS


def tiles_of(tokens, rows):
    return [Tile(first, count, 0) for first, count in pieces(tokens, rows)]


def order(arrivals, ngram_layer=1):
    """Each pass of three tiles through four layers, as its layer and the letters of its tiles.
    The disk shows these numbers of tokens in turn, and then stays at the last."""
    shown = itertools.chain(arrivals, itertools.repeat(arrivals[-1]))
    passes = wavefront(4, ngram_layer, tiles_of(25, 10), shown.__next__)
    return " ".join(f"{n}{''.join('abc'[t.first // 10] for t in some)}" for n, some in passes)


@pytest.mark.parametrize(
    ("arrivals", "expected"),
    [
        pytest.param([25], "0abc 1abc 2abc 3abc", id="all are there"),
        pytest.param([99], "0abc 1abc 2abc 3abc", id="more were read ahead"),
        pytest.param([10, 19, 25], "0abc 1a 2a 1bc 2bc 3abc", id="the rest catch up"),
        pytest.param([0, 20, 24, 25], "0abc 1a 1b 2ab 1c 2c 3abc", id="one by one"),
        pytest.param([0], "0abc 1a 2a 3a 1b 2b 3b 1c 2c 3c", id="a slow disk"),
        pytest.param([25, 0], "0abc 1abc 2abc 3abc", id="the next chunk's batch has begun"),
    ],
)
def test_tiles_run_ahead_only_while_others_wait(arrivals, expected):
    assert order(arrivals) == expected


def test_the_widest_group_runs_while_others_wait():
    shown = itertools.chain([20, 30, 30, 40], itertools.repeat(45))
    passes = wavefront(6, 0, tiles_of(45, 10), shown.__next__)
    widths = [(layer, len(some)) for layer, some in passes]
    assert widths == [
        (0, 2),
        (1, 2),
        (2, 2),
        (0, 2),
        (0, 1),
        (1, 3),
        (2, 3),
        (3, 5),
        (4, 5),
        (5, 5),
    ]


def test_the_first_layer_may_be_the_one_with_n_grams():
    assert order([10, 25], ngram_layer=0) == "0a 0bc 1abc 2abc 3abc"


@pytest.mark.parametrize("tokens", [2100, 5000, 8191, 16_384])
def test_running_ahead_fits_the_scratch_that_was_planned(tmp_path, tokens):
    file = hollow_header(tmp_path, qwen4.blueprint(qwen4.QWEN4_SIZES["full"]))
    model = build_with_draft_file(file, EngineSettings(model_path=""), [])
    layers = len(model.layers)
    decode_bytes = memory_plan.decode_scratch_bytes(model, GPU_PACING)
    ops = memory_plan.counting_ops(model, GPU_PACING, decode_bytes)
    ops.phase = Phase.PREFILL
    tiles = tiles_of(tokens, GPU_PACING.tile_rows)
    passes = wavefront(layers, model.ngram_layer, tiles, itertools.count(0, 700).__next__)
    parts = model.forward_in_parts(ops, ops.empty(tokens, model.hidden), tiles, passes)
    assert [layer for layer in parts if layer is not None] == list(range(layers))
    assert ops.scratch.borrowed_bytes <= memory_plan.chunk_scratch_bytes(model, GPU_PACING, tokens)


def ask_with_late_ngrams(r, prompt, monkeypatch):
    """Gives the reply, and the rows of each pass through a layer's experts."""
    shown = itertools.count(0, 14)
    monkeypatch.setattr(NgramRows, "arrived_tokens", property(lambda _: next(shown)))
    ops = r.runner.ops
    add_experts = ops.add_experts
    rows = []

    def recording(total, *more):
        if ops.phase is Phase.PREFILL:
            rows.append(total.rows)
        add_experts(total, *more)

    monkeypatch.setattr(ops, "add_experts", recording)
    return r.ask(prompt, 1), rows


@pytest.fixture
def long_prompt(monkeypatch):
    monkeypatch.setattr("moe_engine.runner.runner.prefill_phase", lambda _: Phase.PREFILL)
    return words(61, 1)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen4", "deepseek41"])
def test_running_ahead_changes_no_bit(
    tiny_model, tmp_path, tuned_backend, family, long_prompt, monkeypatch
):
    if family == "qwen4":
        path = write_standin(tmp_path / "m.gguf", qwen4.blueprint(STREAMS))
    else:
        path = tiny_model(family)
    with rig(path, backend=tuned_backend, context=1024, draft_tokens=0) as r:
        expected = r.ask(long_prompt, 1, scope="whole")
        r.runner.pacing = replace(r.runner.pacing, tile_rows=16)
        reply, rows = ask_with_late_ngrams(r, long_prompt, monkeypatch)
        assert reply.logprobs == expected.logprobs
        layers = len(r.runner.model.layers)
        assert len(rows) > layers and sum(rows) == 60 * layers
        r.audit()


@pytest.mark.slow
def test_no_tile_runs_ahead_while_experts_are_on_disk(tiny_model, long_prompt, monkeypatch):
    monkeypatch.setattr("moe_engine.experts.layout.MOVING_EXPERTS", 4)
    with rig(tiny_model("qwen4"), context=1024, draft_tokens=0, experts_ram=0) as r:
        r.runner.pacing = replace(r.runner.pacing, tile_rows=16)
        _, rows = ask_with_late_ngrams(r, long_prompt, monkeypatch)
        assert set(rows) == {60}


@pytest.mark.slow
def test_the_cache_and_a_trace_see_one_sweep_a_layer(tiny_model, long_prompt, monkeypatch):
    monkeypatch.setattr("moe_engine.experts.host.SEEDING_TOKENS", 8)

    def traced(ask):
        with rig(tiny_model("qwen4"), context=1024, draft_tokens=0) as r:
            r.runner.pacing = replace(r.runner.pacing, tile_rows=16)
            cache = r.runner.experts.cache = mock.Mock(wraps=r.runner.experts.cache)
            r.runner.collect_trace(Trace(id=1, on=True))
            ask(r)
            return r.runner.collect_trace(Trace(id=2, on=False)).records, cache.seed.call_args_list

    monkeypatch.setattr(NgramRows, "arrived_tokens", len(long_prompt))
    records, seeds = traced(lambda r: r.ask(long_prompt, 1))
    assert records and seeds
    assert traced(lambda r: ask_with_late_ngrams(r, long_prompt, monkeypatch)) == (records, seeds)


@pytest.mark.slow
def test_commands_are_taken_while_tiles_run_ahead(tiny_model, long_prompt, monkeypatch):
    with rig(tiny_model("qwen4"), context=1024, draft_tokens=0) as r:
        r.runner.pacing = replace(r.runner.pacing, tile_rows=16)
        polled_ahead = []
        r.on_poll = lambda: polled_ahead.append(not r.runner.experts.sees_chunk_end)
        ask_with_late_ngrams(r, long_prompt, monkeypatch)
        assert any(polled_ahead)


def test_a_trace_has_no_counts_from_one_that_ended_while_tiles_ran_ahead(tiny_model):
    with rig(tiny_model("qwen4"), context=1024, draft_tokens=0) as r:
        tracer = r.runner.experts.tracer
        chosen = np.array([[0, 1]], np.int32)
        tracer.collect(Trace(id=1, on=True))
        tracer.sweep_ahead(0, chosen)
        tracer.collect(Trace(id=2, on=False))
        tracer.collect(Trace(id=3, on=True))
        tracer.sweep(0, chosen, chosen.tolist())
        (sweep,) = tracer.collect(Trace(id=4, on=False)).records
        assert sum(sweep.counts) == chosen.size
