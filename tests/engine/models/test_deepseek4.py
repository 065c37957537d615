"""Compressed attention and mixed streams in a whole model. test_tiny_models.py has the plain
comparisons with llama.cpp and transformers."""

from dataclasses import replace

import numpy as np
import pytest

from moe_engine import layer_check
from moe_engine.backends.cpu.ops import CpuOps
from moe_engine.errors import UserError
from moe_engine.experts.layout import Activation
from moe_engine.model_file.formats import FP8
from moe_engine.model_file.header import read_gguf
from moe_engine.models import build_model, deepseek4
from moe_engine.models.ngram_table import TABLE
from moe_engine.ops.tensors import KV_FORMATS, Score
from moe_engine.protocol import EngineSettings, Sampling
from moe_engine.runner.batch import Feed
from moe_engine.runner.memory_plan import Budget, make_plan
from moe_engine.sampling.sampler import Draw
from moe_engine.scheduler.drafts import drafter
from moe_engine.scheduler.drafts.lookup import Match
from standins import deepseek
from standins.writer import write_standin
from tests.support.engine import driver
from tests.support.engine.closeness import EXACT, assert_exact, position_errors
from tests.support.engine.headers import hollow_header, with_keys
from tests.support.engine.plans import first_chunk
from tests.support.engine.scheduler_rig import rig, words
from tests.support.engine.scripted_drafts import always_draft
from tests.support.references.llama_recordings import COLUMNS, TOKENS, recorded_logits
from tests.support.references.transformers_model import transformers_logits

V4, V41 = "deepseek4", "deepseek41"
both = pytest.mark.parametrize("variant", [V4, V41])


def at_full_size(sizes, folder):
    """From a header alone, with a small vocabulary."""
    blueprint = deepseek.blueprint(replace(sizes["full"], vocab=1088, first_special=1060))
    return build_model(hollow_header(folder, blueprint))


@pytest.mark.slow
def test_groups_of_128_agree_with_transformers_across_chunks_and_a_checkpoint(tiny_model, tmp_path):
    """The checkpoint ends inside a group of each size, and the second long group ends after it."""
    path = tiny_model("deepseek4_f32")
    tokens = words(262, 0)
    expected = transformers_logits(path, tuple(tokens))
    assert_exact(driver.logits(path, tokens, chunks=(101, 27, 130), kv_type="f32"), expected)
    with rig(path, tmp_path, kv_type="f32") as r:
        r.ask(tokens[:250], 1, session="a")
    with rig(path, tmp_path, kv_type="f32") as r:
        reply, logits = r.first_logits(tokens)
    assert reply.cached == 250
    assert_exact(logits[None], expected[-1:])


def test_a_resumed_request_agrees_with_llama_cpp(tiny_model, tmp_path):
    path = tiny_model("deepseek41_f32")
    with rig(path, tmp_path, kv_type="f32") as r:
        r.ask(list(TOKENS[:93]), 1, session="a")
    with rig(path, tmp_path, kv_type="f32") as r:
        reply, logits = r.first_logits(list(TOKENS[:95]))
    assert reply.cached == 93
    assert_exact(logits[None, COLUMNS], recorded_logits("deepseek41_f32")[94:95])


def changed(name, **changes):
    """A fault: what this function of the architecture reads is replaced."""

    def fault(monkeypatch):
        right = getattr(deepseek4, name)
        monkeypatch.setattr(deepseek4, name, lambda *a, **k: replace(right(*a, **k), **changes))

    return fault


def in_blocks(change):
    def fault(monkeypatch):
        right = deepseek4._windowed
        monkeypatch.setattr(deepseek4, "_windowed", lambda *a, **k: [*map(change, right(*a, **k))])

    return fault


def own_weights(monkeypatch):
    """V4's way in V4.1: a block's input takes the weights that the block has just made."""
    made = []
    weigh, add_up = CpuOps.weigh_streams, CpuOps.sum_streams
    monkeypatch.setattr(CpuOps, "weigh_streams", lambda o, z, w: made.append(z) or weigh(o, z, w))
    monkeypatch.setattr(
        CpuOps,
        "sum_streams",
        lambda ops, out, x, last: add_up(ops, out, x, made.pop().columns(0, 4) if made else last),
    )


