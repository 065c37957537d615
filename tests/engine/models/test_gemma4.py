"""What sets Gemma 4 apart. test_tiny_models.py compares its logits with both references."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from moe_engine import layer_check
from moe_engine.errors import UserError
from moe_engine.experts.layout import Activation
from moe_engine.memory.base import MIB
from moe_engine.model_file.header import read_gguf
from moe_engine.models import ARCHITECTURES, build_model
from moe_engine.ops.tensors import KV_FORMATS, NO_WINDOW
from moe_engine.protocol import EngineSettings
from moe_engine.runner.memory_plan import Budget, make_plan
from standins import gemma, gpt_oss
from standins.vocab import Vocab
from tests.support.engine import driver
from tests.support.engine.closeness import F16_GELU, position_errors
from tests.support.engine.edited_weights import edited
from tests.support.engine.headers import with_keys, write_hollow
from tests.support.references.llama_recordings import COLUMNS, TOKENS, recorded_logits

VARIANT = "gemma_f32"
FEW = TOKENS[:26]  # past the window of 21


def error_of(path, **options):
    found = driver.logits(path, FEW, chunks=[len(FEW) - 2], kv_type="f32", **options)
    return position_errors(found[:, COLUMNS], recorded_logits(VARIANT)[: len(FEW)]).max()


def in_layers(part, changes):
    """A mistake in each layer's `part`. `changes` gives its wrong fields from the right spec."""

    def wrong(layer):
        spec = getattr(layer, part)
        return replace(layer, **{part: replace(spec, **changes(spec))})

    return lambda config: replace(config, layers=tuple(map(wrong, config.layers)))


def in_attention(changes):
    return in_layers("mixer", changes)


WRONG_CONFIGS = {
    "the usual scale": in_attention(lambda a: {"scale": a.dim**-0.5}),
    "no norm on values": in_attention(lambda a: {"value_norm": False}),
    "none on global values": in_attention(lambda a: {"value_norm": a.window != NO_WINDOW}),
    "a window without its own position": in_attention(lambda a: {"window": a.window + 1}),
    "RoPE on neighbours": in_attention(lambda a: {"adjacent_pairs": True}),
    "all pairs turn": in_attention(lambda a: {"rope": replace(a.rope, divisors="")}),
    "a leading quarter turns": in_attention(
        lambda a: (
            {"rope": replace(a.rope, divisors="", frequencies=a.rope.frequencies[:64])}
            if a.rope.divisors
            else {}
        )
    ),
    "SiLU": in_layers("feed_forward", lambda _: {"activation": Activation.SWIGLU}),
    "no scale for each expert": in_layers(
        "feed_forward", lambda f: {"router": replace(f.router, expert_scales=False)}
    ),
    "no cap": lambda config: replace(config, logit_cap=0),
    "plain embeddings": lambda config: replace(config, embedding_scale=1),
}


def test_the_right_config_passes(tiny_model):
    assert error_of(tiny_model(VARIANT)) < F16_GELU


@pytest.mark.parametrize("case", WRONG_CONFIGS)
def test_a_wrong_config_is_caught(tiny_model, monkeypatch, case):
    file = read_gguf(tiny_model(VARIANT))
    wrong = WRONG_CONFIGS[case](build_model(file).config)
    monkeypatch.setitem(ARCHITECTURES, "gemma4", lambda _: wrong)
    assert error_of(file.path, file=file) > 20 * F16_GELU


def norms_with_an_offset(name, data):
    if "norm" in name:
        data += 1


def no_scale_on_the_residual(name, data):
    if name == "layer_output_scale":
        data[:] = 1


def no_root_in_the_router(name, data):
    if name == "ffn_gate_inp" and data.ndim == 1:
        data *= len(data) ** 0.5


