"""A transformers model with a GGUF's weights, dequantised and put back in checkpoint order.

It shares no code with the engine: the `gguf` package reads the file.
"""

import functools

import gguf
import numpy as np
import torch

from tests.support.references import (
    transformers_deepseek,
    transformers_gemma,
    transformers_glm,
    transformers_gpt_oss,
    transformers_granite,
    transformers_qwen,
    transformers_qwen4,
)


@functools.cache
def transformers_logits(path, tokens):
    """float32 [len(tokens), vocab]; `tokens` is a tuple."""
    return logits_of(load(path), tokens)


def logits_of(model, tokens):
    with torch.inference_mode():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def load(path):
    file = _File(path)
    kind, config, weights = {
        "deepseek2": transformers_glm.flash,
        "deepseek4": transformers_deepseek.v4,
        "gemma4": transformers_gemma.gemma,
        "glm4moe": transformers_glm.air,
        "gpt-oss": transformers_gpt_oss.gpt_oss,
        "granitemoe": transformers_granite.granite,
        "qwen3moe": transformers_qwen.qwen3,
        "qwen3next": transformers_qwen.hybrid,
        "qwen35": transformers_qwen.hybrid,
        "qwen35moe": transformers_qwen.hybrid,
        "qwen4exp": transformers_qwen4.qwen4,
    }[file.architecture](file)
    weights = {
        name: torch.from_numpy(np.array(w, w.dtype if w.dtype.kind == "i" else "f4", order="C"))
        for name, w in weights.items()
    }
    model, report = kind.from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


class _File:
    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.fields = reader.fields
        self.tensors = {t.name.removesuffix(".weight"): t for t in reader.tensors}
        self.architecture = self.fields["general.architecture"].contents()

    def key(self, name, default=None):
        field = self.fields.get(f"{self.architecture}.{name}")
        return field.contents() if field else default

    def tensor(self, name):
        return gguf.dequantize(self.tensors[name].data, self.tensors[name].tensor_type)

    def gate_up(self, layer):
        if f"blk.{layer}.ffn_gate_up_exps" in self.tensors:
            return self.tensor(f"blk.{layer}.ffn_gate_up_exps")
        return np.hstack([self.tensor(f"blk.{layer}.ffn_{part}_exps") for part in ("gate", "up")])

    def block(self, layer):
        """`tensor`, for the names within one block."""
        return lambda name: self.tensor(f"blk.{layer}.{name}")

    def projections(self, layer, kind="weight"):
        """Attention's four matrices, or their biases."""
        suffix = ".bias" * (kind == "bias")
        return {
            f"self_attn.{name[0]}_proj.{kind}": self.tensor(f"blk.{layer}.attn_{name}{suffix}")
            for name in ("q", "k", "v", "output")
        }

    def outer_weights(self):
        return {
            "model.embed_tokens.weight": self.tensor("token_embd"),
            "model.norm.weight": self.tensor("output_norm"),
            "lm_head.weight": self.tensor("output"),
        }

    def rope(self, truncate=True):
        plain = {"rope_type": "default", "rope_theta": self.key("rope.freq_base")}
        if self.key("rope.scaling.type") != "yarn":
            return plain
        return plain | {
            "rope_type": "yarn",
            "factor": self.key("rope.scaling.factor"),
            "original_max_position_embeddings": self.key("rope.scaling.original_context_length"),
            "truncate": self.key("rope.scaling.yarn_truncate", truncate),
        }

    def common_config(self):
        return {
            "vocab_size": len(self.tensors["token_embd"].data),
            "hidden_size": self.key("embedding_length"),
            "num_hidden_layers": self.key("block_count") - self.key("nextn_predict_layers", 0),
            "num_attention_heads": self.key("attention.head_count"),
            "num_key_value_heads": self.key("attention.head_count_kv"),
            "num_experts_per_tok": self.key("expert_used_count"),
            "rms_norm_eps": self.key("attention.layer_norm_rms_epsilon"),
        }
