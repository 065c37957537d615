"""What sets the GLMs apart. test_tiny_models.py compares their logits with both references."""

from dataclasses import replace

import numpy as np
import pytest

from moe_engine.errors import UserError
from moe_engine.model_file.header import read_gguf
from moe_engine.models import build_model
from moe_engine.models.draft_file import build_with_draft_file
from moe_engine.models.feed_forward import Router
from moe_engine.ops.tensors import KV_FORMATS, Score
from moe_engine.protocol import EngineSettings
from standins import glm
from standins.blueprint import Tensor
from standins.variants import VARIANTS, draft_alone
from standins.writer import write_standin
from tests.support.engine import driver
from tests.support.engine.closeness import EXACT, assert_exact, position_errors
from tests.support.engine.edited_weights import edited
from tests.support.engine.head_drafts import draft_logits, greedy_drafts
from tests.support.engine.headers import hollow_header, with_keys
from tests.support.references import llama_drafts
from tests.support.references.llama_recordings import COLUMNS, TOKENS, recorded_logits
from tests.support.references.transformers_model import load, logits_of, transformers_logits

AIR, FLASH = "glm_air_f32", "glm_flash_f32"
FEW = TOKENS[:24]
KEY_DIM = glm.PLAIN_DIM + glm.ROPE_DIM


def logits(path, backend="cpu", tokens=FEW, **options):
    return driver.logits(path, tokens, backend, [len(tokens) - 2], kv_type="f32", **options)


def times(factor, *names):
    def mistake(name, data):
        if name in names:
            data *= factor

    return mistake


def without_attention_biases(name, data):
    if name in ("attn_q", "attn_k", "attn_v") and data.ndim == 1:
        data[:] = 0


