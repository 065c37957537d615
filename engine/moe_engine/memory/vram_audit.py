"""Holds our VRAM account to what the driver reports for this process."""

from __future__ import annotations

import logging

from moe_engine.arithmetic import round_up
from moe_engine.memory.arena import Arena
from moe_engine.memory.base import MIB, mebibytes

log = logging.getLogger(__name__)


def settle(vram: Arena, measured: int | None) -> None:
    """Takes from the experts whatever `measured` exceeds the limit by. The driver grows on its
    own, for graphs and stacks."""
    if measured is None or measured <= vram.limit:
        return
    excess = round_up(measured - vram.limit, 2 * MIB) + vram.free_bytes
    if paid := min(excess, vram.available_bytes):
        vram.reserve("CUDA", paid)
        log.warning(
            "the driver reports %s of VRAM, above limits.vram; the expert cache gives up %s",
            mebibytes(measured),
            mebibytes(paid),
        )
