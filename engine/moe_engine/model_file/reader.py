"""Reads tensors from the model's files, past the page cache."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moe_engine import _native
from moe_engine._native import SECTOR
from moe_engine.arithmetic import round_up
from moe_engine.memory.base import MIB
from moe_engine.memory.host import HostMemory, view

READ_THREADS = 8
# For the experts. Reads of 256 KiB are reported to reach 2.4 GB/s with 4 in flight and 5.2 with 16,
# and reading ahead uses only half of the threads.
EXPERT_READ_THREADS = 32
PIECE_BYTES = MIB
BUFFER_BYTES = 16 * MIB


def explain_read_error(path: Path, error: Exception) -> str:
    return f"{path} could not be read ({error}); check the file and its disk"


class Disk:
    def __init__(
        self, paths: Sequence[Path], direct: bool = True, threads: int | None = None
    ) -> None:
        names = [os.fsencode(path) for path in paths]
        self.reader = _native.Reader(names, threads or EXPERT_READ_THREADS, direct)
        self._memory = HostMemory()
        self._buffer = self._memory.allocate(BUFFER_BYTES).address

    def read(self, ranges: Sequence[tuple[int, int]]) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Yields (file offset, bytes) for (offset, length) ranges, in order and in pieces of at
        most PIECE_BYTES. A piece is valid until the next one is asked for."""
        batch: list[tuple[int, int, int]] = []
        used = 0
        for start, length in ranges:
            for offset in range(start, start + length, PIECE_BYTES):
                size = min(PIECE_BYTES, start + length - offset)
                room = round_up(offset % SECTOR + size, SECTOR)
                if used + room > BUFFER_BYTES:
                    yield from self._read_batch(batch)
                    batch = []
                    used = 0
                batch.append((offset, size, self._buffer + used))
                used += room
        yield from self._read_batch(batch)

    def _read_batch(
        self, batch: list[tuple[int, int, int]]
    ) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        self.reader.read(batch)
        buffer = view(self._buffer, np.uint8, BUFFER_BYTES)
        for offset, size, address in batch:
            start = address - self._buffer + offset % SECTOR
            yield offset, buffer[start : start + size]
