"""Residual streams, n-grams and sparse attention in a whole model. test_tiny_models.py has the
plain comparisons with llama.cpp and transformers."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from moe_engine import _native
from moe_engine.backends.cpu.ops import CpuOps
from moe_engine.errors import UserError
from moe_engine.model_file.header import read_gguf
from moe_engine.models import build_model
from moe_engine.models.ngram_table import TABLE
from moe_engine.ops.tensors import KV_FORMATS
from moe_engine.protocol import Sampling
from moe_engine.runner.batch import Feed
from moe_engine.runner.positions import ImageSpan, rope_positions
from moe_engine.sampling.sampler import Draw
from standins import qwen4
from standins.ngrams import MULTIPLIERS
from standins.variants import unquantised
from standins.writer import write_standin
from tests.support.engine import driver
from tests.support.engine.closeness import EXACT, assert_exact, position_errors
from tests.support.engine.head_drafts import greedy_drafts
from tests.support.engine.headers import hollow_header, with_keys
from tests.support.engine.scheduler_rig import rig, words
from tests.support.engine.scripted_drafts import script_drafts
from tests.support.engine.small_models import STREAMS
from tests.support.engine.stacked_rows import with_stacked_rows
from tests.support.references import llama_drafts
from tests.support.references.llama_recordings import COLUMNS, TOKENS, recorded_logits
from tests.support.references.transformers_model import load, transformers_logits

GREEDY = Sampling(temperature=0)
BOUNDARY = 2004


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("qwen4") / "small.gguf"
    yield write_standin(path, qwen4.blueprint(STREAMS))
    path.unlink()


@pytest.fixture(scope="module")
def small_f32(tmp_path_factory):
    path = tmp_path_factory.mktemp("qwen4") / "f32.gguf"
    yield write_standin(path, unquantised(qwen4.blueprint(replace(STREAMS, expert_width=32))))
    path.unlink()


@pytest.mark.slow
def test_a_resumed_request_agrees_with_transformers(tiny_model, tmp_path):
    """Its checkpoint ends inside a group, and right after the token that cuts n-grams."""
    path = tiny_model("qwen4_f32")
    tokens = [*TOKENS[:20], BOUNDARY, BOUNDARY, *TOKENS[20:], *words(180, 0), BOUNDARY, 5, 6, 7]
    expected = transformers_logits(path, tuple(tokens))
    settings = {"kv_type": "f32", "draft_tokens": 0}
    with rig(path, tmp_path, **settings) as r:
        r.ask(tokens[:-3], 1, session="a")
    with rig(path, tmp_path, **settings) as r:
        reply, logits = r.first_logits(tokens[:-1])
    assert reply.cached == len(tokens) - 3 and reply.cached % 4
    assert_exact(logits[None], expected[-2:-1])


@pytest.mark.slow
def test_after_an_image_groups_turn_as_their_first_token_does(small_f32):
    """The chunks end inside groups that began in the image."""
    tokens, images = words(40, 0), [ImageSpan(start=5, rows=3, columns=6)]
    places = torch.tensor([*rope_positions(images, 0, len(tokens))]).T[:, None]
    with torch.inference_mode():
        expected = load(small_f32)(torch.tensor([tokens]), position_ids=places, use_cache=False)
    with driver.running(small_f32, kv_type="f32") as engine:
        sequence = engine.runner.sequences.create()
        sequence.images = images
        found = driver.feed(engine.runner, sequence, tokens, chunks=(10, 11))
    assert_exact(found, expected.logits[0].numpy())


def wrong_hash(monkeypatch):
    return {"ple.layer_multipliers": [*MULTIPLIERS[:2], MULTIPLIERS[2] + 2]}


def wrong_tap_spacing(monkeypatch):
    right = CpuOps.add_spaced_convolution
    monkeypatch.setattr(
        CpuOps, "add_spaced_convolution", lambda *given: right(*given[:4], 1, given[5])
    )


def wrong_output_gate(monkeypatch):
    right = CpuOps.grouped_norm

    def with_silu(ops, x, weight, epsilon, gate=None):
        return ops.norm(x, weight, epsilon, gate) if gate else right(ops, x, weight, epsilon)

    monkeypatch.setattr(CpuOps, "grouped_norm", with_silu)


def wrong_head_mapping(monkeypatch):
    right = CpuOps.delta_rule

    def grouped(ops, qkv, alpha, beta, layer, tile):
        return right(ops, qkv, alpha, beta, replace(layer, grouped=True), tile)

    monkeypatch.setattr(CpuOps, "delta_rule", grouped)


def dense_attention(monkeypatch):
    return {"attention.indexer.top_k": 128}


@pytest.mark.parametrize(
    "fault", [wrong_hash, wrong_tap_spacing, wrong_output_gate, wrong_head_mapping, dense_attention]
)
def test_the_comparison_fails_on(fault, tiny_model, monkeypatch):
    path = tiny_model("qwen4_f32")
    file = with_keys(path, fault(monkeypatch) or {})
    found = driver.logits(path, TOKENS[:48], chunks=(48,), file=file, kv_type="f32")
    errors = position_errors(found[:, COLUMNS], recorded_logits("qwen4_f32")[:48])
    assert np.median(errors[36:]) > 100 * EXACT


@pytest.mark.slow
def test_the_gpus_kernels_agree_with_the_cpu(small_f32, gpu_backend):
    """Decoding is in f32. A prefill multiplies in f16, which may tip the choice of a group."""
    tokens = words(21, 0)
    with driver.running(small_f32, kv_type="f32", draft_tokens=2) as engine:
        sequence = engine.runner.sequences.create()
        expected = driver.feed(engine.runner, sequence, tokens[:15])
        engine.runner.draft(sequence, 5, 2)
        drafted = engine.runner.logits(0)
        later = driver.feed(engine.runner, sequence, tokens[15:])
    with driver.running(small_f32, gpu_backend, kv_type="f32", draft_tokens=2) as engine:
        runner = engine.runner
        sequence = runner.sequences.create()
        for first, end in ((0, 7), (7, 14), (14, 15)):
            runner.decode([Feed(sequence, tokens[first:end])], [Draw()])
            assert_exact(np.stack([*map(runner.logits, range(end - first))]), expected[first:end])
        runner.draft(sequence, 5, 2)
        assert_exact(runner.logits(0)[None], drafted[None])
        found = driver.feed(runner, sequence, tokens[15:], chunks=(5,))
    assert np.median(position_errors(found, later)) < 0.005


def test_chunks_and_their_parts_change_no_bit(small, monkeypatch):
    for module in ("ngrams", "streams"):
        monkeypatch.setattr(f"moe_engine.models.{module}.ROWS_AT_ONCE", 10)
    tokens = words(40, 0)
    stepped, chunked = (driver.logits(small, tokens, chunks=c) for c in ((), (1, 9, 2, 27)))
    np.testing.assert_array_equal(chunked, stepped)


@pytest.mark.slow
def test_four_at_once_get_the_bits_of_each_alone_whatever_is_cached(small, tuned_backend):
    """They are at different places in their groups, and the first is not yet sparse."""
    prompts = [words(n, n) for n in (1, 10, 11, 12)]

    def last_logits(together, **settings):
        with driver.running(small, tuned_backend, draft_tokens=0, **settings) as engine:
            return driver.logits_after_each(engine.runner, prompts, together)

    alone = last_logits(False)
    np.testing.assert_array_equal(last_logits(True, experts_ram=0, experts_vram=0), alone)


@pytest.mark.parametrize("kv_type", ["q8_0", "tq3"])
def test_a_snapshot_anywhere_in_a_group_is_exact(small, kv_type):
    prompt = words(70, 1)
    with rig(small, kv_type=kv_type) as r:
        for at in (61, 62, 63, 64):
            r.ask(prompt, 1, snapshots=[at], scope=str(at))
            edited = [*prompt[:at], 1001, *words(9, at)]
            resumed, cold = (r.ask(edited, scope=scope) for scope in (str(at), f"cold {at}"))
            assert (resumed.cached, cold.cached, resumed.logprobs) == (at, 0, cold.logprobs)


def test_the_head_drafts_what_llama_cpp_does(tiny_model, backend):
    steps = 2 if backend == "reference" else llama_drafts.STEPS
    found = greedy_drafts(tiny_model("qwen4_f32"), backend, steps)
    assert found == llama_drafts.recorded_drafts("qwen4")[:steps]


def test_drafts_change_no_reply(small):
    prompt = words(50, 0)
    with rig(small, draft_tokens=0) as r:
        plain = r.ask(prompt, 30, sampling=GREEDY)
    with rig(small, draft_tokens=3) as r:
        script_drafts(r, lambda at: plain.history[min(at, 79)], lambda: 0.7)
        drafted = r.ask(prompt, 30, sampling=GREEDY)
        stats = r.stats().drafts
    assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)
    assert 7 < stats.accepted < stats.drafted


def test_joined_matrices_give_the_same_logits(small_f32, tmp_path):
    stacks = {f"hc_{p}_down_inject": [f"hc_{p}_down", f"hc_{p}_inject"] for p in ("attn", "ffn")}
    joined = with_stacked_rows(small_f32, tmp_path / "m.gguf", stacks)
    assert "blk.0.hc_ffn_inject.weight" not in read_gguf(joined).tensors
    found, expected = (driver.logits(path, TOKENS[:5]) for path in (joined, small_f32))
    np.testing.assert_array_equal(found, expected)


def test_a_failed_read_of_the_table_fails_the_step_and_no_other(small, tuned_backend, tmp_path):
    path = shutil.copy(small, tmp_path / "m.gguf")
    with driver.running(path, tuned_backend, draft_tokens=0) as engine:
        runner = engine.runner
        expected = driver.feed(runner, runner.sequences.create(), [5])
        os.truncate(path, runner.model.ngram_table.rows.offset)
        with pytest.raises(_native.ReadError, match="shrunk"):
            driver.feed(runner, runner.sequences.create(), [6])
        np.testing.assert_array_equal(driver.feed(runner, runner.sequences.create(), [5]), expected)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hyper_connection.count": 9}, "9 residual streams, which is not supported"),
        ({"embedding_length": 384}, "4 residual streams of width 384"),
        ({"embedding_length": 4352}, "4 residual streams of width 4352"),
        ({"attention.compress_ratios": [0, 0, 8, 8]}, "compress_ratios = "),
        ({"attention.indexer.top_k": 30}, "top_k = 30"),
        ({"attention.indexer.head_count": 32}, "an indexer of 32 heads"),
        ({"ple.layers": [0, 1]}, "ple.layers = "),
        ({"ple.layers": [2]}, "ple.layers = "),
        ({"ple.conv_kernel": 5}, "conv_kernel = 5"),
        ({"ple.layer_multipliers": [1, -2, 3]}, "no list of 3 whole numbers"),
        ({"ple.head_vocab_sizes": [0] * 8}, "do not fit"),
        ({"ple.head_offsets": [1 << 63] * 8}, "do not fit"),
        ({"ple.layers": []}, "which is not supported"),
    ],
)
def test_what_is_not_implemented_is_refused(small, keys, message):
    with pytest.raises(UserError, match=message):
        build_model(with_keys(small, keys))


@pytest.mark.parametrize(
    ("sizes", "table", "experts", "per_token"),
    [
        (qwen4.QWEN4_SIZES, 11_520_230_400, 19_461_570_560, 20_480 + 640),
        (qwen4.FLASH_NEXT_SIZES, 28_800_138_240, 77_017_907_200, 24_576 + 768),
    ],
)
def test_full_sizes_have_the_published_bytes(sizes, table, experts, per_token, tmp_path):
    blueprint = qwen4.blueprint(replace(sizes["full"], vocab=2048, first_special=2004), mtp=False)
    model = build_model(hollow_header(tmp_path, blueprint))
    assert model.file.tensors[TABLE].nbytes == table
    assert sum(t.nbytes for t in model.file.tensors.values() if "_exps" in t.name) == experts
    assert model.page_bytes(KV_FORMATS["f16"]) == 64 * per_token
    assert model.weights.nbytes < table / 5
