"""The sampling that a request gets by default. The figures are the publishers'."""

from dataclasses import replace
from pathlib import Path

import pytest

from moe_engine.errors import UserError
from moe_engine.model_file.header import GgufFile
from moe_engine.protocol import Sampling
from moe_gateway.config.settings import SamplingSection, Settings
from moe_gateway.serving.model import load_model
from moe_gateway.serving.sampling_presets import Presets, presets_for
from standins.variants import VARIANTS
from standins.writer import write_header
from tests.support.gateway.harness import CHAT, MESSAGES, Gateway
from tests.support.gateway.text_model import write_text_model

PRECISE = Sampling(temperature=0.6, top_p=0.95, top_k=20)
INSTRUCT = Sampling(temperature=0.7, top_p=0.8, top_k=20)
NOT_THINKING = Sampling(temperature=0.7, top_p=0.8, top_k=20, presence_penalty=1.5)
CODER = Sampling(temperature=0.7, top_p=0.8, top_k=20, repeat_penalty=1.05)
PLAIN = "{% for m in messages %}{{ m.content }}{% endfor %}"
SWITCH = PLAIN + "{% if enable_thinking is false %}<think></think>{% endif %}"


@pytest.fixture
def served(tmp_path):
    def load(variant, name="", template=PLAIN, recipe=None, keys=None, **settings):
        blueprint = VARIANTS[variant]()
        fields = {k: v for k, v in blueprint.fields.items() if not k.startswith("general.")}
        fields |= {"general.name": name, "tokenizer.chat_template": template} | (keys or {})
        fields |= {f"general.sampling.{key}": value for key, value in (recipe or {}).items()}
        write_header(tmp_path / "m.gguf", replace(blueprint, fields=fields, tensors=[]))
        return load_model(tmp_path / "m.gguf", Settings.model_validate({"sampling": settings}))

    return load


def both(model, **settings):
    settings = SamplingSection(**settings)
    return tuple(model.default_sampling(settings, thinking) for thinking in (True, False))


def stock(temp, top_p):
    return {"temp": temp, "top_p": top_p, "top_k": 20}


@pytest.mark.parametrize("variant", ["default", "dense"])
@pytest.mark.parametrize(
    "recipe", [None, stock(1.0, 0.95), stock(0.6, 0.95), stock(1.0, 0.95) | {"min_p": 0.0}]
)
def test_qwen36_gets_the_preset_for_coding(served, variant, recipe):
    assert both(served(variant, recipe=recipe)) == (PRECISE, NOT_THINKING)


@pytest.mark.parametrize(
    ("name", "template", "recipe", "expected"),
    [
        ("Qwen3-30B-A3B", SWITCH, stock(0.6, 0.95), (PRECISE, INSTRUCT)),
        ("", SWITCH, None, (PRECISE, INSTRUCT)),
        ("Qwen3-30B-A3B-Thinking-2507", PLAIN, None, (PRECISE, INSTRUCT)),
        ("Qwen3-30B-A3B-Instruct-2507", PLAIN, None, (INSTRUCT, INSTRUCT)),
        ("Qwen3-30B-A3B-Instruct-2507", SWITCH, None, (INSTRUCT, INSTRUCT)),
        ("Qwen3-Coder-30B-A3B-Instruct", PLAIN, stock(0.7, 0.8), (CODER, CODER)),
        ("", PLAIN + "<function=", None, (CODER, CODER)),
    ],
)
def test_each_kind_of_qwen3_gets_its_own(served, name, template, recipe, expected):
    assert both(served("qwen3", name, template, recipe)) == expected


def test_qwen3_coder_next_has_another_preset_than_the_model_it_grew_from(served):
    coder = Sampling(temperature=1.0, top_p=0.95, top_k=40)
    assert both(served("qwen3next", "Qwen3-Coder-Next")) == (coder, coder)
    assert both(served("qwen3next", "Qwen3-Next-80B-A3B-Instruct")) == (INSTRUCT, INSTRUCT)


def test_other_models(served):
    general = Sampling(temperature=1.0, top_p=0.95, top_k=20)
    assert both(served("dense", "Qwen3.8-27B")) == (general, NOT_THINKING)
    assert both(served("gpt_oss")) == (Sampling(temperature=1.0, top_p=1.0),) * 2
    llama_servers = Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)
    assert both(served("granite")) == (llama_servers,) * 2


GENERAL = Sampling(temperature=1.0, top_p=0.95, top_k=20)


