"""Spreads the writing of checkpoints over the scheduler's spare moments."""

from __future__ import annotations

import math
import time

from moe_engine.checkpoints.archive import Archive
from moe_engine.checkpoints.cache import PromptCache
from moe_engine.checkpoints.policy import last_saves, save_at
from moe_engine.checkpoints.tree import Checkpoint

# While requests run, a save begins only when it is this late, and then copies one buffer at a time.
OVERDUE_SECONDS = 20
BUSY_GAP_SECONDS = 0.25
IDLE_WAIT_SECONDS = 0.002  # for the disk, before commands are looked at again
STOP_SECONDS = 12


class Saver:
    def __init__(self, cache: PromptCache) -> None:
        self._cache = cache
        self._tried: set[Checkpoint] = set()  # once each, or two could evict each other for ever
        self._seen = -1
        self._next: Checkpoint | None = None
        self._due = math.inf
        self._copied_at = 0.0

    @property
    def _archive(self) -> Archive | None:
        return self._cache.archive

    def seconds_until_work(self) -> float:
        """If no request comes."""
        if self._archive and self._archive.writing:
            return 0
        return max(self._due_at() - time.time(), 0)

    def work(self, idle: bool) -> None:
        if not (archive := self._archive):
            return
        now = time.time()
        if archive.writing:
            if idle or abs(now - self._copied_at) > BUSY_GAP_SECONDS:
                archive.advance(IDLE_WAIT_SECONDS if idle else 0)
                self._copied_at, self._seen = now, -1
                if archive.paused_until > now:
                    self._tried.clear()
        elif now >= self._due_at() + (0 if idle else OVERDUE_SECONDS):
            checkpoint, self._seen = self._next, -1
            assert checkpoint
            if checkpoint.resident:
                self._tried.add(checkpoint)
                archive.begin(checkpoint, self._cache.residents.protected)

    def close(self) -> None:
        """Saves what a restart would want, for as long as a stop may take."""
        if not (archive := self._archive):
            return
        end, kept = time.monotonic() + STOP_SECONDS, []
        archive.paused_until = 0
        for checkpoint in last_saves(list(self._cache.tree)):
            kept.append(checkpoint)
            if time.monotonic() < end and archive.begin(checkpoint, kept):
                while archive.writing and time.monotonic() < end:
                    archive.advance(1)
        archive.close()

    def _due_at(self) -> float:
        if not self._archive or not self._archive.is_open:
            return math.inf
        if self._seen != self._cache.changes:
            self._seen = self._cache.changes
            self._tried = {checkpoint for checkpoint in self._tried if checkpoint.resident}
            waiting = [c for c in self._cache.tree if c.resident and c not in self._tried]
            self._next = min(waiting, key=save_at, default=None)
            self._due = save_at(self._next) if self._next else math.inf
        return max(self._due, self._archive.paused_until)
