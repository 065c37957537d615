"""How a model is sampled where neither the request nor the settings say."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from moe_engine.model_file.header import GgufFile
from moe_engine.protocol import Sampling
from moe_gateway.config.sampler_chain import step_names
from moe_gateway.config.sampling_ranges import MAX_TOP_K


@dataclass(frozen=True)
class Presets:
    thinking: Sampling
    not_thinking: Sampling


_LLAMA_SERVER = Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)
_GPT_OSS = Sampling(temperature=1.0, top_p=1.0)  # from OpenAI's README
_GEMMA4 = Sampling(temperature=1.0, top_k=64, top_p=0.95)  # as its files state
_DEEPSEEK4 = Sampling(temperature=1.0, top_p=0.95)  # DeepSeek's advice for agents
_GLM45 = Sampling(temperature=0.6, top_p=0.95)  # the defaults of Z.ai's API
_GLM47_TOOLS = Sampling(temperature=0.7, top_p=1.0)  # Z.ai's advice for calling tools

# From Qwen's model cards. Those of 3.5 and 3.6 call the second "precise coding".
_QWEN_GENERAL = Sampling(temperature=1.0, top_k=20, top_p=0.95)
_QWEN_PRECISE = Sampling(temperature=0.6, top_k=20, top_p=0.95)
_QWEN_INSTRUCT = Sampling(temperature=0.7, top_k=20, top_p=0.8)
_QWEN3_CODER = replace(_QWEN_INSTRUCT, repeat_penalty=1.05)
_QWEN3_CODER_NEXT = Sampling(temperature=1.0, top_k=40, top_p=0.95)
_QWEN35_INSTRUCT = replace(_QWEN_INSTRUCT, presence_penalty=1.5)

# What converters copy from the publisher's own generation_config.json, by architecture.
_STOCK_RECIPES = {
    "qwen35": (_QWEN_GENERAL, _QWEN_PRECISE),
    "qwen35moe": (_QWEN_GENERAL, _QWEN_PRECISE),
    "qwen4exp": (_QWEN_GENERAL, _QWEN_PRECISE),
    **dict.fromkeys(
        ("deepseek2", "deepseek4", "deepseek41"), (Sampling(temperature=1.0), _DEEPSEEK4)
    ),
    "qwen3next": (_QWEN_PRECISE, _QWEN_INSTRUCT),
    "qwen3moe": (_QWEN_PRECISE, _QWEN_INSTRUCT),
}

_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
_ORDER = ["penalties", "top_k", "top_p", "min_p", "temperature"]


def presets_for(file: GgufFile, template: str) -> Presets:
    """The publisher's presets for coding, unless the file has a fine-tuner's recipe."""
    recipe = _stated_recipe(file)
    if recipe and recipe not in _STOCK_RECIPES.get(file.architecture, ()):
        return Presets(recipe, recipe)
    match file.architecture:
        case "qwen35" | "qwen35moe" | "qwen4exp" if "qwen3.8" in _names(file):  # none for coding
            return Presets(_QWEN_GENERAL, _QWEN35_INSTRUCT)
        case "qwen35" | "qwen35moe":
            return Presets(_QWEN_PRECISE, _QWEN35_INSTRUCT)
        case "qwen4exp":  # no advice is known for Qwen4
            return Presets(recipe or _QWEN_PRECISE, _QWEN35_INSTRUCT)
        case "qwen3next" if "coder" in _names(file) or "<function=" in template:
            return Presets(_QWEN3_CODER_NEXT, _QWEN3_CODER_NEXT)
        case "qwen3moe" | "qwen3next":
            return _qwen3_presets(_names(file), template, recipe)
        case "gpt-oss":
            return Presets(_GPT_OSS, _GPT_OSS)
        case "glm4moe":
            return Presets(_GLM45, _GLM45)
        case "deepseek2" if file.metadata.get("tokenizer.ggml.pre") == "glm4":
            return Presets(_GLM47_TOOLS, _GLM47_TOOLS)
        case "deepseek4" | "deepseek41":
            return Presets(_DEEPSEEK4, _DEEPSEEK4)
        case "gemma4":
            return Presets(_GEMMA4, _GEMMA4)
    return Presets(recipe or _LLAMA_SERVER, recipe or _LLAMA_SERVER)


def unsupported_sampling(file: GgufFile) -> str | None:
    """The key of the file's recipe that needs what the engine's sampler cannot do, if any."""
    unsupported = [key for key in ("mirostat", "xtc_probability") if _stated(file, key)]
    if sequence := _stated(file, "sequence"):
        steps = step_names([name.strip() for name in str(sequence).split(";")])
        if [step for step in steps if step in _ORDER] not in (_ORDER, _ORDER[1:]):
            unsupported.append("sequence")
    return f"general.sampling.{unsupported[0]}" if unsupported else None


def _qwen3_presets(names: str, template: str, recipe: Sampling | None) -> Presets:
    """Chooses Qwen3's presets by the model's names and template. One architecture has models that
    always think, that never do, and that have a switch."""
    if "enable_thinking" in template and "instruct" not in names:
        return Presets(_QWEN_PRECISE, _QWEN_INSTRUCT)
    if "thinking" in names or recipe == _QWEN_PRECISE:
        return Presets(_QWEN_PRECISE, _QWEN_INSTRUCT)
    if "coder" in names or "<function=" in template:
        return Presets(_QWEN3_CODER, _QWEN3_CODER)
    return Presets(_QWEN_INSTRUCT, _QWEN_INSTRUCT)


def _names(file: GgufFile) -> str:
    keys = ("name", "basename", "finetune", "base_model.0.name")
    return " ".join(str(file.metadata.get(f"general.{key}", "")) for key in keys).lower()


def _stated(file: GgufFile, key: str) -> object:
    return file.metadata.get(f"general.sampling.{key}")


def _stated_recipe(file: GgufFile) -> Sampling | None:
    """The sampling that the file asks for, if any. A recipe is complete: it gets no min_p or top_k
    that it did not ask for."""
    fields = {}
    for key, name in _KEYS.items():
        value = _stated(file, key)
        if isinstance(value, int | float) and math.isfinite(value):
            least = -1 if name == "repeat_last_n" else 0  # -1 is the whole context
            kind = type(getattr(_LLAMA_SERVER, name))
            value = min(max(value, least), MAX_TOP_K)  # beyond any vocabulary or context
            fields[name] = kind(round(value, 6))  # f32 turns 0.95 into 0.949999988
    if not fields.get("repeat_penalty"):
        fields.pop("repeat_penalty", None)
    return Sampling(**fields) if fields else None