def up_before_gate(name, data):
    if name == "ffn_gate_up_exps":
        data[:] = np.roll(data, data.shape[1] // 2, 1)


@pytest.mark.parametrize(
    "mistake",
    [norms_with_an_offset, no_scale_on_the_residual, no_root_in_the_router, up_before_gate],
)
def test_a_wrong_convention_is_caught(tiny_model, tmp_path, mistake):
    path = edited(tiny_model(VARIANT), mistake, tmp_path)
    assert error_of(path) > 20 * F16_GELU
    path.unlink()


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("attention.shared_kv_layers", 2, "layers that share their keys and values"),
        ("embedding_length_per_layer_input", 256, "embeddings for each layer"),
        ("rope.scaling.factor", 4.0, "a stretched RoPE"),
        ("attention.value_length_swa", 128, "value_length_swa = 128"),
        ("attention.key_length", 1024, "heads of size 1024"),
        ("attention.head_count_kv", [4, 1], r"head_count_kv = \[4, 1\]"),
        ("attention.head_count_kv", [4, 0, 4, 1], "head_count_kv = "),
        ("attention.sliding_window_pattern", [True], "sliding_window_pattern = "),
        ("attention.sliding_window_pattern", None, "lacks the key"),
        ("attn_logit_softcapping", 50.0, "attn_logit_softcapping = 50"),
        ("final_logit_softcapping", -1.0, "final_logit_softcapping is -1"),
    ],
)
def test_files_that_need_more_are_refused_by_name(tiny_model, key, value, said):
    with pytest.raises(UserError, match=said):
        build_model(with_keys(tiny_model("gemma"), {key: value}))


def test_the_dense_gemma_is_refused(tiny_model):
    file = read_gguf(tiny_model("gemma"))
    del file.tensors["blk.0.ffn_gate_inp.weight"]
    with pytest.raises(UserError, match="Gemma 4 without experts"):
        build_model(file)


def test_a_quantisers_scale_is_still_refused(tiny_model):
    file = read_gguf(tiny_model("gemma"))
    file.tensors["blk.0.attn_q.scale"] = file.tensors["blk.0.ffn_down_exps.scale"]
    with pytest.raises(UserError, match=r"scale apart from its weights .*attn_q\.scale"):
        build_model(file)


def full_size(folder, family, **settings):
    """The model of a header at full size, with a hole for the weights."""
    size = family.SIZES["full"]
    tokens = ["<bos>", "<eos>", "<|startoftext|>", "<|return|>"] * (size.vocab // 4)
    blueprint = family.blueprint(size, Vocab(tokens, [], []))
    path = write_hollow(folder / "model.gguf", blueprint)
    settings = EngineSettings(model_path=str(path), **settings)
    return build_model(read_gguf(path), settings), settings


def test_the_stand_in_has_the_published_types_and_sizes(tmp_path):
    model, _ = full_size(tmp_path, gemma)
    tensors = model.file.tensors.values()
    types = Counter(tensor.format.name for tensor in tensors)
    assert types == {"F32": 392, "Q4_K": 192, "Q5_0": 32, "Q8_0": 28, "Q6_K": 14}
    experts = sum(tensor.nbytes for tensor in tensors if tensor.name.endswith("_exps.weight"))
    assert experts == 15_130_165_248
    assert sum(tensor.nbytes for tensor in tensors) - experts == 1_650_027_640


@pytest.mark.parametrize(
    ("family", "paged", "windowed", "ring_tokens"),
    [(gemma, 20_480, 204_800, 1024 + 64), (gpt_oss, 24_576, 24_576, 128 + 64)],
    ids=["gemma", "gpt-oss"],
)
def test_only_global_layers_grow_with_the_context(tmp_path, family, paged, windowed, ring_tokens):
    model, _ = full_size(tmp_path, family, kv_type="f16")
    assert model.page_bytes(KV_FORMATS["f16"]) == 64 * paged
    assert model.state_bytes == ring_tokens * windowed


def test_a_laptop_has_room_for_65536_tokens(tmp_path):
    model, settings = full_size(tmp_path, gemma, context=65_536)
    ram, vram = Budget(10_240 * MIB, 600 * MIB), Budget(5800 * MIB, 600 * MIB)
    assert make_plan(model, settings, ram, vram).context == 65_536


def test_the_layer_check_reaches_a_global_layer(tmp_path):
    _, settings = full_size(tmp_path, gemma)
    dims = [spec.dim for spec in layer_check._first_layers(settings).attention_specs]
    assert dims == [256] * 5 + [512]
