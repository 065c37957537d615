"""Where decoding found its experts, and how fast each path moved them."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from moe_gateway.status.wording import TIERS

PATHS = ("disk", "bus", "cpu")


def traffic(
    before: Mapping[str, Any], after: Mapping[str, Any], tokens: int
) -> dict[str, float | None]:
    """Computes hit shares and transfer rates between two /status replies. A path that went unused
    has no rate."""
    if not before or not after:
        return {}
    old = before["engine"]["experts"]
    new = after["engine"]["experts"]

    def ratio(part: str, whole: float) -> float | None:
        return (new[part] - old[part]) / whole if whole > 0 else None

    hits = sum(new[f"{tier}_hits"] - old[f"{tier}_hits"] for tier in TIERS)
    figures = {f"{tier}_hit_share": ratio(f"{tier}_hits", hits) for tier in TIERS}
    figures["upload_share"] = ratio("uploads", hits - (new["vram_hits"] - old["vram_hits"]))
    for moves in ("uploads", "promotions"):
        figures[f"{moves}_per_token"] = ratio(moves, tokens)
    figures["disk_bytes_per_token"] = ratio("disk_bytes", tokens)
    for path in PATHS:
        seconds = new[f"{path}_seconds"] - old[f"{path}_seconds"]
        figures[f"{path}_bytes_s"] = ratio(f"{path}_bytes", seconds)
    return figures


def disk_use(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, float]:
    """The experts' bytes read between two /status replies, and how long the disk was busy."""
    if not before or not after:
        return {}
    old = before["engine"]["experts"]
    new = after["engine"]["experts"]
    return {name: new[name] - old[name] for name in ("disk_bytes", "disk_seconds")}


def reading_seconds(before: Mapping[str, Any], after: Mapping[str, Any]) -> tuple[float, float]:
    """How long the disk was busy between two /status replies: outside decode steps, and in them."""
    whole, decoding = (
        after["engine"].get(name, 0.0) - before["engine"].get(name, 0.0)
        for name in ("reading_seconds", "decode_reading_seconds")
    )
    return whole - decoding, decoding


def draft_use(before: Mapping[str, Any], after: Mapping[str, Any], tokens: int) -> dict[str, float]:
    """The share of the tokens between two /status replies that were accepted drafts."""
    old, new = (status.get("engine", {}).get("drafts") for status in (before, after))
    return {"drafted_share": (new["accepted"] - old["accepted"]) / tokens} if old and new else {}


def measure_ceilings(
    model_path: str, threads: int | None = None, timeout_seconds: float = 60
) -> dict[str, float | None]:
    """Measures the bytes a second that the disk, RAM and PCIe can move; empty if that fails."""
    command = [sys.executable, "-m", "moe_engine.backends.bandwidth", model_path]
    if threads:
        command.append(str(threads))
    try:
        output = subprocess.run(command, capture_output=True, timeout=timeout_seconds, check=True)
        return dict(json.loads(output.stdout))
    except (subprocess.SubprocessError, ValueError):
        return {}
