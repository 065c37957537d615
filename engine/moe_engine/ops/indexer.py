"""Sparse attention's choice of positions, which include/indexer.h describes."""

from __future__ import annotations

from dataclasses import dataclass

from moe_engine import _native
from moe_engine._native import GROUP_TOKENS, INDEX_DIM, PAGE_GROUPS, SCORE_TILE_ROWS
from moe_engine.arithmetic import round_up
from moe_engine.memory.base import MIB
from moe_engine.ops.tensors import KvFormat, Matrix, Tensor, Tile, index_format

INDEX_VALUES = INDEX_DIM // GROUP_TOKENS  # that a layer keeps for each token of a page
PREFILL_SCORE_BYTES = 16 * MIB  # a GPU scores as many rows at a time as fit in this


@dataclass(frozen=True)
class Indexer:
    kept: int  # the groups that a row attends to
    context: int  # the most tokens that a sequence has
    values_before: int  # in a page, as in `Attention`
    index_before: int
    state_offset: int
    q_norm: Matrix
    k_norm: Matrix
    frequencies: Matrix
    epsilon: float
    magnitude: float

    def score_floats(self, rows: int, decoding: bool) -> int:
        """The room for scores that a GPU takes."""
        longest = score_pitch(self.context)
        if decoding:
            return rows * longest
        return max(SCORE_TILE_ROWS * longest, PREFILL_SCORE_BYTES // 4)

    def pack(self, queries: Tensor | None, keys: Tensor, tile: Tile, kv: KvFormat) -> bytes:
        """The struct of include/indexer.h."""
        return _native.pack_indexer(
            rows=tile.table,
            queries=queries.address if queries else 0,
            keys=keys.address,
            q_norm=self.q_norm.address,
            k_norm=self.k_norm.address,
            frequencies=self.frequencies.address,
            count=tile.rows,
            rotated=2 * self.frequencies.width,
            key_format=index_format(kv).id,
            page_offset=kv.page_offset(self.values_before, self.index_before),
            state_offset=self.state_offset,
            epsilon=self.epsilon,
            magnitude=self.magnitude,
        )


def score_pitch(tokens: int) -> int:
    """The floats that hold a row's scores in a sequence this long: whole pages of them."""
    return round_up(max(tokens // GROUP_TOKENS, 1), PAGE_GROUPS)
