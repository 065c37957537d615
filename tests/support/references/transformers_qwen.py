"""Qwen3, and the hybrids from Qwen3-Next to Qwen3.6, for transformers_model.py."""

import numpy as np
import transformers


def hybrid_config(file):
    dense = file.architecture == "qwen35"
    moe_sizes = {
        "num_experts": file.key("expert_count"),
        "moe_intermediate_size": file.key("expert_feed_forward_length"),
        "shared_expert_intermediate_size": file.key("expert_shared_feed_forward_length"),
    }
    sections = file.key("rope.dimension_sections")
    return dict(
        **file.common_config(),
        **({"intermediate_size": file.key("feed_forward_length")} if dense else moe_sizes),
        head_dim=file.key("attention.key_length"),
        full_attention_interval=file.key("full_attention_interval"),
        linear_conv_kernel_dim=file.key("ssm.conv_kernel"),
        linear_key_head_dim=file.key("ssm.state_size"),
        linear_value_head_dim=file.key("ssm.state_size"),
        linear_num_key_heads=file.key("ssm.group_count"),
        linear_num_value_heads=file.key("ssm.time_step_rank"),
        rope_parameters={
            **file.rope(),
            "partial_rotary_factor": file.key("rope.dimension_count")
            / file.key("attention.key_length"),
            **({"mrope_section": sections[:3], "mrope_interleaved": True} if sections else {}),
        },
    )


def hybrid(file):
    kind = {
        "qwen35": transformers.Qwen3_5ForCausalLM,
        "qwen35moe": transformers.Qwen3_5MoeForCausalLM,
        "qwen3next": transformers.Qwen3NextForCausalLM,
    }[file.architecture]
    config = kind.config_class(**hybrid_config(file))
    weights = file.outer_weights()
    weights["model.norm.weight"] = file.tensor("output_norm") - 1  # most norms apply 1 + w
    for layer in range(config.num_hidden_layers):
        block = hybrid_block(file, config, layer) | {
            "input_layernorm.weight": file.tensor(f"blk.{layer}.attn_norm") - 1,
            "post_attention_layernorm.weight": file.tensor(f"blk.{layer}.post_attention_norm") - 1,
        }
        weights |= {f"model.layers.{layer}.{name}": w for name, w in block.items()}
    return kind, config, weights


def hybrid_block(file, config, layer):
    """Its mixer and its feed-forward block, without their norms."""
    dense = file.architecture == "qwen35"
    tensor = file.block(layer)
    block = {}
    if not dense:
        block |= _experts(file, layer)
        block["mlp.shared_expert_gate.weight"] = tensor("ffn_gate_inp_shexp")[None]
    module, suffix = ("mlp", "") if dense else ("mlp.shared_expert", "_shexp")
    for part in ("gate", "up", "down"):
        block[f"{module}.{part}_proj.weight"] = tensor(f"ffn_{part}{suffix}")
    if config.layer_types[layer] != "linear_attention":
        return block | _gated_attention(file, layer)
    if file.architecture == "qwen3next":
        return block | _grouped_delta_net(tensor, config, f"blk.{layer}.ssm_in" in file.tensors)
    return block | _delta_net(tensor, config)


def _experts(file, layer):
    return {
        "mlp.gate.weight": file.tensor(f"blk.{layer}.ffn_gate_inp"),
        "mlp.experts.gate_up_proj": file.gate_up(layer),
        "mlp.experts.down_proj": file.tensor(f"blk.{layer}.ffn_down_exps"),
    }


def _gated_attention(file, layer):
    tensor = file.block(layer)
    return file.projections(layer) | {
        "self_attn.q_norm.weight": tensor("attn_q_norm") - 1,
        "self_attn.k_norm.weight": tensor("attn_k_norm") - 1,
    }


def _delta_net(tensor, config):
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    qk_rows = 2 * key_heads * config.linear_key_head_dim

    def regroup(rows):
        """GGUF cycles through the key heads; the checkpoint groups value heads by theirs."""
        return (
            rows.reshape(value_heads // key_heads, key_heads, -1).swapaxes(0, 1).reshape(rows.shape)
        )

    def regroup_values(rows):
        return np.vstack([rows[:qk_rows], regroup(rows[qk_rows:])])

    return {
        "linear_attn.in_proj_qkv.weight": regroup_values(tensor("attn_qkv")),
        "linear_attn.conv1d.weight": regroup_values(tensor("ssm_conv1d"))[:, None],
        "linear_attn.in_proj_z.weight": regroup(tensor("attn_gate")),
        "linear_attn.in_proj_a.weight": regroup(tensor("ssm_alpha")),
        "linear_attn.in_proj_b.weight": regroup(tensor("ssm_beta")),
        "linear_attn.A_log": regroup(np.log(-tensor("ssm_a"))),
        "linear_attn.dt_bias": regroup(tensor("ssm_dt.bias")),
        "linear_attn.norm.weight": tensor("ssm_norm"),
        "linear_attn.out_proj.weight": regroup(tensor("ssm_out").T).T,
    }


def _grouped_delta_net(tensor, config, joined):
    """Qwen3-Next's is the checkpoint's, but newer files have sorted its input rows by kind."""
    if joined:
        inputs = tensor("ssm_in")
    else:
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        parts = *np.split(tensor("attn_qkv"), [keys, 2 * keys]), tensor("attn_gate")
        by_head = [part.reshape(config.linear_num_key_heads, -1) for part in parts]
        inputs = np.hstack(by_head).reshape(-1, config.hidden_size)
    return {
        "linear_attn.in_proj_qkvz.weight": inputs,
        "linear_attn.in_proj_ba.weight": tensor("ssm_ba"),
        "linear_attn.conv1d.weight": tensor("ssm_conv1d")[:, None],
        "linear_attn.A_log": np.log(-tensor("ssm_a")),
        "linear_attn.dt_bias": tensor("ssm_dt.bias"),
        "linear_attn.norm.weight": tensor("ssm_norm"),
        "linear_attn.out_proj.weight": tensor("ssm_out"),
    }


def qwen3(file):
    config = transformers.Qwen3MoeConfig(
        **file.common_config(),
        head_dim=file.key("attention.key_length"),
        num_experts=file.key("expert_count"),
        moe_intermediate_size=file.key("expert_feed_forward_length"),
        norm_topk_prob=True,
        max_position_embeddings=file.key("context_length"),
        rope_parameters=file.rope(),
    )
    weights = file.outer_weights()
    for layer in range(config.num_hidden_layers):
        tensor = file.block(layer)
        block = file.projections(layer) | _experts(file, layer)
        block |= {
            "input_layernorm.weight": tensor("attn_norm"),
            "self_attn.q_norm.weight": tensor("attn_q_norm"),
            "self_attn.k_norm.weight": tensor("attn_k_norm"),
            "post_attention_layernorm.weight": tensor("ffn_norm"),
        }
        weights |= {f"model.layers.{layer}.{name}": w for name, w in block.items()}
    return transformers.Qwen3MoeForCausalLM, config, weights
