"""The keys and tensors of Gemma 4 26B-A4B's Q4_K_M file, at full size or tiny."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Q

from standins.blueprint import Blueprint, Tensor
from standins.type_mix import has_more_bits
from standins.vocab import Vocab, made_up_gemma_vocab

ARCH = "gemma4"
WINDOW_DIM = 256
GLOBAL_DIM = 512
TEMPLATE = Path(__file__).with_name("gemma4.jinja").read_text()


@dataclass(frozen=True)
class Size:
    layers: int
    period: int  # the last block of each period is global
    hidden: int
    heads: int
    window: int
    dense_width: int
    experts: int
    experts_used: int
    expert_width: int
    vocab: int

    def has_window(self, layer: int) -> bool:
        return (layer + 1) % self.period != 0

    def kv_heads(self, layer: int) -> int:
        return self.heads // (2 if self.has_window(layer) else 8)


SIZES = {
    "full": Size(30, 6, 2816, 16, 1024, 2112, 128, 8, 704, 262_144),
    # Like the real widths, these are no multiples of 256.
    "tiny": Size(4, 2, 256, 8, 21, 160, 32, 4, 64, 1088),
}


def blueprint(s: Size, vocab: Vocab | None = None, template: str = TEMPLATE) -> Blueprint:
    vocab = vocab or made_up_gemma_vocab(s.vocab)
    layers = range(s.layers)
    keys = {
        "block_count": s.layers,
        "context_length": 262_144,
        "embedding_length": s.hidden,
        "feed_forward_length": s.dense_width,
        "attention.head_count": s.heads,
        "attention.head_count_kv": np.array([s.kv_heads(layer) for layer in layers], np.int32),
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "expert_count": s.experts,
        "expert_used_count": s.experts_used,
        "attention.key_length": GLOBAL_DIM,
        "attention.value_length": GLOBAL_DIM,
        "final_logit_softcapping": 30.0,
        "attention.sliding_window": s.window,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "attention.sliding_window_pattern": [s.has_window(layer) for layer in layers],
        "attention.key_length_swa": WINDOW_DIM,
        "attention.value_length_swa": WINDOW_DIM,
        "expert_feed_forward_length": s.expert_width,
        "rope.dimension_count": GLOBAL_DIM,
        "rope.dimension_count_swa": WINDOW_DIM,
    }
    fields = {
        "general.name": "Gemma 4 26B-A4B (random-weight stand-in)",
        "general.sampling.top_k": np.int32(64),
        "general.sampling.top_p": 0.95,
        "general.sampling.temp": 1.0,
        **{f"{ARCH}.{key}": value for key, value in keys.items()},
        **vocab.fields("gemma4", bos="<bos>", eos="<eos>"),
        "tokenizer.chat_template": template,
    }
    tensors = [
        Tensor("output_norm.weight", (s.hidden,), Q.F32, gain=4),  # so that logits feel their cap
        Tensor("rope_freqs.weight", (GLOBAL_DIM // 2,), Q.F32),
        Tensor("token_embd.weight", (len(vocab.tokens), s.hidden), Q.Q6_K, 2 * s.hidden**-0.5),
        *(t for layer in layers for t in _block_tensors(s, layer)),
    ]
    return Blueprint(ARCH, fields, tensors)


def _block_tensors(s: Size, layer: int) -> Iterator[Tensor]:
    def matrix(name: str, qtype: Q, *shape: int) -> Tensor:
        return Tensor(f"blk.{layer}.{name}.weight", shape, qtype)

    def vector(name: str, width: int, gain: float = 1.0) -> Tensor:
        return Tensor(f"blk.{layer}.{name}", (width,), Q.F32, gain)

    windows = [other for other in range(s.layers) if s.has_window(other)]
    dim = WINDOW_DIM if layer in windows else GLOBAL_DIM
    keys = s.kv_heads(layer) * dim
    down = Q.Q8_0 if has_more_bits(layer, s.layers) else Q.Q5_0
    yield matrix("attn_q", Q.Q4_K, s.heads * dim, s.hidden)
    yield matrix("attn_k", Q.Q4_K, keys, s.hidden)
    if layer in windows:
        finer = has_more_bits(windows.index(layer), len(windows))
        yield matrix("attn_v", Q.Q6_K if finer else Q.Q4_K, keys, s.hidden)
    yield matrix("attn_output", Q.Q4_K, s.hidden, s.heads * dim)
    yield vector("attn_q_norm.weight", dim)
    yield vector("attn_k_norm.weight", dim, dim**-0.5)  # attention has no scale of its own
    yield matrix("ffn_gate", Q.Q4_K, s.dense_width, s.hidden)
    yield matrix("ffn_up", Q.Q4_K, s.dense_width, s.hidden)
    yield matrix("ffn_down", down, s.hidden, s.dense_width)
    yield matrix("ffn_gate_inp", Q.F32, s.experts, s.hidden)
    yield vector("ffn_gate_inp.scale", s.hidden, s.hidden**0.5)
    yield matrix("ffn_gate_up_exps", Q.Q4_K, s.experts, 2 * s.expert_width, s.hidden)
    yield matrix("ffn_down_exps", down, s.experts, s.hidden, s.expert_width)
    yield vector("ffn_down_exps.scale", s.experts)
    for name in ("attn_norm", "ffn_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"):
        yield vector(f"{name}.weight", s.hidden)
    for name in ("post_attention_norm", "post_ffw_norm"):
        yield vector(f"{name}.weight", s.hidden, 0.7)
    yield vector("layer_output_scale.weight", 1)
