"""Fetches a forward pass's rows of the n-gram table, while its first layers run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moe_engine import _native
from moe_engine._native import DELIVERY_HEADER_BYTES, MAX_ROWS
from moe_engine.memory.base import MIB, Block
from moe_engine.model_file.reader import Disk
from moe_engine.models.ngram_table import NgramTable
from moe_engine.runner.batch import Feed

CACHE_BYTES = 16 * MIB  # the rows of about 14,000 tokens of Qwen4, in IQ4_NL
# Two rows share a read if the disk gets through their gap in the time that another read may take.
# A disk of 4 GB/s made 170,000 a second. Gaps of 16 KiB then saved a tenth, and wider ones no more.
SMALL_READ_SECONDS = 6e-6
LARGEST_GAP_BYTES = 16 << 10


def largest_gap_bytes(disk_rate: float) -> int:
    return min(int(disk_rate * SMALL_READ_SECONDS), LARGEST_GAP_BYTES)


def ngram_ram_bytes(table: NgramTable, largest_chunk: int) -> int:
    """The cache, a chunk's rows as they are stored, and the buffers of the reads."""
    rows = largest_chunk * table.heads
    return _native.row_table_bytes(table.rows.row_bytes, _cached_rows(table), rows)


def _cached_rows(table: NgramTable) -> int:
    return min(CACHE_BYTES // table.rows.row_bytes + 1, table.rows.shape[0])


class NgramRows:
    """A `TableRows`. The hash needs only the sequence's tokens, so checkpoints keep nothing else
    for it."""

    def __init__(
        self, table: NgramTable, paths: Sequence[Path], disk: Disk, cpu: _native.Cpu
    ) -> None:
        self._table = table
        self._reader = disk.reader  # whose large reads show the disk's rate
        scale = 1.0
        if table.scale:
            ((_, stored),) = disk.read([(table.scale.offset, table.scale.nbytes)])
            scale = float(stored.view(np.float32)[0])
        self._rows = _native.RowTable(
            paths=[os.fsencode(path) for path in paths],
            cpu=cpu,
            offset=table.rows.offset,
            row_bytes=table.rows.row_bytes,
            format=table.rows.format.id,
            width=table.rows.shape[1],
            scale=scale,
            cached_rows=_cached_rows(table),
        )
        self.pinned = Block(0, 0)  # of `delivery_bytes`, which a GPU's runner provides
        self.is_spent = True  # a prefill has taken all the rows that it fetched
        self._tokens = 0  # of the pass
        # Rows of the next chunk, [tokens, heads]: those wanted, and those already asked for.
        self._upcoming = self._ahead = np.empty((0, table.heads), np.uint64)

    @property
    def delivery_bytes(self) -> int:
        return DELIVERY_HEADER_BYTES + 4 * MAX_ROWS * self._table.width

    @property
    def delivery(self) -> int:
        return self.pinned.gpu_address

    @property
    def bytes_read(self) -> int:
        return self._rows.bytes_read

    @property
    def arrived_tokens(self) -> int:
        """How many of the first tokens that were last asked for have their rows."""
        return self._rows.arrived // self._table.heads

    def seconds_until(self, tokens: int) -> float:
        """How long this many of those will still take. It waits until the disk's pace shows."""
        return self._rows.seconds_until(tokens * self._table.heads)

    def anticipate(self, feed: Feed) -> None:
        """Starts on a chunk that will come next, perhaps shorter, unless it is being read ahead."""
        ids = self._table.hash.rows(self._earlier(feed), feed.tokens)
        common = min(len(ids), len(self._ahead))
        if not common or not np.array_equal(ids[:common], self._ahead[:common]):
            self._ahead = ids
            self._start(ids, 0)

    def fetch(self, feeds: Sequence[Feed], decoding: bool) -> None:
        """Starts to read the rows of these feeds, which their sequences do not hold yet."""
        hashing = self._table.hash
        earlier = [*map(self._earlier, feeds)]
        ids = np.concatenate([*map(hashing.rows, earlier, (feed.tokens for feed in feeds))])
        if decoding or not np.array_equal(ids, self._ahead[: len(ids)]):
            self._start(ids, self.pinned.address if decoding else 0)
        self._ahead = self._upcoming = ids[:0]
        self._tokens = len(ids)
        self.is_spent = False
        if upcoming := feeds[0].upcoming:
            self._upcoming = hashing.rows(earlier[0] + feeds[0].tokens, upcoming)

    def wait(self) -> None:
        """Raises ReadError if a row could not be read."""
        self._rows.wait()

    def read(self, first: int, tokens: int) -> NDArray[np.float32]:
        heads = self._table.heads
        out = np.empty((tokens, self._table.width), np.float32)
        self._rows.decode(first * heads, tokens * heads, out.ctypes.data)
        self.is_spent = first + tokens == self._tokens
        if self.is_spent and len(self._upcoming):
            # The next chunk's can be read during this one's other layers.
            self._ahead = self._upcoming
            self._start(self._ahead, 0)
        return out

    def _earlier(self, feed: Feed) -> list[int]:
        return feed.sequence.tokens[-self._table.hash.reach :]

    def _start(self, ids: NDArray[np.uint64], delivery: int) -> None:
        ids = np.ascontiguousarray(ids)
        busy = self._reader.busy_seconds
        gap = largest_gap_bytes(self._reader.bytes_read / busy) if busy else 0
        self._rows.fetch(ids.ctypes.data, ids.size, delivery, gap)
