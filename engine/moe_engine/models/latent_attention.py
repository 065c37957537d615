"""Multi-head latent attention (MLA, arXiv:2405.04434)."""

from __future__ import annotations

from dataclasses import dataclass, replace

from moe_engine._native import LATENT_HEAD_GROUP, LATENT_RANK, LATENT_ROTATED, LATENT_WIDTH
from moe_engine.models.builder import Builder
from moe_engine.models.header import Header
from moe_engine.models.rope import Rope, read_rope, read_scaling
from moe_engine.ops.base import Ops
from moe_engine.ops.tensors import Latent, Tensor, Tile


@dataclass(frozen=True)
class LatentSpec:
    """One layer's attention. `Latent` in ops/tensors.py has the maths."""

    heads: int
    query_rank: int  # the width of the bottleneck that queries pass through
    plain_dim: int  # of a head's query, before the part that RoPE turns
    value_dim: int
    rope: Rope

    def build(self, builder: Builder, layer: int) -> LatentAttention:
        return LatentAttention(self, builder, layer)


def read_latent(header: Header) -> LatentSpec:
    tensors = header.file.tensors
    header.require("blk.0.attn_kv_b.weight" not in tensors, "an unsplit attn_kv_b")
    header.require("blk.0.attn_q.weight" not in tensors, "latent attention with a plain attn_q")
    scaling, factor = read_scaling(header)
    header.require(factor == 1, f"latent attention with RoPE scaling ({scaling!r})")
    rank = header.size("attention.kv_lora_rank")
    rotated = header.size("rope.dimension_count")
    header.require(
        (rank, rotated) == (LATENT_RANK, LATENT_ROTATED),
        f"a latent of {rank} plain and {rotated} rotated values",
    )
    heads = header.size("attention.head_count")
    header.require(heads % LATENT_HEAD_GROUP == 0, f"{heads} heads of latent attention")
    key_dim = header.size("attention.key_length_mla")
    value_dim = header.size("attention.value_length_mla")
    header.require(
        key_dim > rotated and key_dim % 32 == value_dim % 32 == 0,
        f"latent attention with keys of {key_dim} and values of {value_dim}",
    )
    rope = read_rope(header, rotated)
    header.require(rope.magnitude == 1, "latent attention with rope.scaling.attn_factor")
    query_rank = header.size("attention.q_lora_rank")
    return LatentSpec(heads, query_rank, key_dim - rotated, value_dim, rope)


class LatentAttention:
    def __init__(self, spec: LatentSpec, builder: Builder, layer: int) -> None:
        w = builder.weights
        hidden = builder.hidden
        name = f"blk.{layer}.attn"
        heads = spec.heads
        key_dim = spec.plain_dim + LATENT_ROTATED
        self._connection = builder.residual.connection(layer, "attn", "attn_norm")
        self._q_down = w.matrix(f"{name}_q_a.weight", spec.query_rank, hidden)
        self._q_norm = w.floats(f"{name}_q_a_norm.weight", spec.query_rank)
        self._q_up = w.matrix(f"{name}_q_b.weight", heads * key_dim, spec.query_rank)
        self._kv = w.matrix(f"{name}_kv_a_mqa.weight", LATENT_WIDTH, hidden)
        self._output = w.matrix(f"{name}_output.weight", hidden, heads * spec.value_dim)
        self._layer = Latent(
            heads=heads,
            to_latent=w.by_head(f"{name}_k_b.weight", heads, LATENT_RANK, spec.plain_dim),
            from_latent=w.by_head(f"{name}_v_b.weight", heads, spec.value_dim, LATENT_RANK),
            norm=w.floats(f"{name}_kv_a_norm.weight", LATENT_RANK),
            frequencies=builder.frequencies(spec.rope),
            values_before=builder.reserve_kv(LATENT_WIDTH),
            scale=key_dim**-0.5,
            epsilon=builder.epsilon,
        )

    def __call__(self, ops: Ops, x: Tensor, tile: Tile) -> None:
        with self._connection(ops, x, (self._q_down, self._kv)) as (u, total):
            narrow, kv = ops.linear(u, self._q_down, self._kv)
            narrow = ops.norm_for([self._q_up], narrow, self._q_norm, self._layer.epsilon)
            (q,) = ops.linear(narrow, self._q_up)
            ops.add_linear(total, ops.latent_attention(q, kv, self._layer, tile), self._output)

    def store_kv(self, ops: Ops, x: Tensor, tile: Tile) -> None:
        """Stores the rows' latents for later rows, and attends to nothing."""
        with self._connection(ops, x, [self._kv]) as (u, _):
            (kv,) = ops.linear(u, self._kv)
            ops.latent_attention(Tensor(0, x.rows, 0), kv, replace(self._layer, heads=0), tile)
