"""A key or tensor that changes the logits is honoured, or refused by name."""

import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest

from moe_engine.checkpoints.identity import numbers_key
from moe_engine.errors import UserError
from moe_engine.model_file.header import read_gguf
from moe_engine.models import build_model
from tests.support.engine import driver
from tests.support.engine.closeness import EXACT, assert_exact
from tests.support.engine.headers import with_keys
from tests.support.engine.stacked_rows import with_stacked_rows
from tests.support.references.llama_keys import CASES, recorded
from tests.support.references.llama_recordings import COLUMNS, TOKENS, recorded_logits
from tests.support.references.transformers_model import load, logits_of

PATTERN = "attention.sliding_window_pattern"


@pytest.fixture
def header(tiny_model):
    return lambda variant, keys: with_keys(tiny_model(variant), keys)


def logits(file, tokens=TOKENS):
    """All but the last few tokens are read as a prompt."""
    return driver.logits(file.path, tokens, chunks=[len(tokens) - 3], kv_type="f32", file=file)


def key_of(file):
    return numbers_key(build_model(file), "q8_0", "cpu")


def centred(row):
    return row - row.mean()


@pytest.mark.parametrize("case", CASES)
def test_keys_do_what_they_do_in_llama_cpp(header, case):
    variant, keys = CASES[case]
    found = centred(logits(header(variant, keys))[-1, COLUMNS])
    assert driver.relative_error(found, recorded(case)) < EXACT
    without = centred(recorded_logits(variant)[-1])
    assert driver.relative_error(without, recorded(case)) > 10 * EXACT


def test_linear_scaling_as_transformers_has_it(header):
    file = header("qwen3_f32", {"rope.scaling.factor": 4.0})
    reference = load(file.path)
    reference.config.rope_parameters |= {"rope_type": "linear", "factor": 4.0}
    reference.model.rotary_emb = type(reference.model.rotary_emb)(reference.config)
    assert_exact(logits(file), logits_of(reference, TOKENS))


def test_a_flag_for_each_layer_is_as_good_as_a_period(header):
    found = logits(header("gpt_oss_f32", {PATTERN: [True, True, False, True]}))[-1, COLUMNS]
    assert driver.relative_error(centred(found), recorded("period of the windows")) < EXACT


@pytest.mark.parametrize("variant", ["f32", "granite_f32", "qwen3_f32", "gpt_oss_f32"])
def test_the_experts_scale_multiplies_the_routed_experts_alone(header, tmp_path, variant):
    file = header(variant, {"expert_weights_scale": 2.5})
    scaled = gguf.GGUFReader(copy := shutil.copyfile(file.path, tmp_path / "m.gguf"), "r+")
    for tensor in scaled.tensors:
        if "ffn_down_exps" in tensor.name:
            tensor.data[:] *= 2.5
    scaled.data.flush()
    assert_exact(logits(file, TOKENS[:12]), logits_of(load(copy), TOKENS[:12]))
    copy.unlink()


def test_a_joined_matrix_keeps_the_biases_of_its_parts(tiny_model, tmp_path):
    plain = read_gguf(tiny_model("gpt_oss"))
    parts = ("attn_q.weight", "attn_k.weight", "attn_v.weight")
    stacks = {"attn_qkv.weight": parts}
    joined = read_gguf(with_stacked_rows(plain.path, tmp_path / "m.gguf", stacks))
    assert "blk.0.attn_q.bias" in joined.tensors
    assert np.array_equal(logits(joined, TOKENS[:8]), logits(plain, TOKENS[:8]))


@pytest.mark.parametrize(
    ("variant", "keys"),
    [
        ("default", {"rope.scaling.factor": 4.0}),
        ("default", {"rope.scale_linear": 4.0}),
        ("default", {"rope.scaling.attn_factor": 1.3}),
        ("default", {"expert_weights_scale": 2.5}),
        ("gpt_oss", {"rope.freq_base_swa": 1000.0}),
        ("gpt_oss", {PATTERN: 3}),
    ],
)
def test_checkpoints_from_when_a_key_was_passed_over_are_not_used(header, variant, keys):
    """The header on disk is the same for both, so the plain key is the one that 0.1.0 made."""
    assert key_of(header(variant, keys)) != key_of(header(variant, {}))


NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0.0,
    "expert_gating_func": 1,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_norm": True,
    "expert_weights_scale": 0.0,
    "final_logit_softcapping": 0.0,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_beta_fast": 32.0,
    "swiglu_clamp_shexp": [0.0] * 4,
    "vision.block_count": 27,
}


