"""Has the disk read the image encoder's weights while the gateway decodes a picture, and takes
their memory back when no image needs it."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import suppress

from moe_engine.backends.loader import Engine
from moe_engine.memory.arena import OutOfMemory
from moe_engine.scheduler.states import Running, Waiting

PATIENCE_SECONDS = 5.0  # for an announced image, which may be refused or need no encoding


class HeadStart:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._is_announced = False
        self._due: float | None = None  # until when the weights wait for that image

    def announce(self) -> None:
        """Moves no memory, so it may be called in the middle of a step."""
        self._is_announced = True

    def end(self) -> None:
        """Waits no longer for the image."""
        if self._due is not None:
            self._due = -math.inf

    def work(self, running: Sequence[Running], waiting: Sequence[Waiting]) -> bool:
        """Call it between steps, before admission. True if it has freed RAM."""
        encoder = self._engine.image_encoder
        if not encoder:
            return False
        ram = self._engine.ram
        now = time.monotonic()
        is_announced, self._is_announced = self._is_announced, False
        if ram.ceiling is not None or any(not each.request.images for each in waiting):
            self.end()  # the system is short of RAM, or a request may need it to start
        elif is_announced and not waiting and not self._prefills(running):
            with suppress(OutOfMemory):  # the image itself may evict checkpoints; a guess may not
                encoder.read_ahead(encoder.is_worth_keeping(following=0, other_bytes=0))
                self._due = now + PATIENCE_SECONDS
        if self._due is not None and now < self._due:
            return False
        is_overdue = self._due is not None and any(each.images.is_waiting for each in running)
        self._due = None
        free_bytes = ram.free_bytes
        if is_overdue or not any(each.images.has_asked for each in running):
            encoder.give_way()
        return ram.free_bytes > free_bytes

    def _prefills(self, running: Sequence[Running]) -> bool:
        """Whether a prefill wants the disk and the RAM."""
        runner = self._engine.runner
        return any(each.needs_prefill(runner) and not each.images.is_waiting for each in running)