def no_turning_back(monkeypatch):
    right = CpuOps._turn
    monkeypatch.setattr(CpuOps, "_turn", lambda *a, back=False: None if back else right(*a))


def no_overlap(monkeypatch):
    right = CpuOps.pool_tokens

    def pool(ops, out, values, gates, layer, tile):
        if layer.overlap:  # the first halves get no weight
            rows = ops.memory.read(gates.address, np.float32, gates.rows, gates.width)
            rows[:, : out.width] = -1e4
            ops.memory.write(gates.address, rows)
        right(ops, out, values, gates, layer, tile)

    monkeypatch.setattr(CpuOps, "pool_tokens", pool)


def sigmoid_router(monkeypatch):
    monkeypatch.setattr(deepseek4, "Score", type("Wrong", (), {"ROOT_SOFTPLUS": Score.SIGMOID}))


FAULTS = {
    "a block's own weights": (V41, own_weights),
    "few iterations": (V41, {"hyper_connection.sinkhorn_iterations": 1}),
    "one base for all blocks": (V41, {"attention.compress_rope_freq_base": 1e4}),
    "no YaRN": (V41, {"rope.scaling.factor": 1.0}),
    "results left turned": (V41, no_turning_back),
    "norms of heads": (V41, in_blocks(lambda spec: replace(spec, head_norms=True))),
    "a longer window": (V41, {"attention.sliding_window": 17}),
    "all runs as candidates": (V41, {"attention.indexer.candidate_top_k_blocks": 99}),
    "gpt-oss's clamp": (V41, changed("_read_experts", activation=Activation.CLAMPED_SWIGLU)),
    "no clamp": (V41, changed("_read_experts", activation=Activation.SWIGLU)),
    "a sigmoid router": (V41, sigmoid_router),
    "no map of tokens": (V41, {"engram.token_map": list(range(1088))}),
    "all entries": (V4, {"attention.indexer.top_k": 99}),
    "no norms of heads": (V4, in_blocks(lambda spec: replace(spec, head_norms=False))),
    "groups that do not overlap": (V4, no_overlap),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_comparison_fails_on(name, tiny_model, monkeypatch):
    variant, fault = FAULTS[name]
    path = tiny_model(f"{variant}_f32")
    file = with_keys(path, fault if isinstance(fault, dict) else fault(monkeypatch) or {})
    found = driver.logits(path, TOKENS[:56], chunks=(56,), file=file, kv_type="f32")
    errors = position_errors(found[:, COLUMNS], recorded_logits(f"{variant}_f32")[:56])
    assert np.median(errors[44:]) > 10 * EXACT


@pytest.mark.slow
@both
def test_the_gpus_kernels_agree_with_llama_cpp(tiny_model, gpu_backend, variant):
    """Decoding is in f32. A prefill multiplies in f16, which may tip a choice."""
    expected = recorded_logits(f"{variant}_f32")
    with driver.running(tiny_model(f"{variant}_f32"), gpu_backend, kv_type="f32") as engine:
        runner = engine.runner
        sequence = runner.sequences.create()
        for first in range(0, 40, 8):
            runner.decode([Feed(sequence, list(TOKENS[first : first + 8]))], [Draw()])
            found = np.stack([*map(runner.logits, range(8))])
            assert_exact(found[:, COLUMNS], expected[first : first + 8])
        found = driver.feed(runner, sequence, TOKENS[40:47], chunks=(6,))
    assert np.median(position_errors(found[:, COLUMNS], expected[40:47])) < 0.005


@both
def test_chunks_and_their_parts_change_no_bit(tiny_model, variant, monkeypatch):
    tokens = words(140, 0)
    stepped = driver.logits(tiny_model(variant), tokens)
    for module in ("compressed_attention", "engram", "mixed_streams"):
        monkeypatch.setattr(f"moe_engine.models.{module}.ROWS_AT_ONCE", 50)
    chunked = driver.logits(tiny_model(variant), tokens, chunks=(1, 9, 2, 125))
    np.testing.assert_array_equal(chunked, stepped)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0", "q4_0", "fp4", "tq3"])
def test_each_kv_type_is_stored_as_the_reference_stores_it(tiny_model, kv_type):
    """A value that rounds to another code may tip a choice, so the median counts."""
    options = {"chunks": (13,), "kv_type": kv_type}
    path = tiny_model("deepseek41_f32")
    found, expected = (driver.logits(path, TOKENS[:14], b, **options) for b in ("cpu", "reference"))
    assert np.median(position_errors(found, expected)) < 0.005


@pytest.mark.slow
@both
def test_four_at_once_get_the_bits_of_each_alone_whatever_is_cached(tiny_model, device, variant):
    """They are at different places in their groups, and the first leaves nothing out yet."""
    prompts = [words(n, n) for n in (1, 38, 41, 127)]

    def last_logits(together, **settings):
        with driver.running(tiny_model(variant), device, **settings) as engine:
            return driver.logits_after_each(engine.runner, prompts, together)

    alone = last_logits(False)
    np.testing.assert_array_equal(last_logits(True, experts_ram=0, experts_vram=0), alone)


@pytest.mark.slow
@both
def test_a_snapshot_anywhere_in_a_group_is_exact(tiny_model, variant):
    prompt = words(131, 1)
    with rig(tiny_model(variant)) as r:
        for at in (63, 126, 128, 129):
            r.ask(prompt, 1, snapshots=[at], scope=str(at))
            edited = [*prompt[:at], 1001, *words(5, at)]
            resumed, cold = (r.ask(edited, 3, scope=scope) for scope in (str(at), f"cold {at}"))
            assert (resumed.cached, cold.cached, resumed.logprobs) == (at, 0, cold.logprobs)


@both
def test_lookup_drafts_change_no_reply(tiny_model, variant, monkeypatch):
    """Right and wrong ones cross the end of a long group."""
    prompt = words(112, 0)
    greedy = Sampling(temperature=0)
    with rig(tiny_model(variant), draft_tokens=0) as r:
        plain = r.ask(prompt, 30, sampling=greedy)

    def every_fifth_wrong(tokens, count):
        places = range(len(tokens), len(tokens) + count)
        return Match(4, [plain.history[at] ^ (at % 5 == 0) for at in places])

    with rig(tiny_model(variant), draft_tokens=3) as r:
        monkeypatch.setattr(drafter, "look_up", every_fifth_wrong)
        always_draft(r, "lookup")
        drafted = r.ask(prompt, 30, sampling=greedy)
        stats = r.stats().drafts
    assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)
    assert 7 < stats.accepted < stats.drafted


