"""Moves blobs between memory and their files, through one buffer and past the page cache."""

from __future__ import annotations

import contextlib
import errno
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe_engine.checkpoints.blobs import Blob, new_name
from moe_engine.checkpoints.envelope import PARTIAL, Unusable, open_private
from moe_engine.disk import SECTOR
from moe_engine.memory.arena import Arena
from moe_engine.memory.base import MIB, Memory, round_up
from moe_engine.memory.host import view

SUFFIX = ".blob"
PIECE_BYTES = 2 * MIB  # each has a checksum
BUFFER_BYTES = 16 * MIB
READ_THREADS = 4


class Piece(NamedTuple):
    blob: Blob
    offset: int  # in the blob
    nbytes: int
    place: int  # in the buffer


def file_bytes(blob: Blob) -> int:
    return round_up(blob.nbytes, SECTOR)


class BlobFiles:
    """Its threads touch only the buffer and files: blobs may move, and a GPU has one thread."""

    def __init__(self, folder: Path, ram: Arena, device: Memory) -> None:
        self._folder, self._device = folder, device
        self._address = ram.allocate("runtime", BUFFER_BYTES).address
        self._buffer = view(self._address, np.uint8, BUFFER_BYTES).data
        self._readers = ThreadPoolExecutor(READ_THREADS, "checkpoint-reader")
        self._writer = ThreadPoolExecutor(1, "checkpoint-writer")  # it deletes too, in order
        self._writing: list[Future[list[int]]] = []

    def path(self, blob: Blob) -> Path:
        return self._folder / (blob.name + SUFFIX)

    def write(self, blobs: list[Blob]) -> Iterator[Future[list[int]]]:
        """Each step fills the buffer, and yields the write that must end before the next step."""
        checksums: dict[Blob, list[int]] = {blob: [] for blob in blobs}
        for batch in _batches(blobs):
            for tier in {piece.blob.tier for piece in batch}:
                assert tier
                tier.arena.memory.copy(
                    (self._address + place, blob.address + offset, nbytes)
                    for blob, offset, nbytes, place in batch
                    if blob.tier is tier
                )
            self._writing = [self._writer.submit(list, map(self._write_piece, batch))]
            yield self._writing[0]
            for piece, checksum in zip(batch, self._writing[0].result(), strict=True):
                checksums[piece.blob].append(checksum)
        for blob in blobs:
            blob.checksums = checksums[blob]

    def read(self, targets: dict[Blob, int]) -> dict[Blob, str]:
        """Fills these addresses on the device. Returns what is wrong with any of the files."""
        wait(self._writing)
        for batch in _batches(targets):
            reads = [self._readers.submit(self._read_piece, piece) for piece in batch]
            wait(reads)
            faults = {
                piece.blob: str(error)
                for piece, read in zip(batch, reads, strict=True)
                if (error := read.exception())
            }
            if faults:
                return faults
            self._device.copy(
                (targets[blob] + offset, self._address + place, nbytes)
                for blob, offset, nbytes, place in batch
            )
        return {}

    def erase(self, blob: Blob) -> None:
        """In the background, since a file system that trims takes 3 ms a file."""
        for path in (self.path(blob), self.path(blob).with_suffix(PARTIAL)):
            self._writer.submit(path.unlink, missing_ok=True)
        blob.name, blob.checksums = new_name(), None

    def in_background(self, work: Callable[[Path], None], path: Path) -> None:
        self._writer.submit(work, path)

    def settle(self) -> None:
        wait([self._writer.submit(tuple)])

    def close(self) -> None:
        self._readers.shutdown()
        self._writer.shutdown()

    def _write_piece(self, piece: Piece) -> int:
        blob, offset, nbytes, place = piece
        data = self._buffer[place : place + round_up(nbytes, SECTOR)]
        data[nbytes:] = bytes(len(data) - nbytes)
        partial = self.path(blob).with_suffix(PARTIAL)
        with _uncached(partial, os.O_WRONLY | os.O_CREAT) as fd:
            if os.pwrite(fd, data, offset) < len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if offset + nbytes == blob.nbytes:
            partial.replace(self.path(blob))
        return zlib.crc32(data[:nbytes])

    def _read_piece(self, piece: Piece) -> None:
        blob, offset, nbytes, place = piece
        data = self._buffer[place : place + round_up(nbytes, SECTOR)]
        try:
            with _uncached(self.path(blob), os.O_RDONLY) as fd:
                count = os.preadv(fd, [data], offset)
        except OSError as error:
            raise Unusable(f"cannot be read ({error.strerror})") from None
        assert blob.checksums
        if count < nbytes or zlib.crc32(data[:nbytes]) != blob.checksums[offset // PIECE_BYTES]:
            raise Unusable("has a wrong checksum")


def _batches(blobs: Iterable[Blob]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    place = 0
    for blob in blobs:
        for offset in range(0, blob.nbytes, PIECE_BYTES):
            nbytes = min(PIECE_BYTES, blob.nbytes - offset)
            if place + nbytes > BUFFER_BYTES:
                yield batch
                batch, place = [], 0
            batch.append(Piece(blob, offset, nbytes, place))
            place += round_up(nbytes, SECTOR)
    if batch:
        yield batch


@contextlib.contextmanager
def _uncached(path: Path, flags: int) -> Iterator[int]:
    try:
        fd, direct = open_private(path, flags | os.O_DIRECT), True
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        fd, direct = open_private(path, flags), False
    try:
        yield fd
        if not direct:
            if flags & os.O_WRONLY:
                os.fdatasync(fd)  # only clean pages can be dropped
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(fd)
