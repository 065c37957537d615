"""What sets the other architectures apart in the tiers. Their logits are tested beside."""

from dataclasses import replace

import numpy as np
import pytest

from moe_engine.memory.base import MIB
from moe_engine.runner.batch import Feed
from moe_engine.sampling.sampler import Draw
from standins import glm
from standins.variants import VARIANTS
from standins.writer import write_standin
from tests.support.engine.closeness import EXACT, assert_exact, position_errors
from tests.support.engine.driver import feed, logits, relative_error, running
from tests.support.engine.greedy_run import TOKENS, greedy
from tests.support.engine.head_drafts import draft_logits
from tests.support.engine.stacked_rows import with_stacked_rows

variants = pytest.mark.parametrize("variant", ["gpt_oss", "dense"])
tiered = pytest.mark.parametrize("variant", ["gpt_oss", "dense", "gemma", "glm_air", "glm_flash"])


def steps(engine, count, warm=False):
    """A short prompt, a step of eight rows and one of a single row."""
    runner, rows = engine.runner, []
    while warm and runner.warm():
        pass
    sequence = runner.sequences.create()
    runner.prefill(Feed(sequence, TOKENS[:count]), on_logits=rows.extend, whole=count)
    for tokens in (TOKENS[:8], TOKENS[:1]):
        runner.decode([Feed(sequence, tokens)], [Draw()])
        rows += map(runner.logits, range(len(tokens)))
    return np.stack(rows)


@tiered
def test_the_gpu_and_the_cpu_give_an_expert_the_same_bits(tiny_model, gpu_backend, variant):
    path, count = tiny_model(variant), 3 if gpu_backend == "emulated" else 40
    with running(path, gpu_backend) as engine:
        expected = steps(engine, count, warm=True)
        stats = engine.runner.expert_stats()
        assert stats.in_vram == stats.total and stats.ram_hits == stats.disk_hits == 0
    assert np.median(position_errors(expected[:count], logits(path, TOKENS[:count]))) < 0.05
    with running(path, gpu_backend, experts_vram=0, experts_ram=0) as engine:
        assert np.array_equal(steps(engine, count), expected)
        assert engine.runner.expert_stats().vram_hits == 0
    with running(path, gpu_backend, experts_vram=6 * MIB, upload_share=1) as engine:
        while engine.runner.experts.warm():
            pass
        assert np.array_equal(steps(engine, count), expected)
        assert engine.runner.expert_stats().uploads


@tiered
def test_the_smallest_cache_gives_the_same_bits(tiny_model, variant, tmp_path):
    path = tiny_model(variant)
    if sizes := {"glm_air": glm.AIR, "glm_flash": glm.FLASH}.get(variant):
        deeper = replace(sizes["tiny"], layers=8)  # the smallest cache holds all of the tiny one
        path = write_standin(tmp_path / "m.gguf", glm.blueprint(deeper), 0)
    with running(path) as engine:
        expected = greedy(engine, 30, warm=True)
    with running(path, experts_ram=0, threads=1) as engine:
        assert np.array_equal(greedy(engine, 30), expected)
        stats = engine.runner.expert_stats()
    assert stats.disk_hits and stats.ram_slots < stats.total


def test_a_window_gives_the_same_bits_however_the_prompt_is_cut(tiny_model, tuned_backend):
    path, tokens = tiny_model("gpt_oss"), TOKENS[:60] if tuned_backend != "cpu" else TOKENS * 2
    cuts = [len(tokens) - 7, 2, 5] if tuned_backend != "cpu" else [3, 500]
    whole = logits(path, tokens, tuned_backend, [len(tokens)])
    assert np.array_equal(logits(path, tokens, tuned_backend, cuts), whole)


def test_a_dense_model_keeps_its_layers_where_they_are(tiny_model, gpu_backend):
    with running(tiny_model("dense"), gpu_backend, experts_vram=6 * MIB) as engine:
        runner = engine.runner
        while runner.warm():
            pass
        before = runner.expert_stats()
        feed(runner, runner.sequences.create(), TOKENS[:3])
        after = runner.expert_stats()
    assert 0 < before.in_vram < before.total
    assert (after.vram_hits, after.uploads, after.disk_hits) == (3 * before.in_vram, 0, 0)


def test_a_dense_model_drafts_alike_on_each_back_end(tiny_model, tuned_backend):
    path = tiny_model("dense")
    results = (draft_logits(path, backend, TOKENS[:1]) for backend in (tuned_backend, "reference"))
    assert relative_error(*results) < 0.05


@variants
def test_matrices_that_the_file_joins_give_the_same_bits(tiny_model, tmp_path, variant):
    stacks = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    }
    joined = with_stacked_rows(tiny_model(variant), tmp_path / "model.gguf", stacks)
    assert np.array_equal(logits(joined, TOKENS[:12]), logits(tiny_model(variant), TOKENS[:12]))


def with_rope(folder, variant, **scaling):
    blueprint = VARIANTS[variant]()
    fields = {k: v for k, v in blueprint.fields.items() if "yarn_truncate" not in k}
    fields |= {f"{blueprint.architecture}.rope.scaling.{k}": v for k, v in scaling.items()}
    return write_standin(folder / "model.gguf", replace(blueprint, fields=fields))


@pytest.mark.parametrize(
    ("variant", "scaling"),
    [
        ("gpt_oss_f32", {}),  # as in real files, which do not say whether to round the bounds
        ("dense_f32", {"type": "yarn", "factor": 4.0, "original_context_length": 512}),
    ],
)
def test_yarn_as_transformers_has_it(tiny_model, tmp_path, variant, scaling):
    from tests.support.references.transformers_model import transformers_logits

    path, tokens = with_rope(tmp_path, variant, **scaling), tuple(TOKENS[:96])
    found, other = (
        logits(p, tokens, chunks=[96], kv_type="f32") for p in (path, tiny_model(variant))
    )
    assert_exact(found, transformers_logits(path, tokens))
    assert position_errors(found, other).max() > 10 * EXACT
