"""Adds n-gram embeddings to the residual streams, ahead of one layer's mixer."""

from __future__ import annotations

from dataclasses import dataclass

from moe_engine._native import CONV_TAPS
from moe_engine.models.builder import Builder, Mixer
from moe_engine.models.config import WithPrelude
from moe_engine.models.ngram_table import NgramTable
from moe_engine.ops.base import Ops
from moe_engine.ops.tensors import Convolution, Tensor, Tile

ROWS_AT_ONCE = 512  # of a prefill: matching takes three more copies of their streams


@dataclass(frozen=True)
class WithNgrams(WithPrelude):
    """A mixer, after the n-grams have been added. Each stream takes as much of their value as its
    content matches their key, and a convolution then spreads that over the next few tokens."""

    table: NgramTable
    streams: int

    def build(self, builder: Builder, layer: int) -> Mixer:
        w = builder.weights
        hidden = builder.hidden
        epsilon = builder.epsilon
        name = f"blk.{layer}.ple"
        wide = self.streams * hidden
        width = self.table.width
        spacing = len(self.table.hash.multipliers)
        key = w.matrix(f"{name}_key.weight", wide, width)
        value = w.matrix(f"{name}_value.weight", hidden, width)
        key_norm, query_norm, value_norm = (
            w.floats_in_rows(f"{name}_norm_{part}.weight", hidden, self.streams)
            for part in ("key", "query", "conv")
        )
        convolution = Convolution(
            taps=w.floats(f"{name}_conv1d.weight", CONV_TAPS, rows=wide),
            state_offset=builder.reserve_state((CONV_TAPS - 1) * spacing * wide),
        )
        builder.ngram_table = self.table
        builder.ngram_layer = layer
        mixer = self.mixer.build(builder, layer)

        def match(ops: Ops, values: Tensor, x: Tensor, tile: Tile) -> None:
            queries = ops.grouped_norm(x, query_norm, epsilon)
            keys, shared = ops.linear(ops.table_rows(tile, width), key, value)
            ops.gate_by_match(values, ops.grouped_norm(keys, key_norm, epsilon), queries, shared)

        def mix(ops: Ops, x: Tensor, tile: Tile) -> None:
            with ops.scratch:
                values = ops.empty(x.rows, wide)
                for first, part in tile.parts(ROWS_AT_ONCE):
                    with ops.scratch:
                        match(ops, values.slice(first, part.rows), x.slice(first, part.rows), part)
                ops.add(x, values)
                normal = ops.grouped_norm(values, value_norm, epsilon)
                ops.add_spaced_convolution(x, normal, convolution, spacing, tile)
            mixer(ops, x, tile)

        return mix