@both
def test_each_layer_can_be_checked_against_the_reference(tiny_model, variant):
    settings = EngineSettings(
        model_path=str(tiny_model(f"{variant}_f32")), device="cpu", kv_type="f32"
    )
    errors = layer_check.layer_errors(settings, words(12, 0))
    assert len(errors) >= 4 and 0 < max(errors) < EXACT


@both
def test_the_layer_check_narrows_layers_with_n_grams_or_tokens_too(tiny_model, variant):
    model = layer_check._first_layers(EngineSettings(model_path=str(tiny_model(variant))))
    specs = model.compressed_specs
    assert len(specs) == len(model.layers)
    assert {spec.window for spec in specs} == {layer_check.MOST_SEEN}
    assert max(spec.kept * spec.ratio for spec in specs) == layer_check.MOST_SEEN


def test_the_library_can_build_it_without_the_long_lists(tiny_model):
    assert build_model(read_gguf(tiny_model(V41), long_lists=False)).ngram_table


def test_the_bias_for_images_is_passed_over(tiny_model):
    file = read_gguf(tiny_model(V41))
    file.tensors["blk.1.exp_probs_b_vl.bias"] = file.tensors["blk.1.exp_probs_b.bias"]
    assert len(build_model(file).layers) == 6


@pytest.mark.parametrize(
    ("variant", "keys", "message"),
    [
        (V41, {"engram.layer_ids": [1]}, "another converter's layout"),
        (V41, {"engram.token_map": [0, 1]}, "no list of 1088 whole numbers"),
        (V41, {"engram.pad_token_id": 5000}, "name the token 5000"),
        (V41, {"ple.layers": [4, 1]}, "ple.layers = "),
        (V41, {"hyper_connection.count": 2}, "count = 2"),
        (V41, {"attention.compress_ratios": [0, 4, 4, 1, 1, 1]}, "compress_ratios = "),
        (V41, {"attention.compress_ratios": [0, 2]}, "no list of 6 whole numbers"),
        (V41, {"attention.kv_source_layers": [1]}, r"a block \(3\) of ratio 1 with no such"),
        (V41, {"attention.kv_source_layers": [0, 1, 3]}, r"a block \(0\) of ratio 0"),
        (V41, {"attention.indexer.candidate_block_size": 4}, "block_size = 4"),
        (V41, {"attention.indexer.candidate_top_k_blocks": 1}, "top_k_blocks = 1"),
        (V41, {"attention.indexer.candidate_source_layer": 2}, "source_layer = 2"),
        (V4, {"attention.indexer.head_count": 4}, "an indexer of 4 heads"),
        (V4, {"attention.key_length": 256}, "length = "),
        (V4, {"swiglu_clamp_shexp": [7.0] * 4}, "swiglu_clamp_shexp = "),
        (V4, {"expert_gating_func": 2}, "expert_gating_func = 2"),
        (V4, {"hash_layer_count": 2}, "lacks the tensor blk.1.ffn_gate_tid2eid"),
    ],
)
def test_what_is_not_implemented_is_refused(tiny_model, variant, keys, message):
    with pytest.raises(UserError, match=message):
        build_model(with_keys(tiny_model(variant), keys))


