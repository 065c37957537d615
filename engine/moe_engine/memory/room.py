"""Makes room in an arena, by taking memory back from those that can do without it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from moe_engine.memory.arena import Arena


class Reclaimer(Protocol):
    def reclaim(self, device: Arena, nbytes: int) -> None:
        """Gives up memory in `device`, so that `nbytes` may become available there."""


class Room:
    """Asks its reclaimers in order. The scheduler's are:

    1. drafts, and 2. prefill scratch, which hold nothing between steps and always go whole;
    3. the image encoder's weights, which go before any expert unless an image is on its way;
    4. idle checkpoints, which go only for what the experts' slots cannot cover.

    The experts go last: the arena takes their slots when the memory is allocated.
    """

    def __init__(self, reclaimers: Sequence[Reclaimer]) -> None:
        self._reclaimers = reclaimers

    def make_room(self, device: Arena, nbytes: int = 0, sparing: Reclaimer | None = None) -> None:
        """Makes `nbytes` available in `device`, or as much as can be. With none, only drafts and
        scratch go. Call it between steps, never inside one: kernels use the memory that it frees.
        """
        for reclaimer in self._reclaimers:
            if reclaimer is not sparing:
                reclaimer.reclaim(device, nbytes)
