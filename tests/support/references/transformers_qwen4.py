"""Qwen4's part of transformers_model.py."""

import numpy as np
import transformers

from tests.support.references.transformers_qwen import hybrid_block, hybrid_config


def qwen4(file):
    (ngram_layer,) = file.key("ple.layers")
    config = transformers.Qwen4ExpTextConfig(
        **hybrid_config(file),
        output_gate_type="sigmoid",
        hc_count=file.key("hyper_connection.count"),
        hc_lowrank=file.key("hyper_connection.low_rank"),
        ple_layer_ids=[ngram_layer + 1],
        ngram_size=file.key("ple.ngram_size"),
        heads_per_ngram=file.key("ple.heads_per_ngram"),
        ngram_vocab_size_base=file.key("ple.head_vocab_sizes")[0],
        eos_token_id=file.key("ple.eos_token_id"),
        indexer_n_heads=file.key("attention.indexer.head_count"),
        indexer_kv_heads=1,
        indexer_head_dim=file.key("attention.indexer.key_length"),
        indexer_budget=file.key("attention.indexer.top_k"),
        indexer_compress_ratio=max(file.key("attention.compress_ratios")),
    )
    weights = {
        "model.embed_tokens.weight": file.tensor("token_embd"),
        "lm_head.weight": file.tensor("output"),
        **_gates(file, "output_hc", "model.hyper_connection_mixer"),
    }
    for layer, mixer in enumerate(config.layer_types):
        name = f"blk.{layer}"
        block = hybrid_block(file, config, layer)
        block |= _gates(file, f"{name}.hc_attn", "attn_hyper_connection")
        block |= _gates(file, f"{name}.hc_ffn", "mlp_hyper_connection")
        if mixer != "linear_attention":
            block |= _indexer(file, f"{name}.indexer")
        if layer == ngram_layer:
            block |= _ngrams(file, f"{name}.ple")
        weights |= {f"model.layers.{layer}.{own}": w for own, w in block.items()}
    return transformers.Qwen4ExpForCausalLM, config, weights


def _gates(file, stem, module):
    weights = {
        f"{module}.hc_norm.weight": file.tensor(f"{stem}_norm") - 1,
        f"{module}.input_mix_weight_down.weight": file.tensor(f"{stem}_down"),
        f"{module}.input_mix_weight_up.weight": file.tensor(f"{stem}_up"),
    }
    if f"{stem}_inject" in file.tensors:
        weights[f"{module}.block_inject_weight.weight"] = file.tensor(f"{stem}_inject")
    return weights


def _indexer(file, stem):
    both = np.vstack([file.tensor(f"{stem}.{part}_proj") for part in "qk"])
    return {"self_attn.indexer.index_qk_proj.weight": both} | {
        f"self_attn.indexer.{part}_layernorm.weight": file.tensor(f"{stem}.{part}_norm") - 1
        for part in "qk"
    }


def _ngrams(file, stem):
    return {
        "ple.ple_embedding.ngram_embedding.weight": file.tensor("per_layer_token_embd"),
        "ple.ple_embedding.layer_multipliers": np.array(file.key("ple.layer_multipliers")),
        "ple.ple_embedding.ngram_heads_vocab_sizes": np.array(file.key("ple.head_vocab_sizes")),
        "ple.ple_embedding.ngram_heads_offsets": np.array(file.key("ple.head_offsets")),
        "ple.key_proj.weight": file.tensor(f"{stem}_key"),
        "ple.value_proj.weight": file.tensor(f"{stem}_value"),
        "ple.conv1d.weight": file.tensor(f"{stem}_conv1d")[:, None],
    } | {
        f"ple.norm_{part}.weight": file.tensor(f"{stem}_norm_{part}") - 1
        for part in ("key", "query", "conv")
    }
