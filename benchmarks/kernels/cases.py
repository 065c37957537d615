"""What Qwen3.6-35B-A3B in UD-Q4_K_M asks of the kernels, with random weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from moe_engine._native import CONV_TAPS, DELTA_DIM, Product
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda import gemm, int8_gemm
from moe_engine.backends.cuda.self_test.bench import GpuBench
from moe_engine.experts.layout import Activation
from moe_engine.memory.base import MIB, Block
from moe_engine.model_file.formats import FORMATS
from moe_engine.ops.operands import empty_operand
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import Convolution, DeltaNet, DeltaRule, Matrix, Tensor
from moe_engine.runner.batch import Feed
from moe_engine.runner.sequences import Sequence

NAMED = {f.name: f for f in FORMATS.values() if f.name in ("F32", "Q8_0", "Q4_K", "Q5_K", "Q6_K")}
SPAN = 256  # weights in the largest of their blocks
PROMPT_TOKENS, TILE_ROWS = 8192, 2048
TILES = PROMPT_TOKENS // TILE_ROWS
HIDDEN, EXPERT_WIDTH = 2048, 512
GROUP_EXPERTS, GROUPS = 16, 16  # of a layer's 256; a group has half a pair for each token
UNCACHED_BYTES = 128 * MIB  # decoding goes round copies of its weights, to be rid of L2


class Linear(NamedTuple):
    """Matrices of the trunk that share their input."""

    name: str
    layers: int
    width: int
    matrices: tuple[tuple[str, int], ...]  # each one's format and rows
    adds: bool = False


TRUNK = (
    Linear("DeltaNet in", 30, HIDDEN, (("F32", 32), ("F32", 32), ("Q8_0", 8192), ("Q8_0", 4096))),
    Linear("attention in", 10, HIDDEN, (("Q8_0", 8192), ("Q8_0", 512), ("Q8_0", 512))),
    Linear("mixer out", 40, 4096, (("Q8_0", HIDDEN),), adds=True),
    Linear("router, shared", 40, HIDDEN, (("F32", 256), ("F32", 1), ("Q8_0", 512), ("Q8_0", 512))),
    Linear("shared down", 40, EXPERT_WIDTH, (("Q8_0", HIDDEN),), adds=True),
)
OUTPUT = Linear("output", 1, HIDDEN, (("Q6_K", 248_320),))


class Case(NamedTuple):
    name: str
    run: Callable[[], Any]  # launches
    weight: float  # how many such runs a prompt or a step makes


class Cases:
    """Each public method yields one table's cases. Sizes are divided by `shrink`."""

    def __init__(self, bench: GpuBench, shrink: int) -> None:
        self._bench = bench
        self._ops = bench.ops
        self._shrink = shrink

    def prompt_products(self) -> Iterator[Case]:
        self._ops.phase = Phase.PREFILL
        for linear in TRUNK:
            run = self._linear(linear, self._size(TILE_ROWS), [self._matrices(linear)])
            yield Case(linear.name, run, TILES * linear.layers)
        x = self._activations(self._size(PROMPT_TOKENS), self._width(HIDDEN))
        for down, layers in (("Q5_K", 37), ("Q6_K", 3)):
            run = self._experts(x, down)
            yield Case(f"experts, {down}", run, GROUPS * layers)

    def prompt_recurrences(self) -> Iterator[Case]:
        bench = self._bench
        ops = self._ops
        rows, key_heads = self._size(TILE_ROWS), self._size(16)
        heads = 2 * key_heads
        channels = (2 * key_heads + heads) * DELTA_DIM
        history = (CONV_TAPS - 1) * channels
        states = ops.zeros(2, history + heads * DELTA_DIM**2)
        sequence = Sequence(state=Block(states.address, 4 * states.width))
        marks = {rows // 2: states.slice(1, 1).address}
        tile = bench.begin(Phase.PREFILL, [Feed(sequence, [0] * rows, marks)])
        x, alpha, beta = (bench.normal(rows, width) for width in (channels, heads, heads))
        convolution = Convolution(bench.floats(bench.rng.normal(size=(channels, CONV_TAPS))), 0)
        decay, bias = (bench.floats(-bench.rng.uniform(0.01, 1, heads)) for _ in range(2))
        rule = DeltaRule(key_heads, heads, decay, bias, 4 * history, 1e-6)
        layer = DeltaNet(convolution, rule)
        yield Case("DeltaNet", lambda: ops.delta_net(x, alpha, beta, layer, tile), TILES * 30)

    def step_products(self, rows: int) -> Iterator[Case]:
        self._ops.phase = Phase.DECODE
        for linear in (*TRUNK, OUTPUT):
            matrices = self._matrices(linear)
            count = ceil_div(UNCACHED_BYTES // self._shrink**3, sum(m.nbytes for m in matrices))
            copies = [matrices, *([self._copy(m) for m in matrices] for _ in range(count - 1))]
            run = self._linear(linear, rows, copies)
            yield Case(linear.name, run, linear.layers / len(copies))

    def _size(self, size: int) -> int:
        return ceil_div(size, self._shrink)

    def _width(self, width: int) -> int:
        return max(SPAN, width // self._shrink // SPAN * SPAN)

    def _activations(self, rows: int, width: int) -> Tensor:
        return self._bench.tensor(self._bench.rng.standard_normal((rows, width), np.float32))

    def _matrices(self, linear: Linear) -> list[Matrix]:
        width = self._width(linear.width)
        return [self._bench.matrix(NAMED[f], self._size(n), width) for f, n in linear.matrices]

    def _copy(self, matrix: Matrix) -> Matrix:
        address = self._ops.scratch.take(matrix.nbytes)
        self._ops.memory.copy([(address, matrix.address, matrix.nbytes)])
        return replace(matrix, address=address)

    def _linear(self, linear: Linear, rows: int, copies: list[list[Matrix]]) -> Callable[[], None]:
        ops = self._ops
        first = copies[0][0]
        x = self._activations(rows, first.width)
        total = ops.zeros(rows, first.rows)

        def run() -> None:
            for matrices in copies:
                with ops.scratch:
                    if linear.adds:
                        ops.add_linear(total, x, matrices[0])
                    else:
                        ops.linear(x, *matrices)

        return run

    def _experts(self, x: Tensor, down_format: str) -> Callable[[], None]:
        """One group of a layer's experts, with uneven shares of the rows."""
        bench = self._bench
        ops = self._ops
        hidden, width = x.width, self._width(EXPERT_WIDTH)
        pairs = x.rows // 2
        experts = self._size(GROUP_EXPERTS)
        counts = 1 + bench.rng.multinomial(pairs - experts, bench.rng.dirichlet([2] * experts))
        spans = list(pairwise([0, *accumulate(counts.tolist())]))
        gather = bench.place(bench.rng.integers(x.rows, size=pairs, dtype=np.int32))
        gate, up, results = (ops.empty(pairs, size) for size in (width, width, hidden))

        def products(name: str, out: Tensor, inputs: int) -> list[Product]:
            format = NAMED[name]
            product = partial(Product, bias=0, out=out.address, format=format.id, outputs=out.width)
            return [
                product(weights=bench.matrix(format, out.width, inputs).address, first=a, end=b)
                for a, b in spans
            ]

        gate_and_up = products("Q4_K", gate, hidden) + products("Q4_K", up, hidden)
        down = products(down_format, results, width)
        inputs = empty_operand(ops.scratch, x.rows, hidden, [Matrix(NAMED["Q4_K"], width, hidden)])
        middle = empty_operand(
            ops.scratch, pairs, width, [Matrix(NAMED[down_format], hidden, width)]
        )
        gemm.convert(ops.launch, inputs, x)
        arguments = inputs, gather, gate_and_up, middle, Activation.SWIGLU, down
        return lambda: int8_gemm.feed_forward(ops.launch, *arguments)
