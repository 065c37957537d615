"""The supported architectures."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

from moe_engine.errors import UserError
from moe_engine.model_file.header import GgufFile
from moe_engine.models import (
    deepseek2,
    deepseek4,
    gemma4,
    glm4moe,
    gpt_oss,
    granitemoe,
    qwen3moe,
    qwen4,
    qwen35,
)
from moe_engine.models.assembly import assemble, draft_is_unpruned
from moe_engine.models.base import Model
from moe_engine.models.config import ModelConfig
from moe_engine.models.header import Header
from moe_engine.models.ngram_table import TABLE_SCALE
from moe_engine.ops.tensors import KV_FORMATS
from moe_engine.protocol import EngineSettings

log = logging.getLogger(__name__)

ARCHITECTURES: dict[str, Callable[[Header], ModelConfig]] = {
    "deepseek2": deepseek2.read_config,
    "deepseek4": deepseek4.read_v4_config,
    "deepseek41": deepseek4.read_v41_config,
    "glm4moe": glm4moe.read_config,
    "gemma4": gemma4.read_config,
    "gpt-oss": gpt_oss.read_config,
    "granitemoe": granitemoe.read_config,
    "qwen3moe": qwen3moe.read_config,
    "qwen3next": qwen35.read_next_config,
    "qwen35": qwen35.read_dense_config,
    "qwen35moe": qwen35.read_moe_config,
    "qwen4exp": qwen4.read_config,
}


def check_supported(file: GgufFile) -> None:
    if file.architecture == "dflash":
        raise UserError(
            f"{file.path} is a DSpark or DFlash drafter, which is not supported; give the whole "
            "model's .gguf file, whose drafts come from the conversation"
        )
    if file.architecture not in ARCHITECTURES:
        raise UserError(
            f"{file.path} has the unsupported architecture {file.architecture!r}; choose a model "
            f"of one of these: {', '.join(ARCHITECTURES)}"
        )
    # These two would load, and then write nonsense.
    plain = "which is not supported; choose a file that was quantised from the BF16 model"
    own = {"gemma4": gemma4.OWN_SCALES, "qwen4exp": (TABLE_SCALE,)}.get(file.architecture, ())
    scales = (name for name in file.tensors if name.endswith(".scale") and not name.endswith(own))
    if scale := next(scales, None):
        raise UserError(f"{file.path} keeps a scale apart from its weights ({scale!r}), {plain}")
    if "prism.hadamard.version" in file.metadata:
        raise UserError(f"{file.path} has its weights under a Hadamard rotation, {plain}")
    blocks = {name.split(".")[1] for name in file.tensors if name.startswith("blk.")}
    if "0" not in blocks and any(".nextn." in name for name in file.tensors):
        raise UserError(
            f"{file.path} is only a draft head (MTP), not a whole model; give the larger .gguf "
            "file from the same repository"
        )


def build_model(file: GgufFile, settings: EngineSettings | None = None) -> Model:
    """Builds a model from the header alone. Raises UserError for a file that cannot be run."""
    check_supported(file)
    header = Header(file)
    config = ARCHITECTURES[file.architecture](header)
    settings = settings or EngineSettings(model_path=str(file.path))
    model = assemble(header, config, settings)
    try:
        return add_head(model, file, settings)
    except UserError as error:
        if settings.draft_tokens:
            raise
        if settings.draft_tokens is None:
            log.warning("drafts come only from the conversation, because %s", error)
        return model


def add_head(model: Model, file: GgufFile, settings: EngineSettings) -> Model:
    """Pairs a model with its twin that has the file's MTP block, if there is one that can run.
    Returns the one that the settings ask for."""
    header = Header(file)
    config = model.config if file is model.file else ARCHITECTURES[file.architecture](header)
    if not config.draft or draft_is_unpruned(file, config):
        return model
    paired = replace(model, twin=assemble(header, config, settings, with_head=True))
    return paired if settings.draft_tokens == 0 else paired.swapped()


def setting_notes(model: Model, settings: EngineSettings, on_gpu: bool) -> list[str]:
    """Log lines on settings that approximate, or that this model or device cannot follow."""
    used = model.experts.used
    required = model.experts.required
    own = model.config.router.used
    notes = []
    if used < own:
        notes.append(f"each token uses {used} of its {own} experts (model.experts_used)")
    if required < used:
        notes.append(
            f"experts past a token's best {required} are skipped when they are on the SSD "
            "(model.experts_required)"
        )
    if KV_FORMATS[settings.kv_type].bytes_per_32 < 32:
        notes.append(f"the KV cache is {settings.kv_type}, below 8 bits (model.kv_type)")
    notes = [f"approximate: {note}" for note in notes]
    if settings.draft_tokens and not model.draft_head:
        why = "this file has no MTP block"
        if model.file.architecture.startswith("deepseek4"):
            why = "DeepSeek-V4's drafters (MTP and DSpark) are not supported"
        if draft_is_unpruned(model.file, model.config):
            why = "this model's experts were pruned, and its MTP block's were not"
        notes.append(f"drafts come only from the conversation, because {why}")
    if settings.storage == "kvikio" and not on_gpu:
        notes.append("engine.storage = kvikio has no effect on the CPU")
    return notes
