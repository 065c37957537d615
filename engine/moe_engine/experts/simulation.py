"""Replays routing through the real cache, without weights."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from moe_engine import _native
from moe_engine.experts.layout import MOVING_EXPERTS
from moe_engine.experts.numbering import ExpertNumbering
from moe_engine.experts.read_ahead import LEAST_LEAD
from moe_engine.protocol import ExpertShape, Step, Sweep

VRAM = _native.Tier.VRAM
RAM = _native.Tier.RAM
BACKGROUND_BYTES = 64 << 20  # moved each way beside a step: 5 ms on a 12 GB/s link


@dataclass
class Tally:
    steps: int = 0
    vram_hits: int = 0
    ram_hits: int = 0
    disk_hits: int = 0
    decode_disk_bytes: int = 0
    prompt_disk_bytes: int = 0


class Simulation:
    """Counts the hits of a cache of these sizes. It starts warm, as a gateway that was idle does,
    and uploads every miss that gets a slot. Ids, given and taken, go by the model's layers."""

    def __init__(self, shape: ExpertShape, vram: int, ram: int, suite: Sequence[int] = ()) -> None:
        self._shape = shape
        self.tally = Tally()
        self.misses = [0] * (len(shape.slot_bytes) * shape.per_layer)  # by expert id
        self._numbering = ExpertNumbering([size > 0 for size in shape.slot_bytes], shape.per_layer)
        sizes = sorted(set(shape.slot_bytes) - {0})
        pools = [sizes.index(size) for size in shape.slot_bytes if size]
        self._cache = cache = _native.ExpertCache(
            pools, sizes, shape.per_layer, shape.working_slots
        )
        total = sum(shape.slot_bytes) * shape.per_layer
        self.least_ram = 0  # in bytes; it is used where `ram` is less
        for pool in range(len(sizes)):
            experts = pools.count(pool) * shape.per_layer
            least = shape.working_slots + MOVING_EXPERTS
            self.least_ram += min(experts, least) * sizes[pool]
            cache.resize(VRAM, pool, min(experts, experts * vram // total))
            cache.resize(RAM, pool, min(experts, max(experts * ram // total, least)))
        self.vram_slots = cache.slot_count(VRAM)
        self.ram_slots = cache.slot_count(RAM)
        cache.prefer(self._numbering.to_cache(suite))
        self._warm()

    def replay(self, records: Iterable[Step | Sweep]) -> Tally:
        for record in records:
            self._cache.finish_moves()
            if isinstance(record, Step):
                self._step(record.experts)
            else:
                self._sweep(record)
        return self.tally

    def _step(self, experts: list[int]) -> None:
        cache = self._cache
        tally = self.tally
        tally.steps += 1
        cache.next_step()
        cache.start_moves(BACKGROUND_BYTES, BACKGROUND_BYTES)
        for layer, group in itertools.groupby(experts, lambda e: e // self._shape.per_layer):
            chosen = self._numbering.to_cache(group)
            in_ram = [e for e in chosen if cache.slot(VRAM, e) < 0 <= cache.slot(RAM, e)]
            read = self._acquire(chosen)
            tally.vram_hits += len(chosen) - len(in_ram) - read
            tally.ram_hits += len(in_ram)
            tally.disk_hits += read
            tally.decode_disk_bytes += read * self._shape.expert_bytes[layer]
            for expert in in_ram:
                cache.admit(VRAM, expert)
            cache.touch(chosen)
            self._release(chosen)

    def _sweep(self, sweep: Sweep) -> None:
        self._cache.seed([self._numbering.to_cache(experts) for experts in sweep.recent])
        first = sweep.layer * self._shape.per_layer
        size = min(self._shape.working_slots, LEAST_LEAD)
        chosen = [first + index for index, count in enumerate(sweep.counts) if count]
        absent = list(filter(self._is_absent, self._numbering.to_cache(chosen)))
        for start in range(0, len(absent), size):
            group = absent[start : start + size]
            read = self._acquire(group, passed=group[0] // self._shape.per_layer)
            self.tally.prompt_disk_bytes += read * self._shape.expert_bytes[sweep.layer]
            self._release(group)

    def _is_absent(self, expert: int) -> bool:
        return self._cache.slot(VRAM, expert) < 0 and self._cache.slot(RAM, expert) < 0

    def _acquire(self, experts: list[int], passed: int = -1) -> int:
        """Holds these experts, and returns how many had to be read."""
        cache = self._cache
        absent = list(filter(self._is_absent, experts))
        for expert in experts:
            cache.hold(expert)
        for expert in absent:
            cache.admit(RAM, expert, passed)
        for expert in self._numbering.to_model(absent):
            self.misses[expert] += 1
        return len(absent)

    def _release(self, experts: list[int]) -> None:
        for expert in experts:
            self._cache.release(expert)

    def _warm(self) -> None:
        cache = self._cache
        busy = True
        while busy:
            self._acquire(loaded := cache.worth_loading(MOVING_EXPERTS))
            self._release(loaded)
            busy = bool(cache.start_moves(BACKGROUND_BYTES, BACKGROUND_BYTES) or loaded)
            cache.finish_moves()
        self.misses = [0] * len(self.misses)
