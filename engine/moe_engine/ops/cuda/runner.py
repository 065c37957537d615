"""Decoding as one CUDA graph for each number of rows, sampling included."""

from __future__ import annotations

import time
from typing import Any

import msgspec
import numpy as np

from moe_engine.batch import Feed, build_tables, table_bytes
from moe_engine.embedding import Embeddings
from moe_engine.experts.host import HostExperts
from moe_engine.memory.arena import Arena
from moe_engine.memory.host import view
from moe_engine.models.base import Model
from moe_engine.ops.cuda.link import Link
from moe_engine.ops.cuda.memory import PinnedMemory
from moe_engine.ops.cuda.ops import CudaOps
from moe_engine.ops.cuda.sampler import DRAW, UNUSED_ROW, DrawPacker, launch_sampler
from moe_engine.ops.tensors import MAX_ROWS, Tensor, Tile
from moe_engine.planner import GPU_PACING, vram_limit
from moe_engine.protocol import EngineSettings, ExpertStats
from moe_engine.runner import Runner
from moe_engine.sampling import Draw
from moe_engine.sequences import pages_for


class GraphRunner(Runner):
    """A step's inputs go up in one copy: the draws, the embeddings, then the rows' tables."""

    short_prompt = 3 * MAX_ROWS
    pacing = GPU_PACING

    def __init__(
        self,
        model: Model,
        ops: CudaOps,
        vram: Arena,
        ram: Arena,
        experts: HostExperts,
        embeddings: Embeddings,
        link: Link,
        context: int,
    ) -> None:
        super().__init__(model, ops, vram, experts, embeddings)
        self._cuda, self._gpu, self._link, self._ram = ops, ops.launch.gpu, link, ram
        nbytes = MAX_ROWS * (DRAW.size + 4 * model.hidden + table_bytes(1, pages_for(context)))
        self._inputs = vram.allocate("scratch", nbytes).address
        self._staged = view(ram.allocate("runtime", nbytes).address, np.uint8, nbytes)
        self._tokens = ram.allocate("runtime", 4 * MAX_ROWS)
        self._draws = DrawPacker(vram)
        self._graphs: dict[int, tuple[Any, Tensor]] = {}
        self._step_seconds = 0.0

    def warm(self) -> bool:
        self._link.settle()
        return super().warm() | self._link.warm()

    def tune(self, settings: EngineSettings) -> None:
        self._link.settle()
        super().tune(settings)
        paced = self._link.bus_ns_per_byte
        self._link.tune(settings)
        while paced != self._link.bus_ns_per_byte and self._graphs:  # they hold the old pace
            self._gpu.free_graph(self._graphs.popitem()[1][0])

    def device_limit(self, asked: int | None) -> int:
        return vram_limit(asked, self._gpu.used_bytes() + self._gpu.free_bytes())

    def expert_stats(self) -> ExpertStats:
        service = self._link.service
        return msgspec.structs.replace(
            super().expert_stats(),
            uploads=service.uploads,
            bus_bytes=service.bus_bytes,
            bus_seconds=service.bus_seconds,
        )

    def close(self) -> None:
        self._link.settle()
        assert isinstance(self._ram.memory, PinnedMemory)
        self._ram.memory.close()
        self._gpu.close()

    def _embed(self, feeds: list[Feed]) -> tuple[Tensor, list[Tile]]:
        self._link.settle()  # a pass needs the RAM slots that moves hold
        return super()._embed(feeds)

    def _decode(self, feeds: list[Feed], draws: dict[int, Draw]) -> list[int]:
        start, gpu, link = time.perf_counter(), self._gpu, self._link
        tokens = [token for feed in feeds for token in feed.tokens]
        rows = len(tokens)
        x = Tensor(self._inputs + rows * DRAW.size, rows, self.model.hidden)
        tables, tiles = build_tables(feeds, x.slice(rows, 0).address, MAX_ROWS)
        packed = self._draws.pack([draws.get(row, UNUSED_ROW) for row in range(rows)])
        inputs = np.frombuffer(
            packed + self.embeddings.look_up(tokens).tobytes() + tables.tobytes(), np.uint8
        )
        self._staged[: len(inputs)] = inputs
        if rows not in self._graphs:
            self._graphs[rows] = self._capture(x, tiles)
        graph, self._logits = self._graphs[rows]

        moves = link.plan_moves(self._step_seconds)
        link.service.begin(rows, len(self.model.layers))
        gpu.copy(gpu.stream, self._inputs, self._staged.ctypes.data, len(inputs))
        gpu.replay(graph)
        link.start_moves(moves)
        try:
            link.service.finish()
        finally:
            gpu.synchronize(gpu.stream)
        self._step_seconds += 0.1 * (min(time.perf_counter() - start, 0.1) - self._step_seconds)
        drawn = view(self._tokens.address, np.int32, rows)
        return [int(drawn[row]) for row in draws]

    def _capture(self, x: Tensor, tiles: list[Tile]) -> tuple[Any, Tensor]:
        ops, logits = self._cuda, []

        def step() -> None:
            self.model.forward(ops, x, tiles)
            logits.append(self.model.logits(ops, x))
            launch_sampler(ops, logits[0], self._inputs, self._tokens.gpu_address)

        with ops.scratch.frozen(), ops.scratch:
            return self._gpu.capture(step), logits[0]
