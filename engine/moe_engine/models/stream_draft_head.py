"""The MTP head of a model with residual streams."""

from __future__ import annotations

from moe_engine.models.builder import Builder
from moe_engine.models.config import DraftSpec
from moe_engine.models.draft_head import DraftHead
from moe_engine.models.streams import Streams
from moe_engine.ops.base import Ops
from moe_engine.ops.tensors import Matrix, Tensor


class StreamDraftHead(DraftHead):
    """A position's summary is all its streams. Each is joined with the token on its own, and so
    starts one of the head's streams."""

    def __init__(
        self, spec: DraftSpec, builder: Builder, layer: int, streams: Streams, output: Matrix
    ) -> None:
        super().__init__(spec, builder, layer, output, summary_rows=streams.spec.count)
        self._read_output = streams.draft_output(layer)
        self._summary_norm = builder.weights.floats_in_rows(
            f"blk.{layer}.nextn.hnorm.weight", builder.hidden, self.summary_rows
        )

    def _summarise(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.grouped_norm(x, self._summary_norm, self._epsilon)

    def _start(self, ops: Ops, tokens: Tensor, summaries: Tensor) -> Tensor:
        count = self.summary_rows
        by_stream = tokens.rows * count, tokens.width
        copies = ops.spread(tokens, count)
        joined = ops.join(Tensor(copies.address, *by_stream), Tensor(summaries.address, *by_stream))
        return Tensor(ops.linear(joined, self._input)[0].address, copies.rows, copies.width)

    def _finish(self, ops: Ops, y: Tensor) -> tuple[Tensor, Tensor]:
        return self._read_output(ops, y), self._summarise(ops, y)
