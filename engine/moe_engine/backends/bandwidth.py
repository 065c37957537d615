"""Measures how fast this machine moves bytes.

`python -m moe_engine.backends.bandwidth MODEL [THREADS]` prints the rates.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from moe_engine import _native
from moe_engine.backends.cuda.probe import GpuUnusable, open_gpu
from moe_engine.host.cores import find_cores
from moe_engine.memory.arena import OutOfMemory
from moe_engine.memory.base import MIB
from moe_engine.memory.host import HostMemory
from moe_engine.model_file.formats import FORMATS
from moe_engine.model_file.reader import Disk
from moe_engine.model_file.shards import largest_file

if TYPE_CHECKING:
    from moe_engine.backends.cuda.driver import Gpu

READ_BYTES = 624 << 10  # a third of an expert
WAKING_SECONDS = 1.0
PROBE_BYTES = 192 * MIB  # more than any processor's cache, and than any card's


def _best_rate(
    nbytes: int, work: Callable[[], object], repeats: int = 4, least_seconds: float = 0
) -> float:
    seconds: list[float] = []
    end = time.perf_counter() + least_seconds
    while len(seconds) < repeats or time.perf_counter() < end:
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return nbytes / min(seconds)


def disk_rate(path: Path, reads: int = 400) -> float:
    path = largest_file(path)
    disk = Disk([path])
    size = path.stat().st_size
    length = min(READ_BYTES, size)

    def read() -> None:
        for _ in disk.read([(random.randrange(size - length + 1), length) for _ in range(reads)]):
            pass

    return _best_rate(reads * length, read, repeats=2)


@contextlib.contextmanager
def sample_file(folder: Path, nbytes: int) -> Iterator[Path]:
    """A temporary file on the folder's disk, to time it where it has no model."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".moe-sample") as file:
        for _ in range(nbytes // MIB):
            file.write(random.randbytes(MIB))  # which no file system can compress
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        yield Path(file.name)


def ram_rate(cpu: _native.Cpu, nbytes: int) -> float:
    """Of the threads going through Q8_0 weights, which takes the least arithmetic."""
    memory = HostMemory()
    q8 = FORMATS[8]
    width = 2048
    rows = nbytes // q8.row_bytes(width)
    block = memory.allocate(nbytes)
    memory.zero(block.address, nbytes)  # untouched pages would all be one page
    x = np.ones(width, np.float32)
    out = np.empty(rows, np.float32)
    product = _native.CpuProduct(
        weights=block.address, format=q8.id, rows=rows, width=width, bias=0, out=out.ctypes.data
    )
    rate = _best_rate(nbytes, lambda: cpu.linear(x.ctypes.data, 1, [product]))
    memory.free(block)
    return rate


def _copy_rate(gpu: Gpu, source: int, nbytes: int, least_seconds: float = 0) -> float:
    target = gpu.allocate(nbytes)

    def copy() -> None:
        gpu.copy(gpu.stream, target, source, nbytes)
        gpu.synchronize(gpu.stream)

    rate = _best_rate(nbytes, copy, least_seconds=least_seconds)
    gpu.free(target)
    return rate


def vram_rate(gpu: Gpu, nbytes: int, least_seconds: float = 0) -> float:
    """Of a copy, counting the bytes read and those written. It keeps copying for `least_seconds`:
    WAKING_SECONDS of work bring an idle card to its full clocks."""
    source = gpu.allocate(nbytes)
    rate = _copy_rate(gpu, source, nbytes, least_seconds)
    gpu.free(source)
    return 2 * rate


def bus_rate(gpu: Gpu, nbytes: int) -> float:
    from moe_engine.backends.cuda.memory import PinnedMemory

    memory = PinnedMemory(gpu)
    rate = _copy_rate(gpu, memory.allocate(nbytes).address, nbytes)
    memory.close()
    return rate


def main() -> None:
    threads = int(sys.argv[2]) if sys.argv[2:] else find_cores().worth_a_thread
    rates: dict[str, float | None] = {
        "disk": disk_rate(Path(sys.argv[1])),
        "ram": ram_rate(_native.Cpu(threads, ""), 512 * MIB),
    }
    try:
        rates["bus"] = bus_rate(open_gpu(), 64 * MIB)
    except (GpuUnusable, OutOfMemory):
        rates["bus"] = None
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
