"""The layers that DeepSeek-V3 began and the GLMs follow: leading dense blocks, then experts under
a sigmoid router with a bias, beside a shared expert without a gate."""

from __future__ import annotations

from dataclasses import replace

from moe_engine.models.attention import AttentionSpec
from moe_engine.models.config import DraftSpec, LayerSpec, ModelConfig, make_config
from moe_engine.models.feed_forward import DenseSpec, ExpertsSpec, read_router
from moe_engine.models.header import Header
from moe_engine.models.latent_attention import LatentSpec
from moe_engine.models.unsupported import NeutralValues
from moe_engine.ops.tensors import Score

SIGMOID = 2  # as expert_gating_func


def sigmoid_moe_config(
    header: Header,
    attention: AttentionSpec | LatentSpec,
    norm: str,
    neutral_values: NeutralValues,
) -> ModelConfig:
    """`norm` names the tensor of a block's second norm."""
    numbers = header.layer_numbers(header.count("nextn_predict_layers"))
    leading = header.count("leading_dense_block_count")
    header.require(leading < len(numbers), "no block with experts")
    experts = _read_experts(header, leading, norm)
    dense = DenseSpec(header.size("feed_forward_length"), norm)
    return make_config(
        header,
        [LayerSpec(attention, dense if layer < leading else experts) for layer in numbers],
        draft=DraftSpec(attention, experts) if header.has_draft_block(len(numbers)) else None,
        own_keys=("leading_dense_block_count", "nextn_predict_layers"),
        # Early files do not state the function. Their router's bias tells it.
        neutral_values={"expert_gating_func": (0, SIGMOID), **neutral_values},
    )


def _read_experts(header: Header, first_layer: int, norm: str) -> ExpertsSpec:
    has_bias = f"blk.{first_layer}.exp_probs_b.bias" in header.file.tensors
    header.require(has_bias, "a router without a selection bias (exp_probs_b)")
    normalised = header.file.value(header.key("expert_weights_norm"), bool, False)
    header.require(normalised, "experts' weights that are not normalised (expert_weights_norm)")
    router = replace(read_router(header), score=Score.SIGMOID, choice_bias=True)
    width = header.size("expert_feed_forward_length")
    shared_width = width * header.count("expert_shared_count")
    return ExpertsSpec(router, width, norm, shared_width=shared_width, shared_gate=False)
