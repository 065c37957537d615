"""Attention over the groups of tokens that a small indexer scores best."""

from __future__ import annotations

from dataclasses import dataclass, replace

from moe_engine._native import GROUP_TOKENS, INDEX_DIM, INDEX_HEADS, OPEN_GROUP_FLOATS
from moe_engine.models.attention import AttentionSpec, SelfAttention
from moe_engine.models.builder import Builder
from moe_engine.models.header import Header
from moe_engine.ops.base import Ops
from moe_engine.ops.indexer import INDEX_VALUES, Indexer
from moe_engine.ops.tensors import Attention, Tensor, Tile

MOST_TOKENS = 8192  # that a row may choose
LONGEST_CONTEXT = 1 << 24  # a GPU keeps room for the scores of the longest


@dataclass(frozen=True, kw_only=True)
class SparseAttentionSpec(AttentionSpec):
    kept: int  # the groups that a token attends to
    context: int

    @property
    def most_seen(self) -> int:
        return (self.kept + 1) * GROUP_TOKENS - 1

    def build(self, builder: Builder, layer: int) -> SparseAttention:
        return SparseAttention(self, builder, layer)


def read_sparse_attention(header: Header, dense: AttentionSpec) -> SparseAttentionSpec:
    shape = header.size("attention.indexer.head_count"), header.size("attention.indexer.key_length")
    header.require(
        shape == (INDEX_HEADS, INDEX_DIM), "an indexer of {} heads of size {}".format(*shape)
    )
    rotated = 2 * len(dense.rope.frequencies)
    header.require(rotated <= INDEX_DIM, f"RoPE over {rotated} dimensions of its indexer")
    tokens = header.size("attention.indexer.top_k")
    if tokens % GROUP_TOKENS or tokens > MOST_TOKENS:
        raise header.unsupported("attention.indexer.top_k")
    context = read_indexed_context(header)
    return SparseAttentionSpec(**vars(dense), kept=tokens // GROUP_TOKENS, context=context)


def read_indexed_context(header: Header) -> int:
    context = header.size("context_length")
    if context > LONGEST_CONTEXT:
        raise header.unsupported("context_length")
    return context


class SparseAttention(SelfAttention):
    """The keys of complete groups follow the layer's keys and values in each page. The group that
    is still open lies in the recurrent state."""

    def __init__(self, spec: SparseAttentionSpec, builder: Builder, layer: int) -> None:
        super().__init__(spec, builder, layer)
        w = builder.weights
        name = f"blk.{layer}.indexer"
        self._index_q = w.matrix(f"{name}.q_proj.weight", INDEX_HEADS * INDEX_DIM, builder.hidden)
        self._index_k = w.matrix(f"{name}.k_proj.weight", INDEX_DIM, builder.hidden)
        self._inputs += self._index_q, self._index_k
        self._indexer = Indexer(
            kept=spec.kept,
            context=spec.context,
            values_before=builder.kv_values,
            index_before=builder.reserve_index(INDEX_VALUES),
            state_offset=builder.reserve_state(OPEN_GROUP_FLOATS),
            q_norm=w.floats(f"{name}.q_norm.weight", INDEX_DIM),
            k_norm=w.floats(f"{name}.k_norm.weight", INDEX_DIM),
            frequencies=builder.frequencies(spec.rope),
            epsilon=builder.epsilon,
            magnitude=spec.rope.magnitude,
        )

    def _for_rows(self, ops: Ops, u: Tensor, tile: Tile) -> Attention:
        queries, keys = ops.linear(u, self._index_q, self._index_k)
        selection = ops.select_groups(queries, keys, self._indexer, tile)
        return replace(self._layer, selection=selection)

    def _store(self, ops: Ops, u: Tensor, tile: Tile) -> None:
        ops.select_groups(None, ops.linear(u, self._index_k)[0], self._indexer, tile)
        super()._store(ops, u, tile)
