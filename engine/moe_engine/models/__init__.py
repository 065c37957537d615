"""The supported architectures."""

from __future__ import annotations

from collections.abc import Callable

from moe_engine.errors import UserError
from moe_engine.gguf_file import GgufFile
from moe_engine.models.base import Model
from moe_engine.models.granitemoe import GraniteMoe
from moe_engine.models.qwen35moe import Qwen35Moe

ARCHITECTURES: dict[str, Callable[[GgufFile], Model]] = {
    "granitemoe": GraniteMoe,
    "qwen35moe": Qwen35Moe,
}


def build_model(file: GgufFile) -> Model:
    if file.architecture not in ARCHITECTURES:
        raise UserError(
            f"{file.path} has the unsupported architecture {file.architecture!r}; choose a model "
            f"of one of these: {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[file.architecture](file)
