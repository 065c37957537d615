"""Several residual streams (hyper-connections). A block reads a gated mean of them, and each takes
its own share of the block's result."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from moe_engine._native import MAX_ROWS, SPAN
from moe_engine.arithmetic import pieces, round_up
from moe_engine.models.header import Header
from moe_engine.models.residual import Connection, Reader
from moe_engine.models.weights import Weights
from moe_engine.ops.base import Ops
from moe_engine.ops.operands import Readers
from moe_engine.ops.streams import WIDEST_STREAMS, Branch, Gates
from moe_engine.ops.tensors import Tensor

ROWS_AT_ONCE = 2048  # of a prefill: reading takes two more copies of their streams


@dataclass(frozen=True)
class StreamsSpec:
    count: int
    rank: int  # of the gates' two matrices

    def __call__(self, weights: Weights, hidden: int, epsilon: float) -> Streams:
        return Streams(self, weights, hidden, epsilon)


def read_streams(header: Header) -> StreamsSpec:
    spec = StreamsSpec(
        header.size("hyper_connection.count"), header.size("hyper_connection.low_rank")
    )
    # A draft takes an embedding and each stream in place of a step's rows.
    header.require(1 < spec.count < MAX_ROWS, f"{spec.count} residual streams")
    hidden = header.size("embedding_length")
    header.require(
        hidden % SPAN == 0 and spec.count * round_up(hidden, 2 * SPAN) <= WIDEST_STREAMS,
        f"{spec.count} residual streams of width {hidden}",
    )
    header.require(
        spec.rank % 32 == 0 and spec.rank <= hidden,
        f"gates of rank {spec.rank} on its residual streams",
    )
    return spec


@dataclass(frozen=True)
class Streams:
    """A `Residual`. Its gates do the work of the blocks' norms, which files therefore lack."""

    spec: StreamsSpec
    weights: Weights
    hidden: int
    epsilon: float

    def start(self, ops: Ops, embeddings: Tensor) -> Tensor:
        return ops.spread(embeddings, self.spec.count)

    def connection(self, layer: int, part: str, norm: str) -> Connection:
        return _Access(self, f"blk.{layer}", f"hc_{part}", writes=True).connect

    def output(self) -> Reader:
        return _Access(self, "", "output_hc", writes=False).read

    def draft_output(self, layer: int) -> Reader:
        return _Access(self, f"blk.{layer}.nextn", "hc_head", writes=False).read


class _Access:
    """One block's way to the streams."""

    def __init__(self, streams: Streams, block: str, stem: str, writes: bool) -> None:
        w = streams.weights
        count = streams.spec.count
        rank = streams.spec.rank
        self._hidden = streams.hidden
        wide = count * self._hidden
        name = f"{block}.{stem}".lstrip(".")
        norm = w.floats_in_rows(f"{name}_norm.weight", self._hidden, count)
        if writes:
            rows = {f"{stem}_down": rank, f"{stem}_inject": count}
            inputs = w.stacked(block, f"{stem}_down_inject", wide, **rows)
        else:
            inputs = [w.matrix(f"{name}_down.weight", rank, wide)]
        up = w.matrix(f"{name}_up.weight", wide, rank)
        self._gates = Gates(norm, tuple(inputs), up, streams.epsilon)

    def read(
        self, ops: Ops, x: Tensor, branch: Branch | None = None, readers: Readers = ()
    ) -> Tensor:
        u = ops.empty_for(readers, x.rows, self._hidden)
        for rows in pieces(x.rows, ROWS_AT_ONCE):
            part = branch.slice(*rows) if branch else None
            with ops.scratch:
                ops.read_streams(u.slice(*rows), x.slice(*rows), self._gates, part)
        return u

    @contextmanager
    def connect(
        self, ops: Ops, x: Tensor, readers: Readers = ()
    ) -> Iterator[tuple[Tensor, Tensor]]:
        branch = Branch(ops.empty(x.rows, self._hidden), ops.empty(x.rows, self._gates.streams))
        yield self.read(ops, x, branch, readers), branch.total
        ops.add_to_streams(x, branch)
