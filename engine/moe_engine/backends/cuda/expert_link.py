"""The GPU's connection to the expert service, and the copies between tiers that run beside it."""

from __future__ import annotations

from typing import Any

from moe_engine import _native
from moe_engine.backends.cuda import card_traits
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.backends.cuda.memory import allocate_mapped
from moe_engine.errors import GpuFault
from moe_engine.experts.host import HostExperts
from moe_engine.host.cores import leaves_a_cpu
from moe_engine.memory.arena import Arena
from moe_engine.memory.base import Copy
from moe_engine.model_file.gds import VramReader
from moe_engine.protocol import EngineSettings

TIMEOUT_SECONDS = 30  # that either side waits for the other within a layer
WATCHDOG_TIMEOUT_SECONDS = 5  # for the GPU, where a display's watchdog allows a kernel about 7
# Of a step's time. More would delay the uploads that the step is waiting for.
BACKGROUND_PCIE_SHARE = 0.5
# A step's uploads count this many times against that share, since a promotion that gets in their
# way costs more than the misses that it saves. On an H200, 2 and 3 decode 2% faster than 1.
UPLOAD_WEIGHT = 2
IDLE_MOVE_BYTES = 64 << 20


class ExpertLink:
    def __init__(
        self,
        launch: Launcher,
        host: HostExperts,
        vram: Arena,
        ram: Arena,
        settings: EngineSettings,
        vram_reader: VramReader | None = None,
    ) -> None:
        self.vram_reader = vram_reader
        self.reads_ahead = not vram_reader  # into RAM, which that reader's reads pass by
        self._launch = launch
        self._gpu = launch.gpu
        self._host = host
        layout = host.layout
        mailbox = allocate_mapped(ram, _native.mailbox_bytes(layout.layers[0].up.width))
        self.mailbox = mailbox.gpu_address
        self.state = vram.allocate("CUDA", _native.LINK_BYTES).address
        vram.memory.zero(self.state, _native.LINK_BYTES)
        patience = WATCHDOG_TIMEOUT_SECONDS if self._gpu.has_watchdog else TIMEOUT_SECONDS
        self.timeout_ns = int(patience * 1e9)
        self._holds_launches = card_traits.holds_launches()
        self.service = _native.ExpertService(
            host.cpu, host.store, host.compute, mailbox.address, layout.used, -1.0, TIMEOUT_SECONDS
        )
        self._tuned: object = None
        self.tune(settings)
        self._upward = self._gpu.new_copy_stream()
        self._downward = self._gpu.new_copy_stream()
        self._streams = self._upward, self._downward
        self._early = self._gpu.new_copy_stream()
        self._is_copier = False  # of this step's early uploads
        self._moving = False
        self._uploaded_bytes = 0
        self.promotions = 0

    def tune(self, settings: EngineSettings) -> None:
        """Takes new settings. A change also forgets the rates that were measured before it."""
        self.upload_share = settings.upload_share
        self.bus_ns_per_byte = 1e9 / settings.bus_limit if settings.bus_limit else 0.0
        # Their copier spins, and cannot also wait for a launch.
        can_copy = leaves_a_cpu(self._host.threads) and not self._holds_launches
        self.uploads_early = can_copy and settings.upload_share is None
        if (tuned := (settings.upload_share, settings.bus_limit, settings.threads)) != self._tuned:
            # In a dense model an upload would evict what the same step needs again.
            unset = 0.0 if self._host.layout.dense else -1.0
            self.service.split.restart(
                unset if settings.upload_share is None else settings.upload_share
            )
            self._tuned = tuned

    def begin_step(self, rows: int, layers: int) -> None:
        """Has the service answer a step with this many layers of experts."""
        self._is_copier = self.service.begin(rows, layers, self.uploads_early)

    def finish_step(self) -> None:
        """Waits for the decode step that was launched. Raises ReadError or GpuFault."""
        gpu = self._gpu
        try:
            # The service only watches memory, so it would wait in vain for a launch that the driver
            # keeps back. A query sends one off, but only a wait is sure to send all of a graph.
            if self._holds_launches:
                gpu.synchronize(gpu.stream)  # which keeps a core busy
            else:
                gpu.is_idle(gpu.stream)
            while self._is_copier and (copy := self.service.await_copy()):
                self.copy(self._early, copy)
                gpu.synchronize(self._early)
        finally:
            self._await_service()

    def plan_moves(self, step_seconds: float) -> list[tuple[bool, Copy]]:
        """Chooses the promotions and write-backs that fit beside a step of about this length."""
        if self._moving and not all(self._gpu.is_idle(stream) for stream in self._streams):
            return []
        budget = BACKGROUND_PCIE_SHARE * step_seconds * self.service.split.bus_rate
        uploaded = self.service.bus_bytes + self.service.early.nbytes - self._uploaded_bytes
        self._uploaded_bytes += uploaded
        return self._plan(budget - UPLOAD_WEIGHT * uploaded, budget)

    def start_moves(self, moves: list[tuple[bool, Copy]]) -> None:
        for downwards, copy in moves:
            if downwards:
                self.copy(self._downward, copy, downwards=True)
            else:
                self.copy(self._upward, copy)
                self.promotions += 1

    def copy(self, stream: Any, copy: Copy, downwards: bool = False) -> None:
        if self.bus_ns_per_byte:
            duration = int(copy[2] * self.bus_ns_per_byte)
            self._launch("pace_copy", (1,), 1, self.state, downwards, duration, stream=stream)
        self._gpu.copy(stream, *copy)

    def warm(self) -> bool:
        self.settle()
        pools = self._host.layout.pools  # which share the bytes by their numbers of experts
        one_each = max(p.slot_bytes // p.experts + 1 for p in pools) * sum(p.experts for p in pools)
        nbytes = max(IDLE_MOVE_BYTES, one_each)
        self.start_moves(moves := self._plan(nbytes, nbytes))
        self.settle()
        return bool(moves)

    def settle(self) -> None:
        """Waits for the moves in flight."""
        if self._moving:
            for stream in self._streams:
                self._gpu.synchronize(stream)
            self._host.cache.finish_moves()
            self._moving = False

    def _await_service(self) -> None:
        try:
            self.service.finish()
        except _native.StallError as error:
            watched = f"; its display's watchdog lets it wait {WATCHDOG_TIMEOUT_SECONDS} s"
            raise GpuFault(f"{error}{watched if self._gpu.has_watchdog else ''}") from None
        finally:
            self._gpu.synchronize(self._gpu.stream)

    def _plan(self, bytes_up: float, bytes_down: float) -> list[tuple[bool, Copy]]:
        self._host.cache.finish_moves()
        moves: list[tuple[bool, Copy]] = self._host.store.start_moves(bytes_up, bytes_down)
        self._moving = bool(moves)
        return moves
