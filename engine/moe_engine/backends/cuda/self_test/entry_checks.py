"""The checks of compressed attention, mixed streams and routing by token."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from moe_engine._native import (
    INDEX_DIM,
    LATENT_RANK,
    LATENT_ROTATED,
    MIXED_STREAMS,
    OPEN_POOLS_FLOATS,
    PAGE_TOKENS,
    STREAM_WEIGHTS,
)
from moe_engine.backends.cuda.self_test.bench import Bench
from moe_engine.backends.cuda.self_test.checks import (
    ATTENTION,
    EQUAL,
    F32_SUMS,
    Result,
    Results,
    recurrent_steps,
)
from moe_engine.memory.base import Block
from moe_engine.model_file.formats import F32
from moe_engine.ops import rings
from moe_engine.ops.entries import (
    Entries,
    EntryAttention,
    EntryChoice,
    Pooling,
    StreamWeighing,
    values_for_a_token,
)
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import Matrix, Ring, Tensor, index_dtype
from moe_engine.runner.batch import Feed
from moe_engine.runner.sequences import Sequence

WIDTH = 288
WINDOW = 21
KEPT = 9


def mixed_streams(bench: Bench) -> Results:
    ops = bench.ops
    x = bench.normal(3, MIXED_STREAMS * WIDTH + 32)
    streams = x.columns(0, MIXED_STREAMS * WIDTH)
    yield Result(bench.read(ops.gather(x.columns(32, WIDTH))), EQUAL)
    for count in (MIXED_STREAMS, STREAM_WEIGHTS):
        weights = bench.normal(3, count, 2)
        scale, base = (bench.floats(bench.rng.normal(size=size)) for size in (3, count))
        ops.weigh_streams(weights, StreamWeighing(scale, base, iterations=20, epsilon=1e-6))
        yield Result(bench.read(weights), F32_SUMS)
    total = ops.empty(3, WIDTH)
    ops.sum_streams(total, streams, weights.columns(0, MIXED_STREAMS))
    ops.mix_streams(streams, total, weights)
    yield Result(bench.read(x), F32_SUMS)


def routing_by_token(bench: Bench) -> Results:
    table = Matrix(F32, 7, 6, bench.place(bench.rng.integers(WIDTH, size=(7, 6), dtype=np.int32)))
    tile = bench.begin(Phase.DECODE, [Feed(Sequence(), [6, 0, 3])])
    logits = bench.normal(3, WIDTH, 3)
    bench.ops.route_by_token(logits, tile.tokens, table)
    yield Result(np.exp(bench.read(logits)), F32_SUMS)


def pooling(bench: Bench, ratio: int, overlap: bool, has_bias: bool) -> Results:
    wide = 2 * WIDTH if overlap else WIDTH
    bias = bench.floats(bench.rng.normal(size=(ratio, wide))) if has_bias else None
    states = bench.ops.zeros(3, OPEN_POOLS_FLOATS * WIDTH)
    for tile in recurrent_steps(bench, states):
        out = bench.ops.empty(tile.rows, WIDTH)
        values, gates = (bench.normal(tile.rows, wide, 2) for _ in range(2))
        bench.ops.pool_tokens(out, values, gates, Pooling(ratio, overlap, bias, 0), tile)
        yield Result(bench.read(out), F32_SUMS)
    yield Result(bench.read(states).clip(-1), F32_SUMS)  # an empty pool's top is huge


def choice_of_entries(bench: Bench, heads: int, ratio: int) -> Results:
    """All numbers are whole here, so both devices get the very same scores, with many ties. The
    first choice lists the runs that the second chooses within."""
    ops = bench.ops
    rng = bench.rng
    dtype = index_dtype(ops.kv)
    stored = rng.integers(-1, 2, (9 * ratio, PAGE_TOKENS // ratio, INDEX_DIM)).astype(dtype)
    sequence = Sequence([0] * (len(stored) * PAGE_TOKENS - 12), list(map(bench.place, stored)))
    keys = Entries(INDEX_DIM, ratio, bench.floats(np.zeros(LATENT_ROTATED // 2)))
    keys = replace(keys, are_index_keys=True)
    for phase, count in ((Phase.PREFILL, 5), (Phase.DECODE, 2)):
        tile = bench.begin(phase, [Feed(sequence, [0] * count)])
        lists = ops.zeros(count, 2 * KEPT)
        for rates_runs in (True, False):
            queries = bench.tensor(rng.integers(-1, 2, (count, heads * INDEX_DIM)))
            weights = bench.tensor(rng.integers(-1, 2, (count, heads)))
            chosen, runs = lists.columns(0, KEPT), lists.columns(KEPT, KEPT)
            with ops.scratch:
                layer = EntryChoice(keys, chosen, 1 << 16, runs, rates_runs)
                ops.choose_entries(queries, weights, layer, tile)
            yield Result(bench.read(lists).view(np.int32), EQUAL)


def attention(bench: Bench, heads: int, ratio: int, chooses: bool) -> Results:
    """A sequence is filled, prefilled and decoded. It wraps round its ring as it does."""
    ops = bench.ops
    frequencies = bench.floats(1e4 ** -np.linspace(0, 1, LATENT_ROTATED // 2))
    ring = Ring(rings.ring_pages(WINDOW), ops.kv.tile_bytes(LATENT_RANK), 0)
    entries = Entries(LATENT_RANK, ratio, frequencies, values_before=32) if ratio else None
    blank = np.zeros(ops.kv.tile_bytes(32 + values_for_a_token(LATENT_RANK, ratio or 64)), np.uint8)
    state = Block(bench.place(np.zeros(ring.nbytes, np.uint8)), ring.nbytes)
    sequence = Sequence(pages=[bench.place(blank) for _ in range(3)], state=state)
    sinks = bench.floats(bench.rng.normal(2, 1, heads))
    for phase, count in ((Phase.PREFILL, 125), (Phase.PREFILL, 2), (Phase.DECODE, 2)):
        with ops.scratch:
            tile = bench.begin(phase, [Feed(sequence, [0] * count)])
            with rings.in_use(ops, ring, WINDOW, tile) as used:
                window_rows = Entries(LATENT_RANK, 1, frequencies, ring=used)
                for place in filter(None, (window_rows, entries)):
                    ops.store_entries(bench.normal(count, LATENT_RANK), place, tile)
                if tile.stretch.position:
                    lists = (np.arange(count)[:, None] + 3 * np.arange(KEPT)).astype(np.int32)
                    chosen = Tensor(bench.place(lists), count, KEPT).columns() if chooses else None
                    layer = EntryAttention(heads, sinks, WINDOW, window_rows, entries, chosen)
                    q = bench.normal(count, heads * LATENT_RANK)
                    ops.attend_entries(q, layer, tile)
                    yield Result(bench.read(q), ATTENTION)
