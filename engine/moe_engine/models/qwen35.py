"""Qwen3.5 and 3.6: gated DeltaNet, and gated attention every few layers. The MoE models have a
shared expert beside the routed ones, and the dense models one plain feed-forward block.

Qwen3-Next came before them, and differs only in the order of its DeltaNet heads.
"""

from __future__ import annotations

from dataclasses import replace

from moe_engine.models.attention import AttentionSpec, read_attention
from moe_engine.models.config import DraftSpec, LayerSpec, ModelConfig, make_config
from moe_engine.models.delta_net import read_delta_net
from moe_engine.models.feed_forward import LONE_EXPERT, ExpertsSpec, read_router
from moe_engine.models.header import Header

NORM = "post_attention_norm"


def read_experts(header: Header) -> ExpertsSpec:
    width = header.size("expert_feed_forward_length")
    shared_width = header.size("expert_shared_feed_forward_length")
    return ExpertsSpec(read_router(header), width, NORM, shared_width=shared_width)


def read_gated_attention(header: Header, grouped_heads: bool = False) -> AttentionSpec:
    """Also refuses the keys by which a file of this family could ask for something else."""
    attention = replace(read_attention(header), head_norms=True, gated=True)
    _check_rope_sections(header, attention)
    _check_ollamas_keys(header, grouped_heads)
    return attention


def read_moe_config(header: Header, grouped_heads: bool = False) -> ModelConfig:
    return _read(header, read_experts(header), grouped_heads)


def read_next_config(header: Header) -> ModelConfig:
    return read_moe_config(header, grouped_heads=True)


def read_dense_config(header: Header) -> ModelConfig:
    return _read(header, ExpertsSpec(LONE_EXPERT, header.size("feed_forward_length"), NORM))


def _read(header: Header, experts: ExpertsSpec, grouped_heads: bool = False) -> ModelConfig:
    tensors = header.file.tensors
    attention = read_gated_attention(header, grouped_heads)
    layers = []
    for layer in header.layer_numbers(header.count("nextn_predict_layers")):
        attends = f"blk.{layer}.attn_output.weight" in tensors
        mixer = attention if attends else read_delta_net(header, grouped_heads)
        layers.append(LayerSpec(mixer, experts))
    draft = DraftSpec(attention, experts) if header.has_draft_block(len(layers)) else None
    return make_config(header, layers, draft=draft, own_keys=("nextn_predict_layers",))


def _check_ollamas_keys(header: Header, grouped_heads: bool) -> None:
    """Refuses value heads in another order, and experts' weights that are not normalised."""
    for name, value in (("ssm.v_head_reordered", not grouped_heads), ("norm_top_k_prob", True)):
        if header.file.value(header.key(name), bool, value) != value:
            raise header.unsupported(name)


def _check_rope_sections(header: Header, attention: AttentionSpec) -> None:
    """Refuses sections that leave a pair over, which llama.cpp would not turn. RoPE's pairs are
    dealt in turn to an image's three axes, which all count positions in text."""
    name = "rope.dimension_sections"
    if sections := header.file.value(header.key(name), list, []):
        if len(sections) < 3 or type(sections[0]) is not int or sum(sections) < 1:
            raise header.unsupported(name)
        pairs = min(len(attention.rope.frequencies), sum(sections))
        if any(pair // 3 >= sections[pair % 3] for pair in range(pairs)):
            raise header.unsupported(name)
