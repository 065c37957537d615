"""IBM Granite 3 MoE: Llama's attention, routed experts, and four fixed multipliers."""

from __future__ import annotations

from moe_engine.gguf_file import GgufFile
from moe_engine.models.base import FeedForward, Mixer, Model, read_size
from moe_engine.models.blocks import SelfAttention, routed_experts


class GraniteMoe(Model):
    def __init__(self, file: GgufFile) -> None:
        super().__init__(
            file, read_size(file, "block_count"), read_size(file, "feed_forward_length")
        )
        self.embedding_scale = self.number("embedding_scale", 1.0)
        self.logit_scale = 1 / self.number("logit_scale", 1.0)
        self.require("blk.0.ffn_up_shexp.weight" not in file.tensors, "shared experts")

    def build_layer(self, index: int) -> tuple[Mixer, FeedForward]:
        residual_scale = self.number("residual_scale", 1.0)
        attention = SelfAttention(
            self,
            index,
            adjacent_pairs=True,  # the file's query and key rows are permuted for it
            scale=self.number("attention.scale", self.head_dim**-0.5),
            residual_scale=residual_scale,
        )
        return attention, routed_experts(self, index, "ffn_norm", residual_scale)
