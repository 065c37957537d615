"""The gateway's way into planning. Nothing here loads a weight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_engine.backends.card_memory import CardMemory
from moe_engine.errors import UserError
from moe_engine.host import machine
from moe_engine.model_file.header import read_gguf
from moe_engine.model_file.shards import draft_files
from moe_engine.models.base import Model
from moe_engine.models.draft_file import build_with_draft_file
from moe_engine.planning.hardware import Hardware, StatedHardware, find_hardware, folder_rate
from moe_engine.planning.placement import Placement, place
from moe_engine.planning.speed import Speed, estimate
from moe_engine.protocol import EngineSettings

__all__ = ["Forecast", "StatedHardware", "check_fits", "folder_rate", "make_forecast"]

ANY_CARD = CardMemory(1 << 40)
# From a model's trained context to the bytes that the gateway may take beyond its size at start.
GatewayHeadroom = Callable[[int], int]


@dataclass(frozen=True)
class Forecast:
    hardware: Hardware
    placement: Placement
    speed: Speed
    expert_count: int
    expert_bytes: int  # of them all


def make_forecast(
    settings: EngineSettings,
    gateway_headroom: GatewayHeadroom,
    stated: StatedHardware,
    running: Mapping[str, Any],
) -> Forecast:
    """Works out where the memory would go, and the speed to expect. `running` has the statistics
    of an engine on this machine, if there is one. Raises UserError if the model would not start."""
    model = _model(settings)
    hardware = find_hardware(settings, stated, running)
    placement = place(model, settings, hardware, gateway_headroom(model.trained_context))
    model = placement.model
    return Forecast(
        hardware=hardware,
        placement=placement,
        speed=estimate(placement, hardware),
        expert_count=len(model.experts.layers) * model.experts.per_layer,
        expert_bytes=model.experts.nbytes,
    )


def check_fits(settings: EngineSettings, gateway_headroom: GatewayHeadroom) -> None:
    """Raises UserError if the model cannot start within the stated limits. The card and the free
    memory may differ by then, so any card is assumed, and all of the RAM."""
    model = _model(settings)
    headroom = gateway_headroom(model.trained_context)
    ram = settings.ram_limit or machine.total_and_available()[0]
    card = ANY_CARD if settings.device == "cuda" else None
    try:
        place(model, settings, Hardware(ram, card), headroom)
    except UserError:
        if settings.device != "auto":
            raise
        place(model, settings, Hardware(ram, ANY_CARD), headroom)


def _model(settings: EngineSettings) -> Model:
    path = Path(settings.model_path)
    return build_with_draft_file(read_gguf(path), settings, draft_files(path))
