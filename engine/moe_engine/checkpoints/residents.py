"""The memory tiers: which checkpoints stay in VRAM and RAM, within their budgets."""

from __future__ import annotations

import time
from collections.abc import Collection

from moe_engine.checkpoints.archive import Archive
from moe_engine.checkpoints.blobs import Blob, Tier, discard_unused
from moe_engine.checkpoints.policy import is_likely, worth_in_memory
from moe_engine.checkpoints.tree import Checkpoint, PrefixTree
from moe_engine.memory.arena import OutOfMemory

MOST_CHECKPOINTS = 128


class Residents:
    """Only blobs that no running sequence reads count against a budget. `protected` checkpoints
    leave last, and only to keep a budget or to let a sequence run."""

    def __init__(
        self, tree: PrefixTree, device: Tier, ram: Tier, budget: int, archive: Archive | None
    ) -> None:
        self.device, self.ram, self.budget = device, ram, budget
        self.protected: Collection[Checkpoint] = ()
        self._tree, self.archive = tree, archive

    def hold(self, checkpoint: Checkpoint) -> None:
        checkpoint.resident = True
        for blob in checkpoint.blobs:
            blob.resident += 1

    def let_go(self, checkpoint: Checkpoint) -> None:
        """It leaves the tree too, unless it is saved."""
        if checkpoint.resident:
            checkpoint.resident = False
            for blob in checkpoint.blobs:
                blob.resident -= 1
            discard_unused(checkpoint.blobs)
            if not checkpoint.saved:
                self._tree.remove(checkpoint)

    def fit(self) -> None:
        """Keeps RAM's budget. Snapshots that only an edit or a retry would use get half of it at
        most, since experts have whatever stays unused."""
        if self.ram.idle_bytes + sum(block.nbytes for block in self.ram.spares) > self.budget:
            self.ram.free_spares()
        while self.ram.idle_bytes > self.budget or len(self._all()) > MOST_CHECKPOINTS:
            if not self._evict(self._all()):
                break
        while True:
            unlikely = [c for c in self._all() if c.state and not is_likely(c)]
            if sum(c.state.nbytes for c in unlikely if c.state) <= self.budget // 2:
                return
            self._evict(unlikely)

    def make_ram_room(self, nbytes: int) -> bool:
        """Within the budget, for something that is worth less than the protected checkpoints."""
        while self.ram.idle_bytes + nbytes > self.budget:
            spare = [c for c in self._all() if c not in self.protected and self._uses(c, self.ram)]
            if nbytes > self.budget or not self._evict(spare):
                return False
        return True

    def reclaim(self, tier: Tier, nbytes: int) -> None:
        """Until the tier's arena could give this much, or nothing idle is left in it."""
        if nbytes > tier.arena.available_bytes:
            tier.free_spares()
        while (lacking := nbytes - tier.arena.available_bytes) > 0 and (idle := tier.idle_bytes):
            if tier is not self.ram:
                self.leave_vram(max(idle - lacking, 0))
            elif not self._evict([c for c in self._all() if self._uses(c, tier)]):
                return

    def leave_vram(self, allowance: int) -> None:
        """Moves idle blobs to RAM, those of the least recent checkpoints first."""
        device, ram = self.device, self.ram
        while device is not ram and (excess := device.idle_bytes - allowance) > 0:
            leaving = self._oldest_in_vram(excess)
            if ram.idle_bytes + sum(blob.nbytes for blob in leaving) <= self.budget:
                try:
                    return self.move(leaving, ram)
                except OutOfMemory:
                    pass
            if not self._evict(self._all()):
                return

    def move(self, blobs: list[Blob], tier: Tier) -> None:
        """Those that got a place have moved, even if it raises OutOfMemory."""
        places = []
        try:
            for blob in blobs:
                places.append((blob, tier.take(blob)))
        finally:
            copies = [(block.address, blob.address, blob.nbytes) for blob, block in places]
            self.device.arena.memory.copy(copies)
            for blob, block in places:
                tier.adopt(blob, block)

    def _oldest_in_vram(self, nbytes: int) -> list[Blob]:
        recent_first = sorted(self._all(), key=lambda c: (-c.used_at, -c.length))
        ranked = list(dict.fromkeys(blob for c in recent_first for blob in c.blobs))
        leaving = []
        while nbytes > 0 and ranked:
            if (blob := ranked.pop()).tier is self.device and not blob.readers:
                leaving.append(blob)
                nbytes -= blob.nbytes
        return leaving

    def _evict(self, candidates: list[Checkpoint]) -> bool:
        """The least valuable of them goes: to disk if it is likely to be wanted."""
        if not candidates:
            return False
        now, archive = time.time(), self.archive
        victim = min(candidates, key=lambda c: (c in self.protected, worth_in_memory(c, now)))
        if archive and not victim.saved:
            wanted = is_likely(victim) or victim in self.protected
            if victim is archive.writing or (wanted and archive.begin(victim, self.protected)):
                archive.finish()
        self.let_go(victim)
        return True

    def _all(self) -> list[Checkpoint]:
        return [checkpoint for checkpoint in self._tree if checkpoint.resident]

    def _uses(self, checkpoint: Checkpoint, tier: Tier) -> bool:
        return any(b.tier is tier and not b.readers for b in reversed(checkpoint.blobs))
