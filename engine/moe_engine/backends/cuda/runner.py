"""Decoding as one CUDA graph for each number of rows, sampling included."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from moe_engine._native import DRAW_BYTES, MAX_ROWS, ReadError
from moe_engine.backends.cuda import card_traits
from moe_engine.backends.cuda.driver import CudaError
from moe_engine.backends.cuda.expert_link import ExpertLink
from moe_engine.backends.cuda.memory import PinnedMemory, allocate_mapped
from moe_engine.backends.cuda.ops import CudaOps
from moe_engine.backends.cuda.sampler import DrawPacker, launch_sampler, take_workspace
from moe_engine.experts.host import HostExperts
from moe_engine.memory.arena import Arena, Refused
from moe_engine.memory.base import Block, Copy
from moe_engine.memory.host import view
from moe_engine.models.base import Model
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import Tensor, Tile
from moe_engine.protocol import EngineSettings, ExpertStats
from moe_engine.runner.batch import Feed, build_tables, table_bytes
from moe_engine.runner.embedding import Embeddings
from moe_engine.runner.memory_plan import GPU_PACING, vram_headroom, vram_limit
from moe_engine.runner.ngram_rows import NgramRows
from moe_engine.runner.runner import Program, Rows, Runner
from moe_engine.runner.sequences import pages_for
from moe_engine.sampling.sampler import NO_DRAW, Draw

# Without tensor cores, attention over a whole tile of a long context would outlast a watchdog.
SHORT_KERNEL_PACING = replace(GPU_PACING, largest_chunk=8192, disk_factor=1, tile_rows=512)
LONG_NGRAM_WAIT_ROWS = 2048  # for fewer, timing their first reads would take much of the wait


class Graph(NamedTuple):
    handle: Any
    results: tuple[Tensor, ...]
    workspace: list[int]  # the sampler's


class GraphRunner(Runner):
    """Replays a graph for each decode step. The step's inputs go up in one copy: the draws, the
    embeddings, then the rows' tables."""

    prefill_by_decode_tokens = 3 * MAX_ROWS
    pacing = GPU_PACING

    def __init__(
        self,
        model: Model,
        ops: CudaOps,
        vram: Arena,
        ram: Arena,
        experts: HostExperts,
        embeddings: Embeddings,
        ngrams: NgramRows | None,
        link: ExpertLink,
        context: int,
        tokens: Block,
    ) -> None:
        super().__init__(model, ops, vram, experts, embeddings, ngrams)
        self._cuda = ops
        self._gpu = ops.launch.gpu
        if self._gpu.has_watchdog and not card_traits.has_tensor_cores(self._gpu.name):
            self.pacing = SHORT_KERNEL_PACING
        self._link = link
        self._ram = ram
        nbytes = MAX_ROWS * (DRAW_BYTES + 4 * model.hidden + table_bytes(1, pages_for(context)))
        self._inputs = vram.allocate("scratch", nbytes).address
        self._staging = ram.allocate("runtime", nbytes).address
        self._staged = view(self._staging, np.uint8, nbytes).data
        self._tokens = tokens  # in pinned RAM, where the sampler writes them
        self._drawn = view(self._tokens.address, np.int32, MAX_ROWS).data
        if ngrams:
            ngrams.pinned = allocate_mapped(ram, ngrams.delivery_bytes)
        self._draws = DrawPacker(vram)
        self._graphs: dict[tuple[Program, int], Graph] = {}
        self._workspace: list[int] = []
        self._drawn_early: list[tuple[Draw, int]] = []  # by row, of the last step
        self._step_seconds = 0.0

    def warm(self) -> bool:
        self._link.settle()
        return super().warm() | self._link.warm()

    def tune(self, settings: EngineSettings) -> None:
        self._link.settle()
        super().tune(settings)
        self.choose_headroom(settings.vram_limit)
        paced = self._link.bus_ns_per_byte
        self._link.tune(settings)
        while paced != self._link.bus_ns_per_byte and self._graphs:  # they hold the old pace
            self._gpu.free_graph(self._graphs.popitem()[1].handle)

    def device_limit(self, asked: int | None) -> int:
        gpu = self._gpu
        return vram_limit(asked, gpu.used_bytes() + gpu.free_bytes(), gpu.drives_display())

    def choose_headroom(self, asked: int | None) -> None:
        if not self._gpu.shares_ram:
            self.arena.memory.headroom = vram_headroom(asked, self._gpu.drives_display())

    def expert_stats(self) -> ExpertStats:
        service = self._link.service
        reader = self._link.vram_reader
        stats = super().expert_stats()
        return msgspec.structs.replace(
            stats,
            disk_bytes=stats.disk_bytes + (reader.bytes_read if reader else 0),
            disk_seconds=stats.disk_seconds + (reader.busy_seconds if reader else 0),
            uploads=service.uploads + service.early.right,
            promotions=self._link.promotions,
            bus_bytes=service.bus_bytes,
            bus_seconds=service.bus_seconds,
        )

    def close(self) -> None:
        super().close()
        if self.ngrams:
            with contextlib.suppress(ReadError):  # of a step that was given up
                self.ngrams.wait()  # it may be writing to pinned RAM
        self._link.settle()
        assert isinstance(self._ram.memory, PinnedMemory)
        self._ram.memory.close()
        self._gpu.close()

    def draw(self, row: int, draw: Draw) -> int:
        for early, token in self._drawn_early[row : row + 1]:
            if early.is_same(draw):
                return token
        self._stage(self._draws.pack([draw]))
        self._sample(self._results[0].slice(row, 1), self._workspace)
        self._gpu.synchronize(self._gpu.stream)
        return self._drawn[0]

    def _settle_moves(self) -> None:
        self._link.settle()

    def _begin_reading_ahead(self, rows: int) -> None:
        if not self._link.reads_ahead:
            return
        waiting = 0.0
        if self.ngrams and rows >= LONG_NGRAM_WAIT_ROWS and self.experts.some_on_disk:
            waiting = self.ngrams.seconds_until(rows)
        self.experts.begin_reading_ahead(rows, waiting)

    def _decode(
        self, program: Program, inputs: Rows, feeds: list[Feed], draws: dict[int, Draw]
    ) -> list[int]:
        start = time.perf_counter()
        link = self._link
        rows = sum(len(feed.tokens) for feed in feeds)
        x = Tensor(self._inputs + rows * DRAW_BYTES, *inputs.shape)
        tables, tiles = build_tables(feeds, x.slice(x.rows, 0).address, MAX_ROWS)
        likely = feeds[0].likely_draws
        by_row = [*likely, *(draws.get(row, NO_DRAW) for row in range(len(likely), rows))]
        packed = self._draws.pack(by_row)
        if (program, rows) not in self._graphs:
            self._graphs[program, rows] = self.arena.insist(
                lambda: self._capture(program, x, tiles)
            )
        graph, self._results, self._workspace = self._graphs[program, rows]

        whole = program == self._step  # a draft is too short for moves
        moves = link.plan_moves(self._step_seconds) if whole else []
        link.begin_step(rows, program.expert_layers)
        self._stage(packed + inputs.tobytes() + tables.tobytes())
        try:
            self._replay(graph, moves)
            link.finish_step()
        except Refused as error:  # the expert service has begun the step, and cannot leave it
            raise CudaError(f"{error} for a decode step") from None
        self._drawn_early = list(zip(likely, self._drawn, strict=False))
        if whole:
            self._step_seconds += 0.1 * (min(time.perf_counter() - start, 0.1) - self._step_seconds)
        return [self._drawn[row] for row in draws]

    def _replay(self, graph: Any, moves: list[tuple[bool, Copy]]) -> None:
        """Launches a step and the moves beside it. A graph's first launch may take memory."""
        try:
            self._gpu.replay(graph)
        except Refused:
            self._link.start_moves(moves)  # shrinking waits for them
            self.arena.insist(lambda: self._gpu.replay(graph))
        else:
            self._link.start_moves(moves)

    def _stage(self, inputs: bytes) -> None:
        self._staged[: len(inputs)] = inputs
        self._gpu.copy(self._gpu.stream, self._inputs, self._staging, len(inputs))

    def _sample(self, logits: Tensor, workspace: list[int]) -> None:
        launch_sampler(self._cuda, logits, workspace, self._inputs, self._tokens.gpu_address)

    def _capture(self, program: Program, x: Tensor, tiles: list[Tile]) -> Graph:
        ops = self._cuda
        results = list[Tensor]()
        workspace = list[int]()

        def step() -> None:
            results.extend(program.run(ops, x, tiles))
            workspace.extend(take_workspace(ops, results[0]))
            self._sample(results[0], workspace)

        ops.phase = Phase.DECODE
        with ops.scratch.frozen(), ops.scratch:
            return Graph(self._gpu.capture(step), tuple(results), workspace)
