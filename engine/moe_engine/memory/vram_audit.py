"""Holds our VRAM account to what the driver reports for this process."""

from __future__ import annotations

import contextlib
import logging
import os

from moe_engine.memory.arena import Arena
from moe_engine.memory.base import MIB, mebibytes, round_up

log = logging.getLogger(__name__)


def measured_bytes() -> int | None:
    """None where NVML hides it, as in most containers and in WSL."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            users = [p for card in cards for p in pynvml.nvmlDeviceGetComputeRunningProcesses(card)]
            return sum(p.usedGpuMemory or 0 for p in users if p.pid == os.getpid()) or None
        finally:
            pynvml.nvmlShutdown()
    return None


def settle(vram: Arena, measured: int | None) -> None:
    """The driver grows on its own, for graphs and stacks. Experts pay for any excess."""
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
