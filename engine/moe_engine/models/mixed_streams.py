"""DeepSeek-V4's residual: four streams, which each block reads a weighted sum of, adds to, and
mixes with each other (manifold-constrained hyper-connections)."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from moe_engine._native import MIXED_STREAMS, STREAM_WEIGHTS
from moe_engine.arithmetic import pieces, round_up
from moe_engine.models.header import Header
from moe_engine.models.residual import Connection, Reader
from moe_engine.models.weights import Weights
from moe_engine.ops.base import Ops
from moe_engine.ops.entries import StreamWeighing
from moe_engine.ops.operands import Readers
from moe_engine.ops.tensors import Columns, Tensor

ROWS_AT_ONCE = 1024  # of a prefill: weighing takes two more copies of their streams
MOST_ITERATIONS = 1000

Carried = Callable[[Tensor], Columns]  # finds its columns in rows of the residual


@dataclass(frozen=True)
class MixedStreamsSpec:
    iterations: int
    epsilon: float  # of the weights
    lagging: bool  # a block's input takes the weights that the block before it has made

    def __call__(self, weights: Weights, hidden: int, epsilon: float) -> MixedStreams:
        return MixedStreams(self, weights, hidden, epsilon)


def read_mixed_streams(header: Header, lagging: bool) -> MixedStreamsSpec:
    if header.size("hyper_connection.count") != MIXED_STREAMS:
        raise header.unsupported("hyper_connection.count")
    iterations = header.size("hyper_connection.sinkhorn_iterations")
    if iterations > MOST_ITERATIONS:
        raise header.unsupported("hyper_connection.sinkhorn_iterations")
    return MixedStreamsSpec(iterations, header.number("hyper_connection.epsilon"), lagging)


class MixedStreams:
    """A `Residual`. A row has its streams, and then whatever blocks hand on to later ones."""

    def __init__(
        self, spec: MixedStreamsSpec, weights: Weights, hidden: int, epsilon: float
    ) -> None:
        self._spec = spec
        self._weights = weights
        self._hidden = hidden
        self._epsilon = epsilon
        self._wide = self._width = MIXED_STREAMS * hidden
        self._places: dict[str, int] = {}
        self._ones = weights.ones(self._wide)
        self._previous = self.carried("weights", MIXED_STREAMS) if spec.lagging else None

    def carried(self, name: str, width: int) -> Carried:
        """Room in each row, which starts as zeros. Blocks that ask for one name share it."""
        if name not in self._places:
            self._places[name] = self._width
            self._width += round_up(width, 32)
        first = self._places[name]
        return lambda x: x.columns(first, width)

    def streams(self, x: Tensor) -> Columns:
        return x.columns(0, self._wide)

    def start(self, ops: Ops, embeddings: Tensor) -> Tensor:
        x = ops.zeros(embeddings.rows, self._width)
        for first in range(0, self._wide, self._hidden):
            ops.copy_columns(x.columns(first, self._hidden), embeddings.columns())
        if self._previous:  # the first block reads the first stream
            one = Columns(self._ones.address, x.rows, 1, pitch=0)
            ops.copy_columns(self._previous(x)._replace(width=1), one)
        return x

    def connection(self, layer: int, part: str, norm: str) -> Connection:
        weigh = self._weigher(f"blk.{layer}.hc_{part}", STREAM_WEIGHTS, parts=3)
        read = self._reader(f"blk.{layer}.{norm}")

        @contextmanager
        def connect(ops: Ops, x: Tensor, readers: Readers = ()) -> Iterator[tuple[Tensor, Tensor]]:
            weights = weigh(ops, x)
            own = weights.columns(0, MIXED_STREAMS)
            u, total = read(ops, x, self._previous(x) if self._previous else own)
            if self._previous:
                ops.copy_columns(self._previous(x), own)
            ops.memory.zero(total.address, 4 * total.rows * total.width)
            yield u, total
            ops.mix_streams(self.streams(x), total, weights)

        return connect

    def output(self) -> Reader:
        read = self._reader("output_norm")
        if previous := self._previous:
            return lambda ops, x: read(ops, x, previous(x))[0]
        weigh = self._weigher("output_hc", MIXED_STREAMS, parts=1)
        return lambda ops, x: read(ops, x, weigh(ops, x).columns())[0]

    def _reader(self, name: str) -> Callable[[Ops, Tensor, Columns], tuple[Tensor, Tensor]]:
        """It gives the normalised sum of the streams, and spent rows of the same shape."""
        norm = self._weights.floats(f"{name}.weight", self._hidden)

        def read(ops: Ops, x: Tensor, weights: Columns) -> tuple[Tensor, Tensor]:
            total = ops.empty(x.rows, self._hidden)
            ops.sum_streams(total, self.streams(x), weights)
            return ops.norm(total, norm, self._epsilon), total

        return read

    def _weigher(self, stem: str, count: int, parts: int) -> Reader:
        w = self._weights
        matrix = w.matrix(f"{stem}_fn.weight", count, self._wide)
        layer = StreamWeighing(
            scale=w.floats(f"{stem}_scale.weight", parts),
            base=w.floats(f"{stem}_base.weight", count),
            iterations=self._spec.iterations,
            epsilon=self._spec.epsilon,
        )

        def weigh(ops: Ops, x: Tensor) -> Tensor:
            weights = ops.zeros(x.rows, count)
            for rows in pieces(x.rows, ROWS_AT_ONCE):
                with ops.scratch:
                    streams = ops.gather(self.streams(x.slice(*rows)))
                    normal = ops.norm(streams, self._ones, self._epsilon)
                    ops.add_linear(weights.slice(*rows), normal, matrix)
            ops.weigh_streams(weights, layer)
            return weights

        return weigh


def mixed_streams(residual: object) -> MixedStreams:
    """For the blocks that run on no other residual."""
    assert isinstance(residual, MixedStreams)
    return residual
