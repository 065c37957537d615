"""An MTP head: one more block, which guesses the token after next."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from moe_engine.models.builder import Builder
from moe_engine.models.config import DraftSpec
from moe_engine.models.residual import Reader
from moe_engine.ops.base import Ops
from moe_engine.ops.tensors import Matrix, Tensor, Tile


class DraftHead(ABC):
    """Drafts tokens. At each position it takes that token and a summary of the position before.
    Its keys and values lie in the sequence's pages and the latest summary in the recurrent state.
    Both only steer its guesses, so zeros may stand in for either."""

    def __init__(
        self, spec: DraftSpec, builder: Builder, layer: int, output: Matrix, summary_rows: int
    ) -> None:
        w = builder.weights
        hidden = builder.hidden
        first = builder.state_bytes
        self._attention = spec.attention.build(builder, layer)
        self.own_state = range(first, builder.state_bytes)  # the bytes that a draft advances
        self._feed_forward = spec.feed_forward.build(builder, layer)
        self._output = output
        self._epsilon = builder.epsilon
        self._token_norm = w.floats(f"blk.{layer}.nextn.enorm.weight", hidden)
        self._input = w.matrix(f"blk.{layer}.nextn.eh_proj.weight", hidden, 2 * hidden)
        self.summary_rows = summary_rows  # of the model's hidden size
        self.summary_offset = builder.reserve_state(summary_rows * hidden)

    def tokens(self, ops: Ops, embeddings: Tensor) -> Tensor:
        return ops.norm(embeddings, self._token_norm, self._epsilon)

    def follow(self, ops: Ops, tokens: Tensor, x: Tensor, tiles: Sequence[Tile]) -> None:
        """Stores the head's KV for the rows of a forward pass, whose final residuals are `x`."""
        for tile in tiles:
            with ops.scratch:
                rows = tile.first, tile.rows
                before = ops.delay(self._summarise(ops, x.slice(*rows)), self.summary_offset, tile)
                self._attention.store_kv(ops, self._start(ops, tokens.slice(*rows), before), tile)

    def draft(self, vocab: int, ops: Ops, x: Tensor, tiles: Sequence[Tile]) -> tuple[Tensor, ...]:
        """From an embedding's row and a summary's, to the first `vocab` tokens' logits and the
        next summary."""
        y = self._start(ops, self.tokens(ops, x.slice(0, 1)), x.slice(1, self.summary_rows))
        with ops.scratch:
            self._attention(ops, y, tiles[0])
        with ops.scratch:
            self._feed_forward(ops, y)
        hidden, summary = self._finish(ops, y)
        return ops.linear(hidden, replace(self._output, rows=vocab))[0], summary

    @abstractmethod
    def _summarise(self, ops: Ops, x: Tensor) -> Tensor:
        """From the model's final residuals to summaries."""

    @abstractmethod
    def _start(self, ops: Ops, tokens: Tensor, summaries: Tensor) -> Tensor:
        """The residual that the head's block takes."""

    @abstractmethod
    def _finish(self, ops: Ops, y: Tensor) -> tuple[Tensor, Tensor]:
        """From the residual that the block leaves, to the output's input and the next summary."""


class PlainDraftHead(DraftHead):
    """A position's summary is what the output matrix took there, normalised."""

    def __init__(
        self, spec: DraftSpec, builder: Builder, layer: int, read_model: Reader, output: Matrix
    ) -> None:
        super().__init__(spec, builder, layer, output, summary_rows=1)
        w = builder.weights
        self._read_model = read_model
        self._summary_norm = w.floats(f"blk.{layer}.nextn.hnorm.weight", builder.hidden)
        self._output_norm = w.floats(f"blk.{layer}.nextn.shared_head_norm.weight", builder.hidden)

    def _summarise(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.norm(self._read_model(ops, x), self._summary_norm, self._epsilon)

    def _start(self, ops: Ops, tokens: Tensor, summaries: Tensor) -> Tensor:
        return ops.linear(ops.join(tokens, summaries), self._input)[0]

    def _finish(self, ops: Ops, y: Tensor) -> tuple[Tensor, Tensor]:
        hidden = ops.norm(y, self._output_norm, self._epsilon)
        return hidden, ops.norm(hidden, self._summary_norm, self._epsilon)