def test_a_table_in_mxfp8_is_not_taken_for_plain_fp8(tiny_model):
    file = read_gguf(tiny_model(V41))
    file.tensors[TABLE] = replace(file.tensors[TABLE], format=FP8)
    with pytest.raises(UserError, match="MXFP8"):
        build_model(file)


def test_the_dspark_drafter_is_refused_by_name(tiny_model):
    file = read_gguf(tiny_model(V41))
    file.metadata["general.architecture"] = "dflash"
    with pytest.raises(UserError, match="DSpark"):
        build_model(file)


@pytest.mark.parametrize(
    ("sizes", "expert", "experts", "per_token"),
    [
        (deepseek.V41_SIZES, 18_800_640, 288_777_830_400, 3_200),
        (deepseek.V4_SIZES, 13_369_344, 147_169_738_752, 6_880 + 160),  # an entry in every page
    ],
)
def test_full_sizes_have_the_published_bytes(sizes, expert, experts, per_token, tmp_path):
    model = at_full_size(sizes, tmp_path)
    assert model.experts.layers[0].nbytes == expert
    assert sum(t.nbytes for t in model.file.tensors.values() if "_exps" in t.name) == experts
    assert model.page_bytes(KV_FORMATS["f16"]) == 64 * per_token
    assert TABLE not in model.file.tensors or 110.5e9 < model.file.tensors[TABLE].nbytes < 110.7e9


def test_a_card_that_is_too_small_for_the_trunk_keeps_room_for_long_chunks(tmp_path):
    """Each chunk of a prompt reads nearly all the experts from the disk."""
    model = at_full_size(deepseek.V41_SIZES, tmp_path)
    settings = EngineSettings(model_path="", context=8192)
    plan = make_plan(model, settings, Budget(12 << 30, 0), Budget(7 << 30, 0))
    assert plan.spill.matrices and first_chunk(model, plan, 8192) >= 4096


def test_a_card_that_barely_holds_the_trunk_spills_for_long_chunks_until_it_has_room(tmp_path):
    model = at_full_size(deepseek.V4_SIZES, tmp_path)
    settings = EngineSettings(model_path="", context=8192)

    def planned(vram, ram=12 << 30):
        return make_plan(model, settings, Budget(ram, 0), Budget(vram, 0))

    barely = sum(planned(1 << 40).vram_needs.values())
    plan = planned(barely)
    assert plan.context == 8192 and first_chunk(model, plan, 8192) >= 4096
    assert not planned(barely + plan.lacking_vram).spill.matrices
    assert not planned(barely, ram=200 << 30).spill.matrices


def test_a_table_of_experts_must_hold_integers(tmp_path):
    blueprint = deepseek.blueprint(deepseek.V4_SIZES["tiny"])
    tensors = [replace(t, type=0) if "tid2eid" in t.name else t for t in blueprint.tensors]
    path = write_standin(tmp_path / "m.gguf", replace(blueprint, tensors=tensors))
    with pytest.raises(UserError, match="is F32 instead of I32"):
        build_model(read_gguf(path))