@pytest.mark.parametrize(
    ("variant", "keys"),
    [
        ("default", {"attention.head_count_kv": [0, 2, 0, 2, 2], "attention.scale": 0.0625}),
        ("dense", {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}),
        ("qwen3", {"expert_shared_feed_forward_length": 0, "attention.sliding_window": 4}),
        ("qwen3", {"rope.scaling.factor": 0.0, "expert_used_count": [10, 10, 10]}),
        ("granite", {"rope.scaling.finetuned": True}),
        ("gpt_oss", {"rope.freq_base_swa": 150_000.0, PATTERN: [True, False] * 2}),
        ("gpt_oss", {"swiglu_clamp_exp": 7.0, "expert_gating_func": 3, PATTERN: 2}),
    ],
)
def test_neutral_values_change_neither_logits_nor_checkpoints(header, variant, keys):
    stated, plain = header(variant, NEUTRAL | keys), header(variant, {})
    assert np.array_equal(logits(stated, TOKENS[:24]), logits(plain, TOKENS[:24]))
    assert key_of(stated) == key_of(plain)


@pytest.mark.parametrize(
    ("variant", "key", "value"),
    [
        ("default", "attention.causal", False),
        ("default", "attention.scale", 0.3),
        ("default", "attention.value_length", 128),
        ("default", "expert_used_count", [2, 4, 2, 4, 2]),
        ("default", "rope.dimension_sections", [8, 8, 8, 8]),
        ("default", "rope.dimension_sections", [16, 8, 8, 0]),
        ("default", "rope.dimension_sections", [0, 0, 0, 0]),
        ("default", "rope.section_order", "ztyx"),
        ("dense", "final_logit_softcapping", 30.0),
        ("qwen3", "attention.head_count", [8, 4, 8]),
        ("qwen3", "embedding_scale", 2.0),
        ("qwen3", "expert_gating_func", 2),
        ("qwen3", "expert_group_count", 4),
        ("qwen3", "expert_weights_norm", False),
        ("qwen3", "nextn_predict_layers", 1),
        ("qwen3", "swiglu_clamp_exp", [0.0, 0.0, 7.0]),
        ("granite", "rope.scaling.finetuned", False),
        ("granite", "rope.scaling.type", "longrope"),
        ("gpt_oss", "attention.key_length_swa", 32),
        ("gpt_oss", PATTERN, [True]),
        ("gpt_oss", "rope.dimension_count_swa", 32),
        ("gpt_oss", "rope.scaling.type", "none"),
        ("gpt_oss", "rope.scaling.yarn_attn_factor", 1.2),
    ],
)
def test_other_values_are_refused_by_name(header, variant, key, value):
    with pytest.raises(UserError, match=f"{key} = .*not supported"):
        build_model(header(variant, {key: value}))


@pytest.mark.parametrize(
    ("variant", "key", "value"),
    [
        ("deepseek4", "embedding_length", 1 << 24),
        ("deepseek4", "attention.output_lora_rank", 2**64 - 1),
        ("gemma", "attention.key_length_swa", 1 << 24),
        ("gemma", "rope.freq_base_swa", 1e-45),
        ("gpt_oss", "rope.scaling.yarn_beta_fast", 1e308),
        ("gpt_oss", "rope.scaling.yarn_beta_slow", 5e-324),
    ],
)
def test_an_impossible_number_is_refused_before_anything_uses_it(header, variant, key, value):
    with pytest.raises(UserError, match=f"damaged: its key {key} is "):
        build_model(header(variant, {key: value}))


def test_positions_may_be_more_than_any_size(header):
    keys = dict.fromkeys(("context_length", "attention.sliding_window"), 10_485_760)
    assert build_model(header("gpt_oss", keys)).trained_context == 10_485_760


def with_tensor(file, name):
    file.tensors[name] = replace(file.tensors["output_norm.weight"], name=name)
    return file


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        ("granite", "rope_freqs.weight"),
        ("granite", "blk.1.ffn_up_shexp.weight"),
        ("granite", "blk.0.attn_q_norm.weight"),
        ("qwen3", "blk.2.exp_probs_b.bias"),
        ("qwen3", "blk.0.attn_sinks.weight"),
        ("qwen3", "blk.0.ffn_up_exps.bias"),
        ("default", "output_norm.bias"),
    ],
)
def test_a_tensor_that_would_go_unused_is_refused_by_name(header, variant, name):
    with pytest.raises(UserError, match=f"{name}.*not supported"):
        build_model(with_tensor(header(variant, {}), name))


@pytest.mark.parametrize(
    "name", ["v.blk.0.ln1.weight", "blk.1.attn_k.k_scale", "blk.4.nextn.embed_tokens.weight"]
)
def test_tensors_that_are_no_part_of_the_logits_pass(header, name):
    plain = build_model(header("default", {}))
    model = build_model(with_tensor(header("default", {}), name))
    assert model.weights.nbytes == plain.weights.nbytes
