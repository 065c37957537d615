"""The GLMs for transformers_model.py: each gives the class, the config and the weights."""

import numpy as np
import transformers


def air(file):
    head_dim = file.key("attention.key_length")
    head_norms = "blk.0.attn_q_norm" in file.tensors
    config = transformers.Glm4MoeConfig(
        **file.common_config(),
        **_expert_config(file),
        first_k_dense_replace=file.key("leading_dense_block_count"),
        head_dim=head_dim,
        attention_bias=True,
        use_qk_norm=head_norms,
        rope_parameters={
            **file.rope(),
            "partial_rotary_factor": file.key("rope.dimension_count") / head_dim,
        },
    )

    def attention(tensor):
        block = {"o_proj.weight": tensor("attn_output")}
        for name in "qkv":
            block[f"{name}_proj.weight"] = tensor(f"attn_{name}")
            block[f"{name}_proj.bias"] = tensor(f"attn_{name}.bias")
        for name in "qk" * head_norms:
            block[f"{name}_norm.weight"] = tensor(f"attn_{name}_norm")
        return block

    weights = _weights(file, config, attention, "post_attention_norm")
    return transformers.Glm4MoeForCausalLM, config, weights


def flash(file):
    common = file.common_config()
    leading = file.key("leading_dense_block_count")
    rotated = file.key("rope.dimension_count")
    config = transformers.Glm4MoeLiteConfig(
        **common | {"num_key_value_heads": common["num_attention_heads"]},
        **_expert_config(file),
        mlp_layer_types=["dense"] * leading + ["sparse"] * (common["num_hidden_layers"] - leading),
        q_lora_rank=file.key("attention.q_lora_rank"),
        kv_lora_rank=file.key("attention.kv_lora_rank"),
        qk_rope_head_dim=rotated,
        qk_nope_head_dim=file.key("attention.key_length_mla") - rotated,
        v_head_dim=file.key("attention.value_length_mla"),
        rope_parameters=file.rope(),
    )

    def attention(tensor):
        expansion = np.concatenate([tensor("attn_k_b").swapaxes(1, 2), tensor("attn_v_b")], 1)
        return {
            "q_a_proj.weight": tensor("attn_q_a"),
            "q_a_layernorm.weight": tensor("attn_q_a_norm"),
            "q_b_proj.weight": tensor("attn_q_b"),
            "kv_a_proj_with_mqa.weight": tensor("attn_kv_a_mqa"),
            "kv_a_layernorm.weight": tensor("attn_kv_a_norm"),
            "kv_b_proj.weight": expansion.reshape(-1, config.kv_lora_rank),
            "o_proj.weight": tensor("attn_output"),
        }

    weights = _weights(file, config, attention, "ffn_norm")
    return transformers.Glm4MoeLiteForCausalLM, config, weights


def _expert_config(file):
    return {
        "intermediate_size": file.key("feed_forward_length"),
        "moe_intermediate_size": file.key("expert_feed_forward_length"),
        "n_routed_experts": file.key("expert_count"),
        "n_shared_experts": file.key("expert_shared_count"),
        "routed_scaling_factor": file.key("expert_weights_scale"),
        "norm_topk_prob": file.key("expert_weights_norm"),
    }


def _weights(file, config, attention, second_norm):
    weights = file.outer_weights()
    for layer in range(config.num_hidden_layers):
        tensor = file.block(layer)
        block = {f"self_attn.{name}": w for name, w in attention(tensor).items()}
        block["input_layernorm.weight"] = tensor("attn_norm")
        block["post_attention_layernorm.weight"] = tensor(second_norm)
        module, suffix = "mlp", ""
        if layer >= file.key("leading_dense_block_count"):
            module, suffix = "mlp.shared_experts", "_shexp"
            block |= {
                "mlp.gate.weight": tensor("ffn_gate_inp"),
                "mlp.gate.e_score_correction_bias": tensor("exp_probs_b.bias"),
                "mlp.experts.gate_up_proj": file.gate_up(layer),
                "mlp.experts.down_proj": tensor("ffn_down_exps"),
            }
        for part in ("gate", "up", "down"):
            block[f"{module}.{part}_proj.weight"] = tensor(f"ffn_{part}{suffix}")
        weights |= {f"model.layers.{layer}.{name}": w for name, w in block.items()}
    return weights
