"""Grouped-query attention with RoPE, after an RMS norm."""

from __future__ import annotations

from dataclasses import dataclass, replace

from moe_engine.models.builder import Builder
from moe_engine.models.header import Header
from moe_engine.models.rope import Rope, read_rope
from moe_engine.ops import rings
from moe_engine.ops.base import Ops
from moe_engine.ops.tensors import NO_WINDOW, Attention, Tensor, Tile

HEAD_DIMS = (64, 128, 256, 512)
MAX_HEADS_PER_KV_HEAD = 16


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention. `Attention` in ops/tensors.py explains the options."""

    heads: int
    kv_heads: int
    dim: int
    rope: Rope
    scale: float
    head_norms: bool = False
    gated: bool = False
    adjacent_pairs: bool = False
    window: int = NO_WINDOW
    sinks: bool = False
    residual_scale: float = 1.0
    value_norm: bool = False  # an RMS norm of each head's values, without weights
    values_from_keys: bool = False  # the keys' matrix gives the values too

    @property
    def kv_values(self) -> int:
        """What a token keeps: a key and a value for each KV head."""
        return 2 * self.kv_heads * self.dim

    @property
    def most_seen(self) -> int:
        """How many positions a token attends to, at most."""
        return self.window

    def build(self, builder: Builder, layer: int) -> SelfAttention:
        return SelfAttention(self, builder, layer)


def read_attention(
    header: Header,
    *,
    dim: int | None = None,
    layer: int | None = None,
    rope: Rope | None = None,
    whole_yarn_bounds: bool = True,
) -> AttentionSpec:
    """The plain attention that the usual keys describe, or the same with this `dim` or `rope`.
    With a `layer`, the number of KV heads may differ by layer."""
    heads = header.size("attention.head_count")
    key = "attention.head_count_kv"
    kv_heads = header.size(key) if layer is None else header.size_in(key, layer)
    dim = dim or header.head_dim()
    header.require(dim in HEAD_DIMS, f"attention heads of size {dim}")
    header.require(
        heads % kv_heads == 0 and heads // kv_heads <= MAX_HEADS_PER_KV_HEAD,
        f"{heads} heads on {kv_heads} KV heads",
    )
    rope = rope or read_rope(header, dim, whole_yarn_bounds=whole_yarn_bounds)
    return AttentionSpec(heads, kv_heads, dim, rope, scale=dim**-0.5)


def read_window(header: Header, layer: int, period: int | None = None) -> int:
    """The positions that a layer sees. The file's pattern is a flag for each layer, or a period
    whose last layer has no window. `period` holds unless the file says."""
    name = "attention.sliding_window_pattern"
    pattern = header.file.metadata.get(header.key(name), period)
    if isinstance(pattern, list) and layer < len(pattern) and pattern[layer] in (0, 1):
        has_window = bool(pattern[layer])
    elif type(pattern) is int and pattern >= 0:
        has_window = pattern == 0 or layer % pattern < pattern - 1
    elif pattern is None:
        raise header.missing(name)
    else:
        raise header.unsupported(name)
    return min(header.size("attention.sliding_window"), NO_WINDOW) if has_window else NO_WINDOW


class SelfAttention:
    def __init__(self, spec: AttentionSpec, builder: Builder, layer: int) -> None:
        w = builder.weights
        hidden = builder.hidden
        name = f"blk.{layer}.attn"
        queries = spec.heads * spec.dim
        keys = spec.kv_heads * spec.dim
        sinks = w.floats(f"{name}_sinks.weight", spec.heads) if spec.sinks else None
        self._connection = builder.residual.connection(layer, "attn", "attn_norm")
        rows = {"attn_q": 2 * queries if spec.gated else queries, "attn_k": keys, "attn_v": keys}
        if spec.values_from_keys:
            del rows["attn_v"]
        self._q, *self._kv = w.stacked(f"blk.{layer}", "attn_qkv", hidden, **rows)
        self._inputs = [self._q, *self._kv]  # all the matrices that multiply the input
        self._value_norm = w.ones(spec.dim) if spec.value_norm else None
        self._output = w.matrix(f"{name}_output.weight", hidden, queries)
        self._residual_scale = spec.residual_scale
        has_ring = spec.window <= rings.LONGEST_WINDOW
        self._layer = Attention(
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            dim=spec.dim,
            values_before=0 if has_ring else builder.reserve_kv(spec.kv_values),
            index_before=builder.index_values,
            scale=spec.scale,
            frequencies=builder.frequencies(spec.rope),
            adjacent_pairs=spec.adjacent_pairs,
            gated=spec.gated,
            q_norm=w.floats(f"{name}_q_norm.weight", spec.dim) if spec.head_norms else None,
            k_norm=w.floats(f"{name}_k_norm.weight", spec.dim) if spec.head_norms else None,
            epsilon=builder.epsilon,
            magnitude=spec.rope.magnitude,
            window=spec.window,
            sinks=sinks,
            ring=builder.reserve_ring(spec.kv_values, spec.window) if has_ring else None,
        )

    def __call__(self, ops: Ops, x: Tensor, tile: Tile) -> None:
        with self._connection(ops, x, self._inputs) as (u, total):
            ops.add_linear(total, self._attend(ops, u, tile), self._output, self._residual_scale)

    def store_kv(self, ops: Ops, x: Tensor, tile: Tile) -> None:
        """Stores the rows' keys and values for later rows, and attends to nothing."""
        with self._connection(ops, x, self._inputs) as (u, _):
            self._store(ops, u, tile)

    def _attend(self, ops: Ops, u: Tensor, tile: Tile) -> Tensor:
        query, *products = ops.linear(u, self._q, *self._kv)
        key, value = self._key_and_value(ops, products)
        return rings.attend(ops, query, key, value, self._for_rows(ops, u, tile), tile)

    def _for_rows(self, ops: Ops, u: Tensor, tile: Tile) -> Attention:
        """The layer, with whatever a subclass works out for these rows."""
        return self._layer

    def _store(self, ops: Ops, u: Tensor, tile: Tile) -> None:
        key, value = self._key_and_value(ops, ops.linear(u, *self._kv))
        rings.attend(ops, Tensor(0, u.rows, 0), key, value, replace(self._layer, heads=0), tile)

    def _key_and_value(self, ops: Ops, products: list[Tensor]) -> tuple[Tensor, Tensor]:
        value = products[-1]
        if self._value_norm:
            value = ops.norm(value, self._value_norm, self._layer.epsilon)
        return products[0], value
