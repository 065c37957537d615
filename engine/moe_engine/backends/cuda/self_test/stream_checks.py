"""The checks of residual streams, n-grams and sparse attention."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from moe_engine._native import (
    CONV_TAPS,
    DELIVERY_HEADER_BYTES,
    GROUP_TOKENS,
    INDEX_DIM,
    INDEX_HEADS,
    OPEN_GROUP_FLOATS,
    PAGE_GROUPS,
    PAGE_TOKENS,
)
from moe_engine.backends.cuda.self_test.bench import Bench
from moe_engine.backends.cuda.self_test.checks import (
    EQUAL,
    F32_SUMS,
    ROUNDED_ACTIVATIONS,
    Result,
    Results,
    recurrent_steps,
)
from moe_engine.memory.base import Block
from moe_engine.model_file.formats import Format
from moe_engine.ops.indexer import INDEX_VALUES, Indexer
from moe_engine.ops.phase import Phase
from moe_engine.ops.streams import Branch, Gates
from moe_engine.ops.tensors import Convolution, Tile, index_dtype
from moe_engine.runner.batch import Feed
from moe_engine.runner.sequences import Sequence

WIDTH = 2304
STREAMS = 4
GATED_WIDTH = 768  # a warp and a half, of a prefill's kernels
RANK = 256  # the least that suits every format
STORED_KEYS = 5e-3  # a value of a group's key can round to the next f16


def streams(bench: Bench) -> Results:
    ops = bench.ops
    yield Result(bench.read(ops.spread(bench.normal(3, WIDTH), STREAMS)), EQUAL)
    x = bench.normal(3, STREAMS * WIDTH, 3)
    ops.add_to_streams(x, Branch(bench.normal(3, WIDTH), bench.normal(3, STREAMS)))
    yield Result(bench.read(x), F32_SUMS)


def stream_gates(bench: Bench, up: Format, *inputs: Format) -> Results:
    """A long prefill's result is seen through products, since a GPU does not keep its floats."""
    ops = bench.ops
    wide = STREAMS * GATED_WIDTH
    gates = Gates(
        norm=bench.floats(bench.rng.normal(0, 2, (STREAMS, GATED_WIDTH))),
        inputs=tuple(map(bench.matrix, inputs, (RANK, STREAMS), (wide, wide))),
        up=bench.matrix(up, wide, RANK),
        epsilon=1e-6,
    )
    readers = [bench.matrix(format, 9, GATED_WIDTH) for format in (up, *inputs)]
    for ops.phase in Phase:
        branch = Branch(bench.normal(2, GATED_WIDTH), bench.normal(2, STREAMS))
        out = ops.empty_for(readers, 2, GATED_WIDTH)
        ops.read_streams(out, bench.normal(2, wide, 50), gates, branch if inputs[1:] else None)
        yield Result(np.hstack([*map(bench.read, ops.linear(out, *readers))]), ROUNDED_ACTIVATIONS)
        yield Result(np.hstack([*map(bench.read, branch)]), ROUNDED_ACTIVATIONS)


def grouped_norm(bench: Bench, rows: int, width: int, gated: bool) -> Results:
    weight = bench.floats(bench.rng.normal(size=(rows, width)))
    x = bench.normal(3, 2 * rows * width, 50)
    gate = bench.normal(x.rows, x.width, 4) if gated else None
    yield Result(bench.read(bench.ops.grouped_norm(x, weight, 1e-6, gate)), F32_SUMS)


@dataclass
class _Delivered:
    """Rows of a table that have already been read."""

    rows: NDArray[np.float32]
    delivery: int

    def read(self, first: int, tokens: int) -> NDArray[np.float32]:
        return self.rows[first : first + tokens]


