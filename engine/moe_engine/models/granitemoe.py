"""IBM Granite 3 MoE: Llama's attention, routed experts, and four fixed multipliers."""

from __future__ import annotations

from moe_engine.gguf_file import GgufFile
from moe_engine.models.base import FeedForward, Mixer, Model, read_size
from moe_engine.ops.base import Ops
from moe_engine.ops.tensors import Attention, Tensor, Tile


class GraniteMoe(Model):
    def __init__(self, file: GgufFile) -> None:
        super().__init__(
            file, read_size(file, "block_count"), read_size(file, "feed_forward_length")
        )
        self.embedding_scale = self.number("embedding_scale", 1.0)
        self.logit_scale = 1 / self.number("logit_scale", 1.0)
        self.require("blk.0.ffn_up_shexp.weight" not in file.tensors, "shared experts")

    def build_layer(self, index: int) -> tuple[Mixer, FeedForward]:
        w, hidden, name = self.weights, self.hidden, f"blk.{index}"
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        attention_norm = w.floats(f"{name}.attn_norm.weight", hidden)
        q = w.matrix(f"{name}.attn_q.weight", queries, hidden)
        k = w.matrix(f"{name}.attn_k.weight", keys, hidden)
        v = w.matrix(f"{name}.attn_v.weight", keys, hidden)
        output = w.matrix(f"{name}.attn_output.weight", hidden, queries)
        experts_norm = w.floats(f"{name}.ffn_norm.weight", hidden)
        router = w.matrix(f"{name}.ffn_gate_inp.weight", self.experts.per_layer, hidden)
        residual_scale = self.number("residual_scale", 1.0)
        attention = Attention(
            self.heads,
            self.kv_heads,
            self.head_dim,
            self.new_kv_tiles(),
            scale=self.number("attention.scale", self.head_dim**-0.5),
            frequencies=self.rope_frequencies,
            adjacent_pairs=True,  # the file's query and key rows are permuted for it
        )

        def mix(ops: Ops, x: Tensor, tile: Tile) -> None:
            query, key, value = ops.linear(ops.norm(x, attention_norm, self.epsilon), q, k, v)
            mixed = ops.attention(query, key, value, attention, tile)
            ops.add_linear(x, mixed, output, residual_scale)

        def feed_forward(ops: Ops, x: Tensor) -> None:
            u = ops.norm(x, experts_norm, self.epsilon)
            (logits,) = ops.linear(u, router)
            ops.add_experts(x, u, ops.route(u, logits, index), residual_scale)

        return mix, feed_forward
