"""The host's side of the experts: the cache, the disk and the CPU threads that compute misses."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from moe_engine import _native
from moe_engine.experts.layout import ExpertLayout
from moe_engine.experts.learning import LearnedSuite
from moe_engine.experts.read_ahead import ReadAhead
from moe_engine.experts.tracing import Tracer
from moe_engine.model_file.reader import Disk
from moe_engine.protocol import EngineSettings, ExpertStats

SEEDING_TOKENS = 128  # four half-lives of an expert's worth in RAM
SPOILED_WRONG_SHARE = 0.5  # wrong guesses for each miss, under `engine.prefetch_limit`


class HostExperts:
    """`prefill_layers` counts the expert layers that a prefill runs: all but a draft head's."""

    def __init__(
        self,
        layout: ExpertLayout,
        disk: Disk,
        settings: EngineSettings,
        auto_threads: int,
        learned: LearnedSuite,
        prefill_layers: int = 0,
    ) -> None:
        self.layout = layout
        self.disk = disk
        self._settings = settings
        self._auto_threads = auto_threads
        self.cpu = _native.Cpu(self.threads, "")
        self.store = layout.create_store(disk.reader)
        self.cache = self.store.cache
        self.compute = _native.ExpertCompute(self.cpu, self.store, layout.used, layout.required)
        if settings.prefetch_limit is not None:
            self.compute.prefetcher.kept_share = settings.prefetch_limit
            self.compute.prefetcher.wrong_share = SPOILED_WRONG_SHARE
        self._read_ahead = ReadAhead(layout, self.store, disk.reader, prefill_layers)
        self.tracer = Tracer(layout, self.store)
        self.sees_chunk_end = True  # false while a chunk's first tiles run ahead
        self._learned = learned
        self._prefer(settings.suite)

    @property
    def some_on_disk(self) -> bool:
        """Whether the two tiers together lack room for every expert."""
        stats = self.stats()
        return stats.vram_slots + stats.ram_slots < stats.total

    @property
    def threads(self) -> int:
        return self._settings.threads or self._auto_threads

    def tune(self, settings: EngineSettings) -> None:
        if settings.threads != self._settings.threads:
            self.cpu.set_threads(settings.threads or self._auto_threads)
        if settings.suite != self._settings.suite:
            self._prefer(settings.suite)
        self._settings = settings

    def next_step(self) -> None:
        self.tracer.end_step()
        self.cache.next_step()

    def save_learned(self, stopping: bool = False) -> None:
        self._learned.save(self.store.uses, stopping)

    def seed(self, layer: int, chosen: NDArray[np.int32]) -> None:
        """Lets the end of a prompt, and only the end, count as recent use."""
        if not self.sees_chunk_end:
            return self.tracer.sweep_ahead(layer, chosen)
        recent = (chosen[: -SEEDING_TOKENS - 1 : -1] + layer * self.layout.per_layer).tolist()
        self.tracer.sweep(layer, chosen, recent)
        self.cache.seed(recent)

    def begin_reading_ahead(self, rows: int, waiting_seconds: float) -> None:
        """Gives the disk work for the time before a prefill's first router, and for the time
        that it will wait for its n-grams."""
        self._read_ahead.begin(rows, waiting_seconds)

    def read_ahead(self, layer: int, counts: NDArray[np.intp]) -> None:
        """Keeps the disk busy for a prefill that has routed this many rows to each of a layer's
        experts. Guesses for this layer that it does not need are cancelled."""
        self._read_ahead.advance(layer, counts)

    def stop_reading_ahead(self) -> None:
        self._read_ahead.stop()

    def warm(self) -> bool:
        """Fills some free slots. False when there was nothing left to do."""
        return bool(self.store.warm(self.layout.group_size))  # a new request waits for these reads

    def places(self) -> list[bytes]:
        """Which tiers hold each expert, by the model's layers: `Stats.expert_map`."""
        rows = [self.store.places(layer) for layer in range(len(self.layout.layers))]
        return self.layout.numbering.by_model_layer(rows, b"")

    def _prefer(self, suite: list[tuple[int, int]]) -> None:
        """Ranks the experts for the cache: this suite's first, then the learned suite's."""
        ranked = [*suite, *self._learned.entries(self.store.uses)]
        ids = self.layout.numbering.suite_ids(ranked)
        self.cache.prefer(list(dict.fromkeys(ids)))

    def stats(self) -> ExpertStats:
        hits = self.store.hits
        return ExpertStats(
            total=len(self.layout.layers) * self.layout.per_layer,
            vram_slots=self.cache.slot_count(_native.Tier.VRAM),
            ram_slots=self.cache.slot_count(_native.Tier.RAM),
            in_vram=self.cache.cached_count(_native.Tier.VRAM),
            in_ram=self.cache.cached_count(_native.Tier.RAM),
            vram_hits=hits.vram,
            ram_hits=hits.ram,
            disk_hits=hits.disk,
            skipped=self.compute.skipped,
            disk_bytes=self.disk.reader.bytes_read,
            disk_seconds=self.disk.reader.busy_seconds,
            cpu_bytes=self.compute.decode_bytes,
            cpu_seconds=self.compute.decode_seconds,
        )