def ngram_values(bench: Bench) -> Results:
    ops = bench.ops
    rows = bench.rng.normal(size=(3, WIDTH)).astype(np.float32)
    ticket = np.ones(DELIVERY_HEADER_BYTES // 4, np.uint32)
    ops.table = _Delivered(rows, bench.place(np.append(ticket, rows.view(np.uint32))))
    ops.phase = Phase.DECODE
    value = ops.table_rows(Tile(0, 3, 0), WIDTH)
    out, keys, queries = (bench.normal(3, STREAMS * WIDTH) for _ in range(3))
    ops.gate_by_match(out, keys, queries, value)
    yield Result(bench.read(out), 10 * F32_SUMS)  # a root near 0


def spaced_convolution(bench: Bench, spacing: int) -> Results:
    ops = bench.ops
    layer = Convolution(bench.floats(bench.rng.normal(size=(WIDTH, CONV_TAPS))), 0)
    states = bench.normal(3, (CONV_TAPS - 1) * spacing * WIDTH)
    for tile in recurrent_steps(bench, states):
        total = bench.normal(tile.rows, WIDTH, 0.1)
        ops.add_spaced_convolution(total, bench.normal(tile.rows, WIDTH), layer, spacing, tile)
        yield Result(bench.read(total), F32_SUMS)
    yield Result(bench.read(states), EQUAL)


def small_indexer(
    bench: Bench, norm: NDArray[np.float64], frequencies: NDArray[np.float64]
) -> Indexer:
    return Indexer(
        kept=9,
        context=1 << 16,
        values_before=0,
        index_before=0,
        state_offset=0,
        q_norm=bench.floats(norm),
        k_norm=bench.floats(norm),
        frequencies=bench.floats(frequencies),
        epsilon=1e-6,
        magnitude=1.0,
    )


def group_keys(bench: Bench) -> Results:
    """Chunks and a snapshot end inside groups."""
    ops = bench.ops
    turned = np.linspace(0, 1, 32, endpoint=False)
    layer = small_indexer(bench, bench.rng.uniform(0.5, 1.5, INDEX_DIM), 1e4**-turned)
    dtype = index_dtype(ops.kv)
    page = bench.place(np.zeros(PAGE_TOKENS * INDEX_VALUES, dtype))
    states = bench.normal(2, OPEN_GROUP_FLOATS)
    sequence = Sequence(pages=[page], state=Block(states.address, 4 * states.width))
    for phase, count in ((Phase.PREFILL, 21), (Phase.PREFILL, 9), (Phase.DECODE, 3)):
        tile = bench.tile(phase, [Feed(sequence, [0] * count, {23: states.slice(1, 1).address})])
        queries = bench.normal(count, INDEX_HEADS * INDEX_DIM)
        ops.select_groups(queries, bench.normal(count, INDEX_DIM), layer, tile)
        yield Result(bench.read(queries), F32_SUMS)
    yield Result(bench.read(states), F32_SUMS)
    yield Result(ops.memory.read(page, dtype, PAGE_TOKENS * INDEX_VALUES), STORED_KEYS)


def choice_of_groups(bench: Bench) -> Results:
    """Normalised queries and keys are whole numbers here, so both devices get the very same scores,
    with many ties."""
    ops = bench.ops
    rng = bench.rng
    layer = small_indexer(bench, np.ones(INDEX_DIM), np.zeros(32))
    layer = replace(layer, epsilon=0.0)
    stored = rng.integers(-1, 2, (70, PAGE_GROUPS, INDEX_DIM)).astype(index_dtype(ops.kv))
    sequence = Sequence(
        tokens=[0] * (69 * PAGE_TOKENS - 2 * GROUP_TOKENS),
        pages=[bench.place(page) for page in stored],
        state=Block(bench.normal(1, OPEN_GROUP_FLOATS).address, 4 * OPEN_GROUP_FLOATS),
    )
    for phase, count in ((Phase.PREFILL, 18), (Phase.DECODE, 3)):
        tile = bench.tile(phase, [Feed(sequence, [0] * count)])
        queries = bench.tensor(rng.choice([-1, 1], (count, INDEX_HEADS * INDEX_DIM)))
        keys = bench.tensor(np.ones((count, INDEX_DIM)))
        chosen = ops.select_groups(queries, keys, layer, tile).groups
        yield Result(ops.memory.read(chosen, np.int32, count, layer.kept), EQUAL)
