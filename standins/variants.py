"""Tiny models that between them cover the layouts, types and activations of real files."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gguf import GGMLQuantizationType as Q

from standins import (
    deepseek,
    gemma,
    glm,
    gpt_oss,
    granite,
    qwen,
    qwen3,
    qwen4,
    qwen_dense,
    qwen_next,
)
from standins.blocks import WeightType
from standins.blueprint import Blueprint
from standins.outliers import with_outliers
from standins.writer import write_standin

# As many experts as the real model, so that the last fills a byte; narrow, to stay small.
ALL_EXPERTS = replace(qwen.SIZES["tiny"], layers=2, experts=256, experts_used=8, expert_width=32)
OLDER_NEXT = replace(qwen_next.ALL_EXPERTS, experts=16)
COMMON_TYPES = (Q.F32, Q.F16, Q.BF16, Q.Q4_0, Q.Q5_0, Q.Q8_0, Q.Q4_K, Q.Q5_K, Q.Q6_K)
OTHER_TYPES = (
    *(Q.MXFP4, Q.IQ4_NL, Q.IQ4_XS, Q.Q4_1, Q.Q5_1, Q.Q2_K, Q.Q3_K),
    *(Q.IQ2_XXS, Q.IQ2_XS, Q.IQ2_S, Q.IQ3_XXS, Q.IQ3_S),
)


def unquantised(blueprint: Blueprint) -> Blueprint:
    tensors = [t if t.type == Q.I32 else replace(t, type=Q.F32) for t in blueprint.tensors]
    return replace(blueprint, tensors=tensors)


def fused(blueprint: Blueprint) -> Blueprint:
    """One `ffn_gate_up_exps` in place of each block's gate and up tensors."""
    tensors = []
    for t in blueprint.tensors:
        if "ffn_gate_exps" in t.name:
            experts, width, hidden = t.shape
            name = t.name.replace("gate", "gate_up")
            tensors.append(replace(t, name=name, shape=(experts, 2 * width, hidden)))
        elif "ffn_up_exps" not in t.name:
            tensors.append(t)
    return replace(blueprint, tensors=tensors)


def scriptable(blueprint: Blueprint) -> Blueprint:
    """For scripted routing: with embeddings in Q8_0, which their codes need, and with an output
    matrix of its own, since one matrix cannot both hold a token and point to the next."""
    tensors = {t.name: t for t in blueprint.tensors}
    table = tensors["token_embd.weight"]
    tensors[table.name] = replace(table, type=Q.Q8_0)
    tensors.setdefault("output.weight", replace(table, name="output.weight"))
    return replace(blueprint, tensors=list(tensors.values()))


def draft_alone(blueprint: Blueprint) -> Blueprint:
    """The last block, which is the MTP head, as publishers put it in a file of its own."""
    last = blueprint.fields[f"{blueprint.architecture}.block_count"] - 1
    tensors = [t for t in blueprint.tensors if t.name.startswith(f"blk.{last}.")]
    return replace(blueprint, tensors=tensors)


def with_types(blueprint: Blueprint, dealt: Sequence[WeightType]) -> Blueprint:
    """Deals the types out to the experts, and again to the other matrices."""
    experts = itertools.cycle(dealt)
    trunk = itertools.cycle(reversed(dealt))
    tensors = []
    for t in blueprint.tensors:
        stays_float = len(t.shape) == 1 or "ffn_gate_inp" in t.name or "conv1d" in t.name
        types = experts if "_exps" in t.name else trunk
        tensors.append(t if stays_float else replace(t, type=next(types)))
    return replace(blueprint, tensors=tensors)


def tiny_qwen(mtp: bool = False) -> Blueprint:
    return qwen.blueprint(qwen.SIZES["tiny"], mtp=mtp)


VARIANTS = {
    "default": lambda: tiny_qwen(mtp=True),
    "no_mtp": tiny_qwen,
    "fused": lambda: fused(tiny_qwen()),
    "f32": lambda: unquantised(tiny_qwen()),
    "all_types": lambda: with_types(tiny_qwen(), COMMON_TYPES),
    "other_types": lambda: with_types(tiny_qwen(), OTHER_TYPES),
    "outliers": tiny_qwen,
    "outliers_f32": lambda: unquantised(tiny_qwen()),
    "all_experts_f32": lambda: unquantised(qwen.blueprint(ALL_EXPERTS, mtp=False)),
    "granite": granite.blueprint,
    "granite_f32": lambda: unquantised(granite.blueprint()),
    "qwen3": qwen3.blueprint,
    "qwen3_f32": lambda: unquantised(qwen3.blueprint()),
    "dense": lambda: qwen_dense.blueprint(qwen_dense.SIZES["tiny"]),
    "dense_f32": lambda: unquantised(qwen_dense.blueprint(qwen_dense.SIZES["tiny"], mtp=False)),
    "qwen3next": lambda: qwen_next.blueprint(qwen_next.SIZES["tiny"]),
    "qwen3next_f32": lambda: unquantised(qwen_next.blueprint(qwen_next.ALL_EXPERTS)),
    "qwen3next_joined_f32": lambda: unquantised(qwen_next.blueprint(OLDER_NEXT, joined=True)),
    "gemma": lambda: gemma.blueprint(gemma.SIZES["tiny"]),
    "gemma_f32": lambda: unquantised(gemma.blueprint(gemma.SIZES["tiny"])),
    "glm_air": lambda: glm.blueprint(glm.AIR["tiny"], mtp=True),
    "glm_air_f32": lambda: unquantised(glm.blueprint(glm.AIR["tiny"])),
    "glm_flash": lambda: glm.blueprint(glm.FLASH["tiny"], mtp=True),
    "glm_flash_f32": lambda: unquantised(glm.blueprint(glm.FLASH["tiny"])),
    # With two experts, one choice that rounding changes upsets the rest of the sequence: any
    # disturbance of 1e-4 moves the median error between 0.02 and 0.07. With four it stays at 0.02.
    "qwen4": lambda: qwen4.blueprint(replace(qwen4.QWEN4_SIZES["tiny"], experts_used=4)),
    "qwen4_f32": lambda: unquantised(qwen4.blueprint(qwen4.QWEN4_SIZES["tiny"])),
    "flash_next_f32": lambda: unquantised(
        qwen4.blueprint(qwen4.FLASH_NEXT_SIZES["tiny"], mtp=False)
    ),
    "deepseek4": lambda: deepseek.blueprint(deepseek.V4_SIZES["tiny"]),
    "deepseek4_f32": lambda: unquantised(deepseek.blueprint(deepseek.V4_SIZES["tiny"])),
    "deepseek41": lambda: deepseek.blueprint(deepseek.V41_SIZES["tiny"]),
    "deepseek41_f32": lambda: unquantised(deepseek.blueprint(deepseek.V41_SIZES["tiny"])),
    "gpt_oss": lambda: gpt_oss.blueprint(gpt_oss.SIZES["tiny"]),
    "gpt_oss_f32": lambda: unquantised(gpt_oss.blueprint(gpt_oss.SIZES["tiny"])),
}


def write_tiny(path: Path, variant: str = "default", seed: int = 0) -> Path:
    edit = with_outliers if variant.startswith("outliers") else None
    return write_standin(path, VARIANTS[variant](), seed, edit=edit)
