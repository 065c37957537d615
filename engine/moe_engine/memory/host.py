"""RAM, taken from the kernel in exact sizes and really returned."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from moe_engine.arithmetic import round_up
from moe_engine.memory.base import MIB, Block, Copy, Memory

HUGE_PAGE = 2 * MIB
# A huge page takes under a millisecond to clear. One that takes this long had to be compacted.
COMPACTION_SECONDS = 0.02
WORTH_TIMING_BYTES = 4 * HUGE_PAGE


def view(address: int, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
    """An array over this memory, valid for as long as the block is."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = memoryview((ctypes.c_char * nbytes).from_address(address))
    return np.frombuffer(buffer, dtype).reshape(shape)


def _is_slow_to_fault(area: mmap.mmap, offset: int) -> bool:
    """Times one huge page. In fragmented RAM, gigabytes of them would take minutes."""
    started = time.perf_counter()
    area[offset] = 0
    return time.perf_counter() - started > COMPACTION_SECONDS


class HostMemory(Memory):
    """New blocks are zeroed and aligned to pages."""

    def __init__(self) -> None:
        self._maps: dict[int, mmap.mmap] = {}

    def rounded(self, nbytes: int) -> int:
        return round_up(nbytes, mmap.PAGESIZE)

    def allocate(self, nbytes: int) -> Block:
        nbytes = self.rounded(nbytes)
        area = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        start = ctypes.addressof(ctypes.c_char.from_buffer(area))
        address = round_up(start, HUGE_PAGE)
        with contextlib.suppress(OSError):  # kernels without huge pages
            area.madvise(mmap.MADV_NOHUGEPAGE)  # the margins must never become resident
            area.madvise(mmap.MADV_HUGEPAGE, address - start, nbytes - nbytes % HUGE_PAGE)
            if nbytes >= WORTH_TIMING_BYTES and _is_slow_to_fault(area, address - start):
                area.madvise(mmap.MADV_NOHUGEPAGE)
        self._maps[address] = area
        return Block(address, nbytes)

    def free(self, block: Block) -> None:
        self._maps.pop(block.address).close()

    def write(self, address: int, data: NDArray[Any]) -> None:
        data = np.ascontiguousarray(data)
        ctypes.memmove(address, data.ctypes.data, data.nbytes)

    def read(self, address: int, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        out = np.empty(shape, dtype)
        ctypes.memmove(out.ctypes.data, address, out.nbytes)
        return out

    def zero(self, address: int, nbytes: int) -> None:
        ctypes.memset(address, 0, nbytes)

    def copy(self, copies: Iterable[Copy]) -> None:
        for target, source, nbytes in copies:
            ctypes.memmove(target, source, nbytes)
