"""The engine against two independent references, on every tiny random model."""

import functools
import itertools

import numpy as np
import pytest

from standins.variants import VARIANTS
from tests.support.engine import driver
from tests.support.engine.closeness import CHUNKS, F16_GELU, assert_exact, assert_within_rounding
from tests.support.references.llama_recordings import COLUMNS, TOKENS, recorded_logits
from tests.support.references.transformers_model import transformers_logits

F32_VARIANTS = [variant for variant in VARIANTS if variant.endswith("f32")]
QUANTISED_VARIANTS = [variant for variant in VARIANTS if variant not in F32_VARIANTS]
LLAMA_CPP_ALONE = ("deepseek41", "deepseek41_f32")  # transformers lacks the architecture


def as_llama_cpp_allows(assert_close, variant):
    if assert_close is assert_exact and variant == "gemma_f32":
        return functools.partial(assert_exact, most=F16_GELU)
    if variant == "other_types":  # llama.cpp is itself 0.045 from transformers here, and we 0.025
        return functools.partial(assert_close, median=0.06)
    return assert_close


@pytest.fixture
def check(tiny_model):
    def against_both(assert_close, variant, **options):
        found = driver.logits(tiny_model(variant), TOKENS, **options)
        if variant not in LLAMA_CPP_ALONE:
            assert_close(found, transformers_logits(tiny_model(variant), TOKENS))
        as_llama_cpp_allows(assert_close, variant)(found[:, COLUMNS], recorded_logits(variant))

    return against_both


@pytest.mark.parametrize("variant", F32_VARIANTS)
def test_unquantised_models_agree_exactly(check, backend, variant):
    chunks = () if backend == "cuda" else CHUNKS  # its prefill multiplies in f16
    check(assert_exact, variant, backend=backend, chunks=chunks, kv_type="f32")


@pytest.mark.parametrize("variant", F32_VARIANTS)
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_the_gpus_prompt_passes_lose_only_f16_rounding(check, backend, variant):
    assert_close = functools.partial(assert_within_rounding, median=0.005)
    check(assert_close, variant, backend=backend, chunks=CHUNKS, kv_type="f32")


@pytest.mark.parametrize(
    ("backend", "variant"),  # the reference back end is slow, and blind to the other differences
    [("reference", "fused"), *itertools.product(["cpu", "cuda"], QUANTISED_VARIANTS)],
    indirect=["backend"],
)
def test_quantised_models_agree_within_rounding(check, backend, variant):
    check(assert_within_rounding, variant, backend=backend, chunks=CHUNKS, kv_type="f16")


@pytest.mark.parametrize("variant", ["default", "outliers", "granite"])
@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_the_default_kv_type_agrees_too(check, backend, variant):
    check(assert_within_rounding, variant, backend=backend, chunks=CHUNKS, kv_type="q8_0")


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("variant", ["f32", "granite_f32", "gpt_oss_f32"])
def test_long_prompts_cross_pages_and_tiles(tiny_model, backend, variant):
    tokens, chunks = tuple(np.random.default_rng(0).integers(1000, size=700).tolist()), (531, 150)
    found = driver.logits(tiny_model(variant), tokens, backend, chunks, kv_type="f32")
    expected = transformers_logits(tiny_model(variant), tokens)
    assert_within_rounding(found, expected, chunks, median=0.005 if backend == "cuda" else 1e-4)


@pytest.mark.parametrize("variant", [v for v in F32_VARIANTS if v not in LLAMA_CPP_ALONE])
def test_the_references_agree_with_each_other(tiny_model, variant):
    """If only this and the llama.cpp checks fail, a stand-in has changed: record it again."""
    expected = transformers_logits(tiny_model(variant), TOKENS)
    as_llama_cpp_allows(assert_exact, variant)(recorded_logits(variant), expected[:, COLUMNS])
