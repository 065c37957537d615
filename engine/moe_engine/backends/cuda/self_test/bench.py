"""A back end's ops without a model: small random experts, and ways to move arrays in and out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from moe_engine import _native
from moe_engine.backends.cpu.ops import CpuOps
from moe_engine.backends.cuda.driver import CudaError
from moe_engine.backends.cuda.expert_link import ExpertLink
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.backends.cuda.memory import DeviceMemory, PinnedMemory
from moe_engine.backends.cuda.ops import CudaOps
from moe_engine.backends.cuda.sampler import DrawPacker, launch_sampler, take_workspace
from moe_engine.backends.cuda.self_test.arrays import Arrays
from moe_engine.backends.cuda.self_test.random_weights import RandomWeights
from moe_engine.experts.host import HostExperts
from moe_engine.experts.layout import ExpertLayout
from moe_engine.experts.learning import LearnedSuite
from moe_engine.memory.arena import Arena, Refused
from moe_engine.memory.base import MIB, Block, Memory
from moe_engine.memory.host import HostMemory
from moe_engine.memory.scratch import Scratch
from moe_engine.model_file.formats import Format
from moe_engine.model_file.reader import Disk
from moe_engine.ops.base import Ops
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import KvFormat, Matrix, Tensor
from moe_engine.protocol import EngineSettings
from moe_engine.sampling.sampler import Draw, Logits, sample

SCRATCH_BYTES = 8 * MIB
# Half of the misses are uploaded, so that a step uses the results of both devices.
SETTINGS = EngineSettings(model_path="", upload_share=0.5, threads=2)


class Bench(Arrays):
    """The CPU's bench. Each check gets the same random numbers on both benches."""

    def __init__(self, ops: Ops, weights: RandomWeights) -> None:
        super().__init__(ops)
        self._weights = weights
        self.rng = np.random.default_rng(0)

    def normal(self, rows: int, width: int, deviation: float = 1.0) -> Tensor:
        return self.tensor(self.rng.normal(0, deviation, (rows, width)))

    def matrix(self, format: Format, rows: int, width: int) -> Matrix:
        blocks = self._weights.matrix(self.rng, format, rows, width)
        return Matrix(format, rows, width, self.place(blocks))

    def add_experts(self, total: Tensor, u: Tensor, logits: Tensor, layer: int) -> None:
        self.ops.add_experts(total, u, self.ops.route(u, logits, layer), 0.75)

    def sample(self, logits: Logits, draws: list[Draw]) -> list[int]:
        return list(map(sample, logits, draws))


class GpuBench(Bench):
    ops: CudaOps

    def __init__(self, ops: CudaOps, weights: RandomWeights, vram: Arena, link: ExpertLink) -> None:
        super().__init__(ops, weights)
        self._link = link
        self._draws = DrawPacker(vram)

    def add_experts(self, total: Tensor, u: Tensor, logits: Tensor, layer: int) -> None:
        """A decode step is a graph that talks to the expert service, as it is when serving."""
        add = super().add_experts
        if self.ops.phase is not Phase.DECODE:
            return add(total, u, logits, layer)
        gpu = self.ops.launch.gpu
        with self.ops.scratch.frozen():
            graph = gpu.capture(lambda: add(total, u, logits, layer))
        self._link.begin_step(u.rows, 1)
        try:
            gpu.replay(graph)
        finally:
            self._link.finish_step()  # until then the service reads the mailbox
        gpu.free_graph(graph)

    def sample(self, logits: Logits, draws: list[Draw]) -> list[int]:
        table = self.place(np.frombuffer(self._draws.pack(draws), np.uint8))
        tokens = self.ops.scratch.take(4 * len(draws))
        rows = self.tensor(logits)
        launch_sampler(self.ops, rows, take_workspace(self.ops, rows), table, tokens)
        return list(self.ops.memory.read(tokens, np.int32, len(draws)))


class _BorrowedVram(DeviceMemory):
    """VRAM that is all freed at the end."""

    blocks: frozenset[Block] = frozenset()

    def allocate(self, nbytes: int) -> Block:
        block = super().allocate(nbytes)
        self.blocks |= {block}
        return block

    def free(self, block: Block) -> None:
        self.blocks -= {block}
        super().free(block)


@contextlib.contextmanager
def benches(
    launch: Launcher, layout: ExpertLayout, kv: KvFormat, disk: Disk
) -> Iterator[tuple[Bench, GpuBench]]:
    """Yields the CPU's bench and the GPU's. They share their experts, and never read `disk`."""
    ram = Arena(HostMemory(), 1 << 40)
    borrowed = _BorrowedVram(launch.gpu)
    vram = Arena(borrowed, 1 << 40)
    pinned = PinnedMemory(launch.gpu)
    try:
        host = HostExperts(layout, disk, SETTINGS, 1, LearnedSuite(None, layout))
        weights = RandomWeights(host.cpu)
        _add_slots(host, _native.Tier.RAM, pinned)
        _add_slots(host, _native.Tier.VRAM, borrowed)
        _invent_experts(host, weights, pinned)
        link = ExpertLink(launch, host, vram, Arena(pinned, 1 << 40), SETTINGS)
        on_cpu = CpuOps(ram.memory, Scratch(ram, SCRATCH_BYTES), host, kv)
        on_gpu = CudaOps(launch, borrowed, Scratch(vram, SCRATCH_BYTES), host, link, kv, pinned)
        yield Bench(on_cpu, weights), GpuBench(on_gpu, weights, vram, link)
    finally:
        with contextlib.suppress(CudaError):  # after a kernel's fault, every call fails
            for block in borrowed.blocks:
                borrowed.free(block)
            pinned.close()


def _add_slots(host: HostExperts, tier: _native.Tier, memory: Memory) -> None:
    for index, pool in enumerate(host.layout.pools):
        block = memory.allocate(pool.experts * pool.slot_bytes)
        if not block.gpu_address:
            raise Refused("the GPU's driver pins no RAM")
        starts = range(0, pool.experts * pool.slot_bytes, pool.slot_bytes)
        host.store.grow(tier, index, [(block.address + i, block.gpu_address + i) for i in starts])


def _invent_experts(host: HostExperts, weights: RandomWeights, ram: Memory) -> None:
    rng = np.random.default_rng(0)
    layout = host.layout
    for expert in range(len(layout.layers) * layout.per_layer):
        host.cache.admit(_native.Tier.RAM, expert)
        (location,) = host.store.locate([expert])
        parts = layout.layers[expert // layout.per_layer].parts
        for part, offset in zip(parts, location.offsets, strict=True):
            blocks = weights.matrix(rng, part.format, part.rows, part.width)
            ram.write(location.slot + offset, blocks)
