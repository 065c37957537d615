"""Compressed attention and mixed streams on CPU threads."""

from __future__ import annotations

from moe_engine import _native
from moe_engine.ops.entries import EntryChoice
from moe_engine.ops.packed_entries import PackedEntryOps
from moe_engine.ops.tensors import Tensor, Tile


class CpuEntryOps(PackedEntryOps):
    _cpu: _native.Cpu

    def _pointwise(self, kernel: str, rows: int, columns: int, packed: bytes) -> None:
        getattr(_native, kernel)(self._cpu, rows, columns, packed)

    def _choose_turned(
        self, queries: Tensor, weights: Tensor, layer: EntryChoice, tile: Tile
    ) -> None:
        _native.choose_entries(self._cpu, self._pack_choice(queries, weights, layer, tile))

    def _attend_turned(self, rows: int, heads: int, packed: bytes) -> None:
        _native.attend_entries(self._cpu, packed)
