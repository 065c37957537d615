"""A prompt's experts. They stream through two staging buffers in groups, past the VRAM cache."""

from __future__ import annotations

from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from moe_engine.experts.host import HostExperts
from moe_engine.experts.layout import STREAMED_EXPERTS, LayerExperts
from moe_engine.memory.base import Memory
from moe_engine.memory.scratch import Scratch
from moe_engine.ops.cuda.launcher import Launcher
from moe_engine.ops.cuda.link import Link
from moe_engine.ops.cuda.matmul import GEMM_PRODUCTS, Product, empty_halves, gemm, to_halves
from moe_engine.ops.tensors import Routing, Tensor

GROUP_EXPERTS = GEMM_PRODUCTS // 2  # gate and up share a launch
GROUPS_HELD = STREAMED_EXPERTS // GROUP_EXPERTS  # one is copied while the others are read
LEAST_GROUP_PAIRS = 1024


def group_experts(counts: list[int], most_pairs: int) -> list[list[int]]:
    """The experts that have pairs, in order, cut into groups that fit the buffers."""
    groups: list[list[int]] = []
    pairs = 0
    for expert, count in enumerate(counts):
        if not count:
            continue
        if not groups or len(groups[-1]) == GROUP_EXPERTS or pairs + count > most_pairs:
            groups.append([])
            pairs = 0
        groups[-1].append(expert)
        pairs += count
    return groups


class ExpertStream:
    """A row's experts are added in ascending order, however the groups fall."""

    def __init__(
        self, launch: Launcher, memory: Memory, scratch: Scratch, host: HostExperts, link: Link
    ) -> None:
        self._launch, self._gpu = launch, launch.gpu
        self._memory, self._scratch, self._host, self._link = memory, scratch, host, link
        self._copier = self._gpu.new_stream()
        self._copied = self._gpu.new_event(), self._gpu.new_event()  # for each staging buffer
        self._computed = self._gpu.new_event(), self._gpu.new_event()

    def add(self, total: Tensor, u: Tensor, routing: Routing, scale: float) -> None:
        gpu, layout, store = self._gpu, self._host.layout, self._host.store
        shapes = layout.layers[routing.layer]
        # This read also waits for the kernels that last used the scratch taken below.
        chosen = self._memory.read(routing.experts, np.int32, u.rows, layout.used)
        counts = np.bincount(chosen.ravel(), minlength=layout.per_layer).tolist()
        starts = [0, *accumulate(counts)]
        most_pairs = max(u.rows, LEAST_GROUP_PAIRS)
        groups = group_experts(counts, most_pairs)
        ids = [[routing.layer * layout.per_layer + e for e in group] for group in groups]

        # Taking scratch may evict experts, so all of it is taken before any is held.
        staging = [self._scratch.take(GROUP_EXPERTS * shapes.slot_bytes) for _ in range(2)]
        work = _GroupWork(self._launch, self._scratch, total, most_pairs, shapes, layout.used)
        held: list[list[int]] = []

        def acquire(index: int) -> None:
            if index < len(groups):
                store.acquire(ids[index])
                held.append(ids[index])

        try:
            for index in range(GROUPS_HELD):
                acquire(index)
            for index, group in enumerate(groups):
                turn = index % 2
                gpu.wait(self._copier, self._computed[turn])
                parts = self._stage(ids[index], staging[turn], shapes.slot_bytes)
                gpu.record(self._copier, self._copied[turn])
                if index == 0:  # with the bus already busy
                    work.prepare(self._memory, u, chosen)
                gpu.wait(gpu.stream, self._copied[turn])
                work.run(
                    parts, [*(starts[e] for e in group), starts[group[-1] + 1]], routing, scale
                )
                gpu.record(gpu.stream, self._computed[turn])
                if index:
                    gpu.await_event(self._copied[1 - turn])
                    store.release(held.pop(0))
                    acquire(index - 1 + GROUPS_HELD)
            self._host.seed(routing.layer, chosen)
        finally:
            gpu.synchronize(self._copier)
            for experts in held:
                store.release(experts)

    def _stage(self, experts: list[int], staging: int, slot_bytes: int) -> list[list[int]]:
        """Copies those that are not in VRAM. Gives the addresses of the gate, up and down parts."""
        parts: list[list[int]] = [[], [], []]
        for in_vram, slot, *offsets in self._host.store.locate(experts):
            if not in_vram:
                self._link.copy(self._copier, (staging, slot, slot_bytes))
                slot, staging = staging, staging + slot_bytes
            for addresses, offset in zip(parts, offsets, strict=True):
                addresses.append(slot + offset)
        return parts


class _GroupWork:
    """The buffers and kernels that take one group's pairs, sorted by expert, into the residual."""

    def __init__(
        self,
        launch: Launcher,
        scratch: Scratch,
        total: Tensor,
        most_pairs: int,
        shapes: LayerExperts,
        used: int,
    ) -> None:
        self._launch, self._total, self._used = launch, total, used
        self._formats = [part.format.id for part in shapes.parts]
        self._rows = scratch.take(8 * total.rows * used)  # of u, for each place
        self._places = self._rows + 4 * total.rows * used  # of each pair
        self._u = empty_halves(scratch, total.rows, total.width)
        self._gate, self._up, self._down = (
            Tensor(scratch.take(4 * most_pairs * part.rows), most_pairs, part.rows)
            for part in shapes.parts
        )
        self._middle = empty_halves(scratch, most_pairs, shapes.up.rows)

    def prepare(self, memory: Memory, u: Tensor, chosen: NDArray[np.int32]) -> None:
        order = chosen.ravel().astype(np.int16).argsort(kind="stable")
        tables = np.empty((2, chosen.size), np.int32)
        tables[0], tables[1, order] = order // self._used, np.arange(chosen.size)
        memory.write(self._rows, tables)
        to_halves(self._launch, self._u, u)

    def run(
        self, parts: list[list[int]], starts: list[int], routing: Routing, scale: float
    ) -> None:
        launch, total, first, end = self._launch, self._total, starts[0], starts[-1]
        gate, up, down = (
            [
                Product(weights, out.address, format, out.width, a - first, b - first)
                for weights, (a, b) in zip(addresses, pairwise(starts), strict=True)
            ]
            for addresses, format, out in zip(
                parts, self._formats, (self._gate, self._up, self._down), strict=True
            )
        )
        gemm(launch, self._u, gate + up, gather=self._rows + 4 * first)
        to_halves(launch, self._middle, self._up.slice(0, end - first), self._gate.address)
        gemm(launch, self._middle, down)
        results = total.address, self._down.address, routing.weights, float(scale)
        launch(
            "add_group",
            (total.rows,),
            128,
            *results,
            total.width,
            self._used,
            self._places,
            first,
            end,
        )
