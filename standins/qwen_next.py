"""`qwen3next`: Qwen3-Coder-Next's keys and tensors, at full size or tiny, in Q4_K_M's types."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gguf import GGMLQuantizationType as Q

from standins import qwen
from standins.blueprint import Blueprint, Tensor
from standins.type_mix import has_more_bits
from standins.vocab import Vocab

ARCH = "qwen3next"
SIZES = {
    "full": replace(
        qwen.SIZES["full"], layers=48, experts=512, experts_used=10, vocab=151_936,
        first_special=151_643, q6_down_layers=tuple(n for n in range(48) if has_more_bits(n, 48)),
    ),
    "tiny": replace(
        qwen.SIZES["tiny"], hidden=256, key_heads=2, value_heads=4, experts=16, experts_used=10
    ),
}  # fmt: skip
# As many experts as the real model; narrow, to stay small.
ALL_EXPERTS = replace(SIZES["tiny"], layers=2, hidden=128, experts=512, expert_width=32)
_TYPES = {"attn_qkv": Q.Q5_K, "attn_v": Q.Q6_K, "ffn_down_shexp": Q.Q6_K}  # in place of Q4_K


def blueprint(
    s: qwen.Size,
    vocab: Vocab | None = None,
    template: str = qwen.CHATML,
    mtp: bool = False,
    joined: bool = False,
) -> Blueprint:
    """Files of the older Qwen3-Next-80B may be `joined`, with `ssm_in`, or have an MTP block."""
    later = qwen.blueprint(s, vocab, template, mtp)
    fields = {
        key.replace(qwen.ARCH, ARCH): value
        for key, value in later.fields.items()
        if not key.startswith("general.") and "dimension_sections" not in key
    }
    fields |= {
        "general.name": "Qwen3-Coder-Next (random-weight stand-in)",
        "general.file_type": later.fields["general.file_type"],
        f"{ARCH}.rope.freq_base": 5e6,
        "tokenizer.ggml.pre": "qwen2",
    }
    return Blueprint(ARCH, fields, list(_tensors(later.tensors, s, joined)))


def _tensors(later: list[Tensor], s: qwen.Size, joined: bool) -> Iterator[Tensor]:
    for t in later:
        kind = t.name.split(".")[-2]
        if t.type in (Q.Q8_0, Q.Q5_K):
            t = replace(t, type=_TYPES.get(kind, Q.Q4_K))
        if kind == "ssm_beta":
            yield Tensor(t.name.replace(kind, "ssm_ba"), (2 * s.value_heads, s.hidden), Q.Q4_K)
        elif kind == "attn_qkv" and joined:
            rows = t.shape[0] + s.value_heads * qwen.STATE_DIM
            yield Tensor(t.name.replace(kind, "ssm_in"), (rows, s.hidden), Q.Q4_K)
        elif kind != "ssm_alpha" and not (kind == "attn_gate" and joined):
            yield t
