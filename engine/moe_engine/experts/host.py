"""The host's side of the experts: the cache, the disk and the CPU threads that compute misses."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_engine import _native
from moe_engine.disk import Disk
from moe_engine.experts.layout import ExpertLayout
from moe_engine.protocol import ExpertStats

SEEDING_TOKENS = 16
WARMED_AT_ONCE = 16  # about 16 ms of reading, which is what a new request may have to wait


class HostExperts:
    def __init__(self, layout: ExpertLayout, disk: Disk, cpu: Any) -> None:
        self.layout, self.disk, self.cpu = layout, disk, cpu
        self.store = layout.create_store(disk.reader)
        self.cache = self.store.cache
        self.compute = _native.ExpertCompute(cpu, self.store, layout.used)

    def seed(self, layer: int, chosen: NDArray[np.int32]) -> None:
        """Lets the end of a prompt, and only the end, count as recent use."""
        recent = chosen[: -SEEDING_TOKENS - 1 : -1] + layer * self.layout.per_layer
        for steps_ago, experts in enumerate(recent.tolist()):
            self.cache.touch(experts, steps_ago)

    def warm(self) -> bool:
        """Fills some free slots. False when there was nothing left to do."""
        return bool(self.store.warm(WARMED_AT_ONCE))

    def stats(self) -> ExpertStats:
        vram_hits, ram_hits, disk_hits = self.store.hits
        return ExpertStats(
            total=len(self.layout.layers) * self.layout.per_layer,
            vram_slots=self.cache.slot_count(_native.Tier.VRAM),
            ram_slots=self.cache.slot_count(_native.Tier.RAM),
            in_vram=self.cache.cached_count(_native.Tier.VRAM),
            in_ram=self.cache.cached_count(_native.Tier.RAM),
            vram_hits=vram_hits,
            ram_hits=ram_hits,
            disk_hits=disk_hits,
            disk_bytes=self.disk.reader.bytes_read,
            disk_seconds=self.disk.reader.busy_seconds,
            cpu_bytes=self.compute.decode_bytes,
            cpu_seconds=self.compute.decode_seconds,
        )
