"""The supported architectures."""

from __future__ import annotations

from collections.abc import Callable

from moe_engine.errors import UserError
from moe_engine.gguf_file import GgufFile
from moe_engine.models.base import Model, read_size
from moe_engine.models.granitemoe import GraniteMoe
from moe_engine.models.qwen35moe import Qwen35Moe

OWN_EXPERTS_USED = "moe-gateway.expert_used_count"
ARCHITECTURES: dict[str, Callable[[GgufFile], Model]] = {
    "granitemoe": GraniteMoe,
    "qwen35moe": Qwen35Moe,
}


def build_model(file: GgufFile, experts_used: int | None = None) -> Model:
    if file.architecture not in ARCHITECTURES:
        raise UserError(
            f"{file.path} has the unsupported architecture {file.architecture!r}; choose a model "
            f"of one of these: {', '.join(ARCHITECTURES)}"
        )
    if experts_used:
        own = read_size(file, "expert_used_count")
        if experts_used > own:
            raise UserError(f"model.experts_used is {experts_used}; use 1 to the model's {own}")
        key = f"{file.architecture}.expert_used_count"
        file.metadata.update({key: experts_used, OWN_EXPERTS_USED: own})
    return ARCHITECTURES[file.architecture](file)


def approximations(model: Model) -> tuple[str, ...]:
    used = model.experts.used
    own = model.file.value(OWN_EXPERTS_USED, int, used)
    note = f"approximate: each token uses {used} of its {own} experts (model.experts_used)"
    return (note,) if used < own else ()
