"""OpenAI's gpt-oss: attention with sinks, a sliding window in every other layer, and biases."""

from __future__ import annotations

from moe_engine.gguf_file import GgufFile
from moe_engine.models.base import FeedForward, Mixer, Model, read_size
from moe_engine.models.blocks import SelfAttention, routed_experts
from moe_engine.ops.tensors import NO_WINDOW


class GptOss(Model):
    clamped_experts = True
    whole_yarn_bounds = False  # as it was trained; llama.cpp rounds them

    def __init__(self, file: GgufFile) -> None:
        width = read_size(file, "expert_feed_forward_length")
        super().__init__(file, read_size(file, "block_count"), width)

    def build_layer(self, index: int) -> tuple[Mixer, FeedForward]:
        window = NO_WINDOW if index % 2 else min(self.size("attention.sliding_window"), NO_WINDOW)
        sinks = self.weights.floats(f"blk.{index}.attn_sinks.weight", self.heads)
        attention = SelfAttention(self, index, window=window, sinks=sinks)
        return attention, routed_experts(self, index, "post_attention_norm")
