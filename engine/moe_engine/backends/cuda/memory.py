"""VRAM, and RAM that the GPU can reach."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from moe_engine.arithmetic import round_up
from moe_engine.backends.cuda.driver import Gpu
from moe_engine.memory import pressure
from moe_engine.memory.arena import Arena, Refused
from moe_engine.memory.base import MIB, Block, Copy, Memory
from moe_engine.memory.host import HostMemory

log = logging.getLogger(__name__)


class DeviceMemory(Memory):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def spare_bytes(self) -> int:
        if self._gpu.shares_ram:  # its driver counts the page cache as taken
            return pressure.spare_bytes()
        return self._gpu.free_bytes() - self.headroom

    def reach(self, block: Block) -> int:
        return block.gpu_address

    def reported_bytes(self) -> int | None:
        return self._gpu.reported_bytes()

    def rounded(self, nbytes: int) -> int:
        return round_up(nbytes, 2 * MIB)

    def allocate(self, nbytes: int) -> Block:
        nbytes = self.rounded(nbytes)
        address = self._gpu.allocate(nbytes)
        return Block(address, nbytes, address)

    def free(self, block: Block) -> None:
        self._gpu.synchronize(self._gpu.stream)
        self._gpu.free(block.address)

    def write(self, address: int, data: NDArray[Any]) -> None:
        data = np.ascontiguousarray(data)
        self._gpu.copy(self._gpu.stream, address, data.ctypes.data, data.nbytes)

    def read(self, address: int, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        out = np.empty(shape, dtype)
        self.copy([(out.ctypes.data, address, out.nbytes)])
        return out

    def zero(self, address: int, nbytes: int) -> None:
        self._gpu.zero(address, nbytes)

    def copy(self, copies: Iterable[Copy]) -> None:
        for copy in copies:
            self._gpu.copy(self._gpu.stream, *copy)
        self._gpu.synchronize(self._gpu.stream)


class PinnedMemory(HostMemory):
    """Our own pages, registered with the driver, so that sizes are exact.

    A driver may pin only so much, in WSL as little as 1 GB. Blocks past that stay ordinary RAM,
    which copies can reach and kernels cannot.
    """

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self._gpu = gpu
        self._pinned: set[int] = set()
        self._refused: dict[int, int] = {}  # sizes by address
        self._warned = False

    def allocate(self, nbytes: int) -> Block:
        block = super().allocate(nbytes)
        try:
            gpu_address = self._gpu.register(block.address, block.nbytes)
        except Refused:
            if not self._warned:
                self._warned = True
                log.warning("the driver pins no more RAM, so the rest crosses PCIe more slowly")
            self._refused[block.address] = block.nbytes
            self.unpinned_bytes += block.nbytes
            return block
        except Exception:
            super().free(block)
            raise
        self._pinned.add(block.address)
        return Block(block.address, block.nbytes, gpu_address)

    def allocate_unmapped(self, nbytes: int) -> Block:
        return super().allocate(nbytes)

    def free(self, block: Block) -> None:
        if block.address in self._pinned:
            self._gpu.unregister(block.address)
            self._pinned.remove(block.address)
        self.unpinned_bytes -= self._refused.pop(block.address, 0)
        super().free(block)

    def close(self) -> None:
        for address in list(self._maps):
            self.free(Block(address, 0))


def allocate_mapped(ram: Arena, nbytes: int) -> Block:
    """Allocates RAM that kernels must reach. Do so before the caches take what can be pinned."""
    block = ram.allocate("runtime", nbytes)
    if not block.gpu_address:
        raise Refused("the GPU's driver pins no RAM")
    return block
