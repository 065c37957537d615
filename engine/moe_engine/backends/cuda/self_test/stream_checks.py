"""The checks of residual streams and n-grams."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moe_engine._native import CONV_TAPS, DELIVERY_HEADER_BYTES
from moe_engine.backends.cuda.self_test.bench import Bench
from moe_engine.backends.cuda.self_test.checks import (
    EQUAL,
    F32_SUMS,
    ROUNDED_ACTIVATIONS,
    Result,
    Results,
    recurrent_steps,
)
from moe_engine.model_file.formats import Format
from moe_engine.ops.phase import Phase
from moe_engine.ops.streams import Branch, Gates
from moe_engine.ops.tensors import Convolution, Tile

WIDTH = 2304
STREAMS = 4
GATED_WIDTH = 768  # a warp and a half, of a prefill's kernels
RANK = 256  # the least that suits every format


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
