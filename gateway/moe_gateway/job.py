"""One request at the engine, and the events that have come back for it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from moe_engine import protocol

JobEvent = protocol.Progress | protocol.Token | protocol.Finished


@dataclass
class Job:
    request: protocol.Generate
    events: asyncio.Queue[JobEvent] = field(default_factory=asyncio.Queue)
    finished: asyncio.Future[None] = field(default_factory=asyncio.Future)
    stage: Literal["queued", "reading", "decoding"] = "queued"
    watch: Callable[[JobEvent], None] | None = None  # is not held up by a slow client
    outlived_worker: bool = False

    def deliver(self, event: JobEvent) -> None:
        self.events.put_nowait(event)
        if self.watch:
            self.watch(event)
        if isinstance(event, protocol.Finished):
            self.finished.set_result(None)
        else:
            self.stage = "decoding" if isinstance(event, protocol.Token) else "reading"
