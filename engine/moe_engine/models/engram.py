"""DeepSeek-V4.1's n-grams (Engram), which are added to the streams ahead of some layers' mixers."""

from __future__ import annotations

from dataclasses import dataclass

from moe_engine._native import MIXED_STREAMS
from moe_engine.models.builder import Builder, Mixer
from moe_engine.models.config import WithPrelude
from moe_engine.models.mixed_streams import mixed_streams
from moe_engine.models.ngram_table import NgramTable
from moe_engine.ops.base import Ops
from moe_engine.ops.tensors import Tensor, Tile

ROWS_AT_ONCE = 512  # of a prefill: they take five more copies of their streams


@dataclass(frozen=True)
class WithEngram(WithPrelude):
    """Each stream takes as much of the n-grams' value as its content matches their key.

    The first such layer takes the rows of all from the table, and leaves the others' in the
    residual. A pass thus waits for the table once, and the next chunk's rows can then be read.
    """

    table: NgramTable
    index: int  # among the layers that have n-grams

    def build(self, builder: Builder, layer: int) -> Mixer:
        w = builder.weights
        hidden = builder.hidden
        epsilon = builder.epsilon
        residual = mixed_streams(builder.residual)
        layers = self.table.hash.layers
        width = self.table.width // layers
        matrices = w.split(f"blk.{layer}.engram_kv.weight", width, [MIXED_STREAMS * hidden, hidden])
        gate = w.floats(f"blk.{layer}.engram_gate.weight", hidden, MIXED_STREAMS)
        ones = w.ones(hidden)
        later = {n: residual.carried(f"n-grams {n}", width) for n in range(1, layers)}
        if not self.index:
            builder.ngram_table = self.table
            builder.ngram_layer = layer
        mixer = self.mixer.build(builder, layer)

        def own_rows(ops: Ops, x: Tensor, tile: Tile) -> Tensor:
            if self.index:
                return ops.gather(later[self.index](x))
            rows = ops.table_rows(tile, self.table.width)
            for n, carried in later.items():
                ops.copy_columns(carried(x), rows.columns(n * width, width))
            return ops.gather(rows.columns(0, width))

        def add(ops: Ops, x: Tensor, tile: Tile) -> None:
            streams = ops.gather(residual.streams(x))
            queries = ops.grouped_norm(streams, gate, epsilon)
            keys, value = ops.linear(own_rows(ops, x, tile), *matrices)
            values = ops.empty(keys.rows, keys.width)
            ops.gate_by_match(values, ops.norm(keys, ones, epsilon), queries, value)
            ops.add(streams, values)
            ops.copy_columns(residual.streams(x), streams.columns())

        def mix(ops: Ops, x: Tensor, tile: Tile) -> None:
            for first, part in tile.parts(ROWS_AT_ONCE):
                with ops.scratch:
                    add(ops, x.slice(first, part.rows), part)
            mixer(ops, x, tile)

        return mix
