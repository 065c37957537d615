"""The keys and tensors of the Q4_K_M files of GLM-4.5-Air (`glm4moe`) and GLM-4.7-Flash
(`deepseek2`), at full size or tiny."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType as Q

from standins.blueprint import Blueprint, Tensor
from standins.type_mix import has_more_bits
from standins.vocab import GLM_SPECIALS, Vocab, made_up_vocab

ROPE_DIM = 64
HEAD_DIM = 128  # of Air
LATENT_RANK = 512  # and these of Flash
PLAIN_DIM = 192
VALUE_DIM = 256
TEMPLATE = Path(__file__).with_name("glm.jinja").read_text()


@dataclass(frozen=True)
class Size:
    layers: int  # without the MTP block; the first is dense
    hidden: int
    heads: int
    dense_width: int
    experts: int
    experts_used: int
    expert_width: int
    vocab: int
    first_special: int
    kv_heads: int = 1
    query_rank: int = 0  # only with latent attention
    # At 1, 47 random blocks amplify rounding to a quarter of the logits.
    embedding_gain: float = 1.0


# Like the real widths, the tiny Air's hold no whole K-quant blocks.
AIR = {
    "full": Size(46, 4096, 96, 10944, 128, 8, 1408, 151_552, 151_329, kv_heads=8, embedding_gain=8),
    "tiny": Size(3, 256, 12, 352, 12, 4, 96, 1088, 1060),
}
FLASH = {
    "full": Size(
        47, 2048, 20, 10240, 64, 4, 1536, 154_880, 154_820, query_rank=768, embedding_gain=8
    ),
    "tiny": Size(3, 256, 4, 512, 8, 3, 256, 1088, 1060, query_rank=256),
}


def blueprint(
    s: Size, vocab: Vocab | None = None, template: str = TEMPLATE, mtp: bool = False
) -> Blueprint:
    vocab = vocab or made_up_vocab(s.vocab, s.first_special, GLM_SPECIALS)
    name = "GLM-4.7-Flash" if s.query_rank else "GLM-4.5-Air"
    architecture = "deepseek2" if s.query_rank else "glm4moe"
    keys = {
        "block_count": s.layers + mtp,
        "embedding_length": s.hidden,
        "feed_forward_length": s.dense_width,
        "leading_dense_block_count": 1,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 1e6,
        "rope.dimension_count": ROPE_DIM,
        "expert_count": s.experts,
        "expert_used_count": s.experts_used,
        "expert_feed_forward_length": s.expert_width,
        "expert_shared_count": 1,
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        **({"nextn_predict_layers": 1} if mtp else {}),
        **own_keys(s),
    }
    fields = {
        "general.name": f"{name} (random-weight stand-in)",
        **{f"{architecture}.{key}": value for key, value in keys.items()},
        **vocab.fields("glm4", bos="[gMASK]", eos="<|endoftext|>"),
        "tokenizer.chat_template": template,
    }
    table = len(vocab.tokens), s.hidden
    tensors = [
        Tensor("output.weight", table, Q.Q6_K),
        Tensor("output_norm.weight", (s.hidden,), Q.F32),
        Tensor("token_embd.weight", table, Q.Q4_K, s.embedding_gain),
    ]
    for layer in range(s.layers + mtp):
        block = f"blk.{layer}"
        wide = has_more_bits(layer, s.layers + mtp)
        tensors += latent_tensors(s, block) if s.query_rank else attention_tensors(s, block, wide)
        tensors += expert_tensors(s, block, wide) if layer else dense_tensors(s, block)
    if mtp:
        tensors += draft_tensors(s, f"blk.{s.layers}.nextn", table)
    return Blueprint(architecture, fields, tensors)


def own_keys(s: Size) -> dict[str, Any]:
    if not s.query_rank:
        return {
            "context_length": 131_072,
            "attention.key_length": HEAD_DIM,
            "attention.value_length": HEAD_DIM,
            "expert_weights_scale": 1.0,
        }
    return {
        "context_length": 202_752,
        "attention.key_length": LATENT_RANK + ROPE_DIM,
        "attention.value_length": LATENT_RANK,
        "attention.key_length_mla": PLAIN_DIM + ROPE_DIM,
        "attention.value_length_mla": VALUE_DIM,
        "attention.q_lora_rank": s.query_rank,
        "attention.kv_lora_rank": LATENT_RANK,
        "expert_weights_scale": 1.8,
    }


def down_type(width: int, wide: bool) -> Q:
    if width % 256:
        return Q.Q8_0 if wide else Q.Q5_0
    return Q.Q6_K if wide else Q.Q4_K


def attention_tensors(s: Size, block: str, wide: bool) -> Iterator[Tensor]:
    queries = s.heads * HEAD_DIM
    keys = s.kv_heads * HEAD_DIM
    yield Tensor(f"{block}.attn_norm.weight", (s.hidden,), Q.F32)
    for name, rows in (("q", queries), ("k", keys), ("v", keys)):
        qtype = Q.Q6_K if wide and name == "v" else Q.Q4_K
        yield Tensor(f"{block}.attn_{name}.weight", (rows, s.hidden), qtype)
        yield Tensor(f"{block}.attn_{name}.bias", (rows,), Q.F32, 0.3 * rows**0.5)
    yield Tensor(f"{block}.attn_output.weight", (s.hidden, queries), Q.Q4_K)
    yield Tensor(f"{block}.post_attention_norm.weight", (s.hidden,), Q.F32)


def latent_tensors(s: Size, block: str) -> Iterator[Tensor]:
    name = f"{block}.attn"
    yield Tensor(f"{name}_norm.weight", (s.hidden,), Q.F32)
    yield Tensor(f"{name}_q_a.weight", (s.query_rank, s.hidden), Q.Q4_K)
    yield Tensor(f"{name}_q_a_norm.weight", (s.query_rank,), Q.F32)
    yield Tensor(f"{name}_q_b.weight", (s.heads * (PLAIN_DIM + ROPE_DIM), s.query_rank), Q.Q4_K)
    yield Tensor(f"{name}_kv_a_mqa.weight", (LATENT_RANK + ROPE_DIM, s.hidden), Q.Q8_0)
    yield Tensor(f"{name}_kv_a_norm.weight", (LATENT_RANK,), Q.F32)
    unit_keys = (PLAIN_DIM / LATENT_RANK) ** 0.5  # it is stored transposed
    yield Tensor(f"{name}_k_b.weight", (s.heads, LATENT_RANK, PLAIN_DIM), Q.Q8_0, unit_keys)
    yield Tensor(f"{name}_v_b.weight", (s.heads, VALUE_DIM, LATENT_RANK), Q.Q8_0)
    yield Tensor(f"{name}_output.weight", (s.hidden, s.heads * VALUE_DIM), Q.Q4_K)
    yield Tensor(f"{block}.ffn_norm.weight", (s.hidden,), Q.F32)


def dense_tensors(s: Size, block: str) -> Iterator[Tensor]:
    width = s.dense_width
    for name in ("gate", "up"):
        yield Tensor(f"{block}.ffn_{name}.weight", (width, s.hidden), Q.Q4_K)
    yield Tensor(f"{block}.ffn_down.weight", (s.hidden, width), down_type(width, wide=True))


def expert_tensors(s: Size, block: str, wide: bool) -> Iterator[Tensor]:
    width = s.expert_width
    yield Tensor(f"{block}.ffn_gate_inp.weight", (s.experts, s.hidden), Q.F32)
    yield Tensor(f"{block}.exp_probs_b.bias", (s.experts,), Q.F32, 0.1 * s.experts**0.5)
    for name in ("gate", "up"):
        yield Tensor(f"{block}.ffn_{name}_exps.weight", (s.experts, width, s.hidden), Q.Q4_K)
        yield Tensor(f"{block}.ffn_{name}_shexp.weight", (width, s.hidden), Q.Q5_K)
    # Sigmoid weights are nearly equal, so a choice that rounding tips must not weigh too much.
    shape = s.experts, s.hidden, width
    yield Tensor(f"{block}.ffn_down_exps.weight", shape, down_type(width, wide), gain=0.5)
    yield Tensor(f"{block}.ffn_down_shexp.weight", shape[1:], down_type(width, wide=True))


def draft_tensors(s: Size, name: str, table: tuple[int, int]) -> Iterator[Tensor]:
    yield Tensor(f"{name}.eh_proj.weight", (s.hidden, 2 * s.hidden), Q.Q4_K)
    for norm in ("enorm", "hnorm", "shared_head_norm"):
        yield Tensor(f"{name}.{norm}.weight", (s.hidden,), Q.F32)
    if not s.query_rank:
        yield Tensor(f"{name}.embed_tokens.weight", table, Q.Q4_K)
        yield Tensor(f"{name}.shared_head_head.weight", table, Q.Q4_K)