def air_rope_on_neighbours(name, data):
    if name in ("attn_q", "attn_k"):
        rows = data.reshape(len(data) // glm.HEAD_DIM, glm.HEAD_DIM, -1)
        rows[:, : glm.ROPE_DIM] = rows[:, np.arange(glm.ROPE_DIM).reshape(-1, 2).T.ravel()]


def flash_rope_on_halves(name, data):
    if name in ("attn_q_b", "attn_kv_a_mqa"):
        heads = data.reshape(-1, KEY_DIM if name == "attn_q_b" else len(data), data.shape[1])
        tail = heads[:, -glm.ROPE_DIM :]
        tail[:] = tail[:, np.arange(glm.ROPE_DIM).reshape(2, -1).T.ravel()]


def rotated_part_first(name, data):
    if name == "attn_q_b":
        heads = data.reshape(-1, KEY_DIM, data.shape[1])
        heads[:] = np.roll(heads, -glm.ROPE_DIM, 1)


def keys_not_transposed(name, data):
    if name == "attn_k_b":
        data[:] = data.swapaxes(1, 2).reshape(data.shape)


MISTAKES = {
    "no selection bias": (AIR, times(0, "exp_probs_b")),
    "no attention biases": (AIR, without_attention_biases),
    "RoPE on neighbours": (AIR, air_rope_on_neighbours),
    "a gated shared expert": (AIR, times(0.5, "ffn_down_shexp")),
    "RoPE on halves": (FLASH, flash_rope_on_halves),
    "the rotated part first": (FLASH, rotated_part_first),
    "attn_k_b not transposed": (FLASH, keys_not_transposed),
    "the scale of 576": (FLASH, times((KEY_DIM / 576) ** 0.5, "attn_q_b")),
    "no scale on the weights": (FLASH, times(1 / 1.8, "ffn_down_exps")),
    "a scaled shared expert": (FLASH, times(1.8, "ffn_down_shexp")),
}


def assert_both_references_object(found, path, variant):
    assert position_errors(found, transformers_logits(path, TOKENS)[: len(FEW)]).max() > 100 * EXACT
    recorded = recorded_logits(variant)[: len(FEW)]
    assert position_errors(found[:, COLUMNS], recorded).max() > 100 * EXACT


@pytest.mark.parametrize("case", MISTAKES)
def test_a_wrong_convention_is_caught(tiny_model, tmp_path, case):
    """Each edit makes a right engine compute what one with that mistake would on the original."""
    variant, mistake = MISTAKES[case]
    found = logits(edited(tiny_model(variant), mistake, tmp_path))
    assert_both_references_object(found, tiny_model(variant), variant)


def test_softmax_scores_are_caught(tiny_model, monkeypatch):
    right = Router.scoring
    monkeypatch.setattr(Router, "scoring", lambda *a: replace(right(*a), score=Score.LOGIT))
    assert_both_references_object(logits(tiny_model(AIR)), tiny_model(AIR), AIR)


def test_the_latent_norms_take_the_files_epsilon(tiny_model, tmp_path):
    """As in llama.cpp. Transformers has 1e-6, which only shows on such small latents."""
    path = edited(tiny_model(FLASH), times(0.01, "attn_q_a", "attn_kv_a_mqa"), tmp_path)
    found, reference = logits(path), load(path)
    assert position_errors(found, logits_of(reference, FEW)).max() > 10 * EXACT
    for layer in reference.model.layers:
        layer.self_attn.q_a_layernorm.variance_epsilon = 1e-5
        layer.self_attn.kv_a_layernorm.variance_epsilon = 1e-5
    assert_exact(found, logits_of(reference, FEW))


def test_the_larger_models_have_head_norms(tmp_path):
    air = VARIANTS[AIR]()
    norms = [
        Tensor(f"blk.{layer}.attn_{name}_norm.weight", (glm.HEAD_DIM,), air.tensors[0].type)
        for layer in range(glm.AIR["tiny"].layers)
        for name in "qk"
    ]
    path = write_standin(tmp_path / "m.gguf", replace(air, tensors=air.tensors + norms))
    assert_exact(logits(path), transformers_logits(path, FEW))


@pytest.mark.slow
def test_a_gpus_prompt_pass_takes_values_beyond_f16(tiny_model, tmp_path, gpu_backend):
    """The inputs and sums of the dense and shared down matrices reach millions."""
    names = "ffn_gate", "ffn_up", "ffn_gate_shexp", "ffn_up_shexp"
    path = edited(tiny_model(AIR), times(1000, *names), tmp_path)
    found, expected = (logits(path, backend, TOKENS[:5]) for backend in (gpu_backend, "cpu"))
    assert position_errors(found, expected).max() < 0.005


@pytest.mark.slow
def test_flash_on_a_gpu_as_on_the_cpu(tiny_model, gpu_backend):
    found = logits(tiny_model(FLASH), gpu_backend, TOKENS[:6])
    assert position_errors(found[:, COLUMNS], recorded_logits(FLASH)[:6]).max() < 0.005


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("name", llama_drafts.GLMS)
def test_the_head_drafts_what_llama_cpp_does(tmp_path, backend, name):
    found = greedy_drafts(llama_drafts.write_glm(tmp_path, name), backend, 8)
    assert found == llama_drafts.recorded_drafts(name)[:8]


def test_flash_takes_its_head_from_a_file_beside_it(tiny_model, tmp_path):
    beside = write_standin(tmp_path / "mtp-m.gguf", draft_alone(VARIANTS["glm_flash"]()))
    settings = EngineSettings(model_path="", draft_tokens=1)
    model = build_with_draft_file(read_gguf(tiny_model(FLASH)), settings, [beside])
    assert model.draft_head and len(model.latent_specs) == len(model.layers) + 1


@pytest.mark.slow
def test_a_gpu_drafts_with_latents_as_the_cpu_does(tmp_path, gpu_backend):
    path = llama_drafts.write_glm(tmp_path, "flash")
    results = (draft_logits(path, b, TOKENS[:3], [2], kv_type="f16") for b in (gpu_backend, "cpu"))
    assert driver.relative_error(*results) < 0.005


@pytest.mark.parametrize(
    ("variant", "keys", "named"),
    [
        (FLASH, {"expert_group_count": 8}, "expert_group_count"),
        (FLASH, {"expert_gating_func": 1}, "expert_gating_func"),
        (FLASH, {"rope.scaling.type": "yarn", "rope.scaling.factor": 40.0}, "yarn"),
        (FLASH, {"rope.scaling.attn_factor": 1.2}, "attn_factor"),
        (FLASH, {"attention.temperature_scale": 0.1}, "temperature_scale"),
        (FLASH, {"attention.kv_lora_rank": 256}, "a latent of 256"),
        (FLASH, {"attention.head_count": 6}, "6 heads"),
        (FLASH, {"attention.key_length_mla": 64}, "keys of 64"),
        (FLASH, {"expert_weights_norm": False}, "expert_weights_norm"),
        (AIR, {"rope.dimension_sections": [8, 12, 12, 0]}, "dimension_sections"),
        (AIR, {"leading_dense_block_count": 3}, "no block with experts"),
        (AIR, {"leading_dense_block_count": -1}, "leading_dense_block_count"),
    ],
)
def test_a_key_that_needs_more_is_refused_by_name(tiny_model, variant, keys, named):
    with pytest.raises(UserError, match=named):
        build_model(with_keys(tiny_model(variant), keys))


@pytest.mark.parametrize(
    ("ours", "theirs", "named"),
    [
        ("blk.0.attn_k_b.weight", "blk.0.attn_kv_b.weight", "an unsplit attn_kv_b"),
        ("blk.0.attn_q_a.weight", "blk.0.attn_q.weight", "a plain attn_q"),
        ("blk.1.exp_probs_b.bias", "v.unused", "without a selection bias"),
    ],
)
def test_deepseek_v2s_tensors_are_refused_by_name(tiny_model, ours, theirs, named):
    file = read_gguf(tiny_model(FLASH))
    file.tensors[theirs] = file.tensors.pop(ours)
    with pytest.raises(UserError, match=named):
        build_model(file)


def test_an_early_file_without_the_gating_function_is_the_same_model(tiny_model):
    file = read_gguf(tiny_model(FLASH))
    stated = build_model(file).config
    del file.metadata["deepseek2.expert_gating_func"]
    assert build_model(file).config == stated


@pytest.mark.parametrize(
    ("size", "mtp", "tensors", "trunk", "experts", "kv"),
    [
        (glm.AIR["full"], True, 803, 4_183_923_200, 66_022_539_264, 188_416),
        (glm.FLASH["full"], False, 844, 1_354_566_144, 16_769_875_968, 54_144),
    ],
    ids=["air", "flash"],
)
def test_the_full_sizes_are_those_of_the_published_files(
    tmp_path, size, mtp, tensors, trunk, experts, kv
):
    blueprint = glm.blueprint(size, mtp=mtp)
    model = build_model(hollow_header(tmp_path, blueprint))
    assert len(blueprint.tensors) == tensors
    assert model.weights.nbytes == pytest.approx(trunk, abs=4096)
    assert size.experts * sum(layer.nbytes for layer in model.experts.layers) == experts
    assert model.page_bytes(KV_FORMATS["f16"]) == 64 * kv
