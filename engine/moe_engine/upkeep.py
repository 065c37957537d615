"""What the worker checks by the clock, between steps."""

from __future__ import annotations

import time

from moe_engine.checkpoints.cache import PromptCache
from moe_engine.loader import Engine
from moe_engine.memory import pressure, vram_audit

RAM_SECONDS = 0.5
VRAM_SECONDS = 10.0  # only while there is work, since NVML keeps a laptop's GPU awake


class Upkeep:
    def __init__(self, engine: Engine, cache: PromptCache) -> None:
        self._engine, self._residents = engine, cache.residents
        self._valve = pressure.PressureValve(engine.ram, self._evict)
        self._ram_due = self._vram_due = 0.0

    def work(self, busy: bool) -> bool:
        """True when there are new expert slots to fill."""
        now, vram = time.monotonic(), self._engine.vram
        if vram and busy and now >= self._vram_due:
            self._vram_due = now + VRAM_SECONDS
            vram_audit.settle(vram, vram.memory.reported_bytes())
        if now < self._ram_due:
            return False
        self._ram_due = now + RAM_SECONDS
        return self._valve.adjust(pressure.spare_bytes(), now)

    def _evict(self, nbytes: int) -> None:
        self._residents.reclaim(self._residents.ram, self._engine.ram.available_bytes + nbytes)
