"""Granite for transformers_model.py."""

import transformers


def granite(file):
    config = transformers.GraniteMoeConfig(
        **file.common_config(),
        intermediate_size=file.key("feed_forward_length"),
        num_local_experts=file.key("expert_count"),
        attention_multiplier=file.key("attention.scale"),
        embedding_multiplier=file.key("embedding_scale"),
        residual_multiplier=file.key("residual_scale"),
        logits_scaling=file.key("logit_scale"),
        rope_parameters={"rope_type": "default", "rope_theta": file.key("rope.freq_base")},
        tie_word_embeddings=True,
    )
    half = file.key("rope.dimension_count") // 2

    def pair_halves(rows):
        return rows.reshape(-1, half, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)

    weights = {
        "model.embed_tokens.weight": file.tensor("token_embd"),
        "model.norm.weight": file.tensor("output_norm"),
    }
    for layer in range(config.num_hidden_layers):
        tensor = file.block(layer)
        block = {
            "input_layernorm.weight": tensor("attn_norm"),
            "self_attn.q_proj.weight": pair_halves(tensor("attn_q")),
            "self_attn.k_proj.weight": pair_halves(tensor("attn_k")),
            "self_attn.v_proj.weight": tensor("attn_v"),
            "self_attn.o_proj.weight": tensor("attn_output"),
            "post_attention_layernorm.weight": tensor("ffn_norm"),
            "block_sparse_moe.router.layer.weight": tensor("ffn_gate_inp"),
            "block_sparse_moe.input_linear.weight": file.gate_up(layer),
            "block_sparse_moe.output_linear.weight": tensor("ffn_down_exps"),
        }
        weights |= {f"model.layers.{layer}.{name}": w for name, w in block.items()}
    return transformers.GraniteMoeForCausalLM, config, weights
