"""gpt-oss for transformers_model.py."""

import numpy as np
import transformers


def gpt_oss(file):
    config = transformers.GptOssConfig(
        **file.common_config(),
        intermediate_size=file.key("expert_feed_forward_length"),
        num_local_experts=file.key("expert_count"),
        sliding_window=file.key("attention.sliding_window"),
        rope_parameters=file.rope(transformers.GptOssConfig().rope_parameters["truncate"]),
    )
    weights = file.outer_weights()
    for layer in range(config.num_hidden_layers):
        tensor = file.block(layer)

        def interleaved(suffix, tensor=tensor):
            both = np.stack([tensor(f"ffn_{part}_exps{suffix}") for part in ("gate", "up")], 2)
            return both.reshape(len(both), -1, *both.shape[3:])

        block = file.projections(layer) | file.projections(layer, "bias")
        block |= {
            "input_layernorm.weight": tensor("attn_norm"),
            "self_attn.sinks": tensor("attn_sinks"),
            "post_attention_layernorm.weight": tensor("post_attention_norm"),
            "mlp.router.weight": tensor("ffn_gate_inp"),
            "mlp.router.bias": tensor("ffn_gate_inp.bias"),
            "mlp.experts.gate_up_proj": interleaved("").swapaxes(1, 2),
            "mlp.experts.gate_up_proj_bias": interleaved(".bias"),
            "mlp.experts.down_proj": tensor("ffn_down_exps").swapaxes(1, 2),
            "mlp.experts.down_proj_bias": tensor("ffn_down_exps.bias"),
        }
        weights |= {f"model.layers.{layer}.{name}": w for name, w in block.items()}
    return transformers.GptOssForCausalLM, config, weights
