"""Streams a prefill's experts through two staging buffers in groups, past the VRAM cache."""

from __future__ import annotations

from collections.abc import Callable

from moe_engine._native import SECTOR
from moe_engine.arithmetic import round_up
from moe_engine.backends.cuda.driver import Gpu
from moe_engine.backends.cuda.expert_link import ExpertLink
from moe_engine.experts.host import HostExperts
from moe_engine.experts.layout import GROUP_EXPERTS, STREAMED_EXPERTS
from moe_engine.memory.scratch import Scratch

GROUPS_HELD = STREAMED_EXPERTS // GROUP_EXPERTS  # one is copied while the others are read

Parts = list[list[int]]  # the addresses of a group's gate, up and down matrices, then biases


def group_experts(counts: list[int], size: int, most_pairs: int) -> list[list[int]]:
    """The experts that have pairs, in order, cut into groups that fit the buffers."""
    groups: list[list[int]] = []
    pairs = 0
    for expert, count in enumerate(counts):
        if not count:
            continue
        if not groups or len(groups[-1]) == size or pairs + count > most_pairs:
            groups.append([])
            pairs = 0
        groups[-1].append(expert)
        pairs += count
    return groups


class ExpertStream:
    def __init__(self, gpu: Gpu, host: HostExperts, link: ExpertLink) -> None:
        self._gpu = gpu
        self._host = host
        self._link = link
        self._copier = gpu.new_copy_stream()
        self._copied = gpu.new_event(), gpu.new_event()  # for each staging buffer
        self._computed = gpu.new_event(), gpu.new_event()

    def take_staging(self, scratch: Scratch) -> list[int]:
        """Takes the two staging buffers. Taking scratch may evict experts, so take all of it before
        any expert is held."""
        nbytes = self._host.layout.staging_bytes
        return [scratch.take(nbytes), scratch.take(nbytes)]

    def run(
        self,
        layer: int,
        groups: list[list[int]],
        staging: list[int],
        prepare: Callable[[], None],
        compute: Callable[[list[int], Parts], None],
    ) -> None:
        """Brings each group to the GPU and calls `compute` for it. Calls `prepare` once PCIe is
        busy, and before any expert is released. No kernel may still use `staging`."""
        gpu = self._gpu
        store = self._host.store
        layout = self._host.layout
        ids = [[layer * layout.per_layer + expert for expert in group] for group in groups]
        if self._link.vram_reader:  # the others go from the disk to the staging buffers
            ids = [list(filter(store.cached, experts)) for experts in ids]
        held: list[list[int]] = []

        def acquire(index: int) -> None:
            if index < len(groups):
                store.acquire(ids[index])
                held.append(ids[index])

        try:
            for index in range(GROUPS_HELD):
                acquire(index)
            if not groups:
                prepare()
            for index, group in enumerate(groups):
                turn = index % 2
                gpu.wait(self._copier, self._computed[turn])
                parts = self._stage(layer, group, ids[index], staging[turn], turn)
                gpu.record(self._copier, self._copied[turn])
                if index == 0:
                    prepare()
                gpu.wait(gpu.stream, self._copied[turn])
                compute(group, parts)
                gpu.record(gpu.stream, self._computed[turn])
                if index:
                    gpu.await_event(self._copied[1 - turn])
                    store.release(held.pop(0))
                    acquire(index - 1 + GROUPS_HELD)
        finally:
            gpu.synchronize(self._copier)
            for experts in held:
                store.release(experts)

    def _stage(
        self, layer: int, group: list[int], held: list[int], staging: int, turn: int
    ) -> Parts:
        """Puts a group's experts in VRAM and returns their addresses. It copies those that are in
        RAM alone, and reads those that are not held."""
        layout = self._host.layout
        link = self._link
        experts = layout.layers[layer]
        first = layer * layout.per_layer
        located = dict(zip(held, self._host.store.locate(held), strict=True))
        parts: Parts = [[] for _ in experts.parts]
        reads = []
        for expert in group:
            if first + expert in located:
                location = located[first + expert]
                in_vram = location.in_vram
                slot = location.slot
                offsets = location.offsets
                if not in_vram:
                    link.copy(self._copier, (staging, slot, experts.slot_bytes))
            else:
                in_vram = False
                offsets = []
                for offset, at, nbytes in experts.places(expert):
                    lead = offset % SECTOR
                    reads.append(
                        (staging + at - lead, offset - lead, round_up(lead + nbytes, SECTOR))
                    )
                    offsets.append(at)
            if not in_vram:
                slot = staging
                staging += experts.slot_bytes
            for addresses, offset in zip(parts, offsets, strict=True):
                addresses.append(slot + offset)
        if reads and link.vram_reader:
            self._gpu.await_event(self._computed[turn])
            link.vram_reader.read(reads)
        return parts