@pytest.mark.parametrize(
    ("architecture", "name", "recipe", "thinking", "not_thinking"),
    [
        ("qwen4exp", "Qwen3.8-Flash-Next", {}, GENERAL, NOT_THINKING),
        ("qwen4exp", "Qwen4-35B-A3B", {}, PRECISE, NOT_THINKING),
        ("qwen4exp", "Qwen4-35B-A3B", stock(1.0, 0.95), GENERAL, NOT_THINKING),
        ("glm4moe", "", {}, Sampling(temperature=0.6, top_p=0.95), None),
        ("deepseek2", "", {"temp": 1.0}, Sampling(temperature=0.7, top_p=1.0), None),
        ("deepseek4", "", {"temp": 1.0, "top_p": 1.0}, Sampling(temperature=1.0, top_p=0.95), None),
        ("deepseek41", "", {}, Sampling(temperature=1.0, top_p=0.95), None),
        ("gemma4", "", {}, Sampling(temperature=1.0, top_p=0.95, top_k=64), None),
    ],
)
def test_newer_families(architecture, name, recipe, thinking, not_thinking):
    keys = {"general.architecture": architecture, "general.name": name}
    keys |= {f"general.sampling.{key}": value for key, value in recipe.items()}
    file = GgufFile(Path("m.gguf"), keys | {"tokenizer.ggml.pre": "glm4"}, {})
    assert presets_for(file, "") == Presets(thinking, not_thinking or thinking)


@pytest.mark.parametrize("variant", ["default", "qwen3", "gpt_oss", "granite"])
def test_a_fine_tuners_recipe_is_kept(served, variant):
    own = Sampling(temperature=1.0, top_p=0.95, top_k=20, min_p=0.1)
    assert both(served(variant, recipe=stock(1.0, 0.95) | {"min_p": 0.1})) == (own, own)


def test_negative_values_mean_what_they_do_in_llama_cpp(served):
    model = served("default", recipe={"temp": -1.0, "top_k": -1.0, "penalty_last_n": -1.0})
    assert both(model) == (Sampling(temperature=0, repeat_last_n=-1),) * 2


def test_settings_win_field_by_field(served):
    thinking, not_thinking = both(served("default"), temperature=0.2, top_k=0)
    assert thinking == Sampling(temperature=0.2, top_p=0.95)
    assert not_thinking == Sampling(temperature=0.2, top_p=0.8, presence_penalty=1.5)


@pytest.mark.parametrize(
    ("key", "neutral", "other"),
    [
        ("mirostat", 0, 2),
        ("xtc_probability", 0.0, 0.5),
        ("sequence", "penalties;dry;top_k;typ_p;top_p;min_p;xtc;temperature", "temp;top_k;top_p"),
    ],
)
def test_samplers_that_the_engine_lacks_are_refused_by_name(served, key, neutral, other):
    assert both(served("default", recipe={key: neutral})) == (PRECISE, NOT_THINKING)
    with pytest.raises(UserError, match=f"general.sampling.{key}.*set sampling.temperature"):
        served("default", recipe={key: other})
    assert both(served("default", recipe={key: other}, temperature=0.6))[0] == PRECISE


def test_a_template_for_tools_is_not_passed_over(served):
    keys = {"tokenizer.chat_template.tool_use": SWITCH}
    assert served("default", template="", keys=keys).renderer.template.source == SWITCH
    with pytest.raises(UserError, match=r"chat_template\.tool_use"):
        served("default", keys=keys)


def test_a_recipes_counts_fit_the_engines_messages(served):
    model = served("default", recipe={"top_k": 1e30, "penalty_last_n": 1e30})
    sampling = model.presets.thinking
    assert (sampling.top_k, sampling.repeat_last_n) == (1 << 24, 1 << 24)


def test_a_request_gets_its_modes_preset_under_its_own_fields(tmp_path):
    model = write_text_model(tmp_path / "m.gguf", **stock(1.0, 0.95))
    with Gateway(tmp_path, "--model", model) as gateway:
        gateway.wait_until_ready().will_say("Hello!")

        def sampled(path, **fields):
            gateway.ask(path, **fields)
            return Sampling(**gateway.request["sampling"])

        off = {"chat_template_kwargs": {"enable_thinking": False}}
        assert sampled(CHAT) == PRECISE
        assert sampled(CHAT, **off) == NOT_THINKING
        assert sampled(CHAT, **off, presence_penalty=0) == INSTRUCT
        assert sampled(MESSAGES, thinking={"type": "disabled"}) == NOT_THINKING
