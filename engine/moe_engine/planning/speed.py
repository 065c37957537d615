"""The speeds to expect, from a placement and the machine's rates."""

from dataclasses import dataclass

import numpy as np

from moe_engine.models.base import Model
from moe_engine.planning.calibration import COPY_CHANCE, EXCLUSIVE_MISSES, HEAD_CHANCE, HIT_CURVES
from moe_engine.planning.decode_time import DecodeTime
from moe_engine.planning.hardware import Hardware
from moe_engine.planning.placement import Placement
from moe_engine.planning.prompt_time import prompt_seconds


@dataclass(frozen=True)
class Drafting:
    source: str  # "head" or "lookup"
    chance: float  # assumed, that a guess is right
    token_seconds: float


@dataclass(frozen=True)
class Speed:
    hits: dict[str, float]  # shares of decoding's experts, by tier
    token_seconds: dict[str, float]  # without drafts, by what the time goes to
    prompt_seconds: dict[str, float]
    drafting: list[Drafting]


def estimate(placement: Placement, hardware: Hardware) -> Speed:
    hits = _hits(placement)
    decoding = DecodeTime(placement, hardware, hits)
    chances = {"head": HEAD_CHANCE} if placement.model.draft_head else {}
    chances["lookup"] = COPY_CHANCE
    most = placement.most_drafts
    drafting = [
        Drafting(source, chance, decoding.token_with_drafts(chance, most, source == "head"))
        for source, chance in chances.items()
        if most
    ]
    return Speed(hits, decoding.step(), prompt_seconds(placement, hardware), drafting)


def hit_share(model: Model, cached: float) -> float:
    if model.experts.dense:
        return min(cached, 1)
    curve = HIT_CURVES.get(model.file.architecture, HIT_CURVES["qwen35moe"])
    return float(np.interp(100 * cached, *curve)) / 100


def _hits(placement: Placement) -> dict[str, float]:
    """Without drafts, when a head's experts take no slots."""
    model = placement.model.headless
    whole = model.experts.nbytes
    in_vram = placement.vram.get("experts", 0)
    in_memory = in_vram + placement.ram["experts"]
    vram = hit_share(model, in_vram / whole)
    cached = hit_share(model, in_memory / whole)
    if in_memory < whole and not model.experts.dense:
        vram = max(vram / EXCLUSIVE_MISSES, 1 - (1 - vram) * EXCLUSIVE_MISSES)
    return {"vram": vram, "ram": cached - vram, "disk": 1 - cached}
