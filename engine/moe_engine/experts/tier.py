"""One tier's expert slots, in segments, so that it can grow and shrink while serving."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from moe_engine import _native
from moe_engine.experts.layout import Pool
from moe_engine.memory.base import MIB, Block, Memory

SEGMENT_BYTES = 48 * MIB  # at most


class ExpertTier:
    """Grows and shrinks a tier, and keeps its pools about equally full. `settle` finishes whatever
    is using the slots."""

    def __init__(
        self,
        store: _native.ExpertStore,
        tier: _native.Tier,
        pools: Sequence[Pool],
        memory: Memory,
        cap: int | None,
        settle: Callable[[], None] = lambda: None,
    ) -> None:
        self._store = store
        self._tier = tier
        self._pools = pools
        self._memory = memory
        self.cap = cap
        self._settle = settle
        self._segments: list[list[tuple[Block, int]]] = [[] for _ in pools]
        self._slots = [0] * len(pools)
        in_ram = tier == _native.Tier.RAM
        self._least = [pool.least_ram_slots if in_ram else 0 for pool in pools]
        self._segment_slots = [self._best_segment(pool) for pool in pools]
        self.nbytes = 0
        for index, slots in enumerate(self._least):
            if slots:
                self._add(index, slots)
        self.least_bytes = self.nbytes

    def shrink(self, nbytes: int) -> None:
        self._settle()
        while self.nbytes > self._capped(nbytes):
            spare = [i for i, slots in enumerate(self._slots) if slots > self._least[i]]
            if not spare:
                return
            index = max(spare, key=self._fullness)
            block, slots = self._segments[index].pop()
            self._slots[index] -= slots
            self._memory.copy(self._store.shrink(self._tier, index, self._slots[index]))
            self._memory.free(block)
            self.nbytes -= block.nbytes

    def grow(self, nbytes: int) -> None:
        self._settle()
        limit = self._capped(nbytes)
        growing = set(range(len(self._pools)))
        while growing:
            index = min(growing, key=self._fullness)
            pool = self._pools[index]
            slots = min(self._segment_slots[index], pool.experts - self._slots[index])
            while slots and self.nbytes + self._memory.rounded(slots * pool.slot_bytes) > limit:
                slots -= 1
            if slots:
                self._add(index, slots)
            if slots < self._segment_slots[index]:
                growing.remove(index)

    def _capped(self, nbytes: int) -> int:
        return nbytes if self.cap is None else min(nbytes, self.cap)

    def _fullness(self, index: int) -> tuple[bool, float]:
        pool = self._pools[index]
        return pool.comes_last, self._slots[index] / pool.experts

    def _best_segment(self, pool: Pool) -> int:
        """The number of slots that loses least to the allocator's rounding."""
        most = max(1, min(SEGMENT_BYTES // pool.slot_bytes, pool.experts // 16))
        counts = range(most, most // 3, -1)
        return min(counts, key=lambda n: self._memory.rounded(n * pool.slot_bytes) / n)

    def _add(self, index: int, slots: int) -> None:
        size = self._pools[index].slot_bytes
        block = self._memory.allocate(slots * size)
        places = [
            (block.address + i * size, block.gpu_address + i * size if block.gpu_address else 0)
            for i in range(slots)
        ]
        self._store.grow(self._tier, index, places)
        self._segments[index].append((block, slots))
        self._slots[index] += slots
        self.nbytes += block.nbytes
