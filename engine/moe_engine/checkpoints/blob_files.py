"""Moves blobs between memory and their files, through two buffers and past the page cache."""

from __future__ import annotations

import contextlib
import errno
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from moe_engine._native import SECTOR
from moe_engine.arithmetic import round_up
from moe_engine.cache_folder.manifest import BLOB_SUFFIX
from moe_engine.checkpoints.blobs import Blob, new_name
from moe_engine.host.private_files import PARTIAL, Unusable, delete_quietly, open_private
from moe_engine.memory.arena import Arena
from moe_engine.memory.base import MIB, Memory
from moe_engine.memory.host import view
from moe_engine.runner.memory_plan import CHECKPOINT_BUFFER_BYTES

PIECE_BYTES = 2 * MIB  # each has a checksum
BATCH_BYTES = CHECKPOINT_BUFFER_BYTES // 2  # one half is for reads, which then wait for no write
READ_THREADS = 4

Stamp = tuple[int, int]
T = TypeVar("T")


class Piece(NamedTuple):
    blob: Blob
    path: Path  # a blob gets another name when its write is given up
    offset: int  # in the blob
    nbytes: int
    place: int  # in the buffer


def file_bytes(blob: Blob) -> int:
    return round_up(blob.nbytes, SECTOR)


def stamp(file: os.stat_result) -> Stamp:
    return file.st_size, file.st_mtime_ns


def altered(stamps: dict[str, Stamp]) -> set[str]:
    """Of these paths, the names of the files that have been deleted or replaced."""

    def is_intact(path: str) -> bool:
        try:
            return stamp(os.lstat(path)) == stamps[path]
        except OSError:
            return False

    return {Path(path).name for path in stamps if not is_intact(path)}


def read_pieces(folder: Path, blob: Blob) -> Iterator[bytes]:
    """Reads a blob's file without the buffers. Raises Unusable."""
    assert blob.checksums
    try:
        with open(open_private(folder / (blob.name + BLOB_SUFFIX), os.O_RDONLY), "rb") as file:
            for index, checksum in enumerate(blob.checksums):
                start = index * PIECE_BYTES
                nbytes = min(PIECE_BYTES, blob.nbytes - start)
                piece = file.read(nbytes)
                os.posix_fadvise(file.fileno(), start, PIECE_BYTES, os.POSIX_FADV_DONTNEED)
                if len(piece) < nbytes or zlib.crc32(piece) != checksum:
                    raise Unusable("has a wrong checksum")
                yield piece
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror})") from None


class BlobFiles:
    """Its threads touch only the buffer and files: blobs may move, and a GPU has one thread."""

    def __init__(self, folder: Path, ram: Arena, device: Memory) -> None:
        self._folder = folder
        self._device = device
        self._address = ram.allocate("runtime", CHECKPOINT_BUFFER_BYTES).address
        self._buffer = view(self._address, np.uint8, CHECKPOINT_BUFFER_BYTES).data
        self._readers = ThreadPoolExecutor(READ_THREADS, "checkpoint-reader")
        self._writer = ThreadPoolExecutor(1, "checkpoint-writer")  # it deletes too, in order

    def name(self, blob: Blob) -> str:
        return blob.name + BLOB_SUFFIX

    def stamps(self, blobs: Iterable[Blob]) -> dict[str, Stamp]:
        """The stamps of those that have files, by path, for `altered`."""
        return {f"{self._folder}/{self.name(b)}": b.stamp for b in blobs if b.checksums}

    def write(self, blobs: list[Blob]) -> Iterator[Future[Any]]:
        """Writes blobs in steps. Each fills the buffer, and yields the write to wait for."""
        checksums: dict[Blob, list[int]] = {blob: [] for blob in blobs}
        for batch in self._batches(blobs, BATCH_BYTES):
            for tier in {piece.blob.tier for piece in batch}:
                assert tier
                tier.arena.memory.copy(
                    (self._address + place, blob.address + offset, nbytes)
                    for blob, _, offset, nbytes, place in batch
                    if blob.tier is tier
                )
            yield (writing := self._writer.submit(list, map(self._write_piece, batch)))
            for piece, (checksum, file) in zip(batch, writing.result(), strict=True):
                checksums[piece.blob].append(checksum)
                piece.blob.stamp = stamp(file)
        for blob in blobs:
            blob.checksums = checksums[blob]

    def read(self, targets: dict[Blob, int]) -> dict[Blob, str]:
        """Fills these addresses on the device. Returns what is wrong with any of the files."""
        for batch in self._batches(targets, 0):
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
                for blob, _, offset, nbytes, place in batch
            )
        return {}

    def disown(self, blob: Blob) -> Path:
        """Parts a blob from its file. Returns the file that it had, or was getting."""
        path = self._folder / self.name(blob)
        blob.name = new_name()
        blob.checksums = None
        return path

    def delete(self, path: Path) -> None:
        """Deletes in the background, since a file system that trims takes 3 ms a file."""
        self._writer.submit(delete_quietly, path)
        self._writer.submit(delete_quietly, path.with_suffix(PARTIAL))

    def in_background(self, work: Callable[..., T], *arguments: object) -> Future[T]:
        return self._writer.submit(work, *arguments)

    def settle(self) -> None:
        wait([self._writer.submit(tuple)])

    def close(self) -> None:
        self._readers.shutdown()
        self._writer.shutdown()

    def _write_piece(self, piece: Piece) -> tuple[int, os.stat_result]:
        """Writes a piece, and returns its checksum and the file's status. Only a blob's first piece
        makes a file, so one that is deleted halfway gets no holes."""
        blob, path, offset, nbytes, place = piece
        data = self._buffer[place : place + round_up(nbytes, SECTOR)]
        data[nbytes:] = bytes(len(data) - nbytes)
        partial = path.with_suffix(PARTIAL)
        with _uncached(partial, os.O_WRONLY | (0 if offset else os.O_CREAT)) as fd:
            if os.pwrite(fd, data, offset) < len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        file = partial.stat()
        if offset + nbytes == blob.nbytes:
            partial.replace(path)
        return zlib.crc32(data[:nbytes]), file

    def _read_piece(self, piece: Piece) -> None:
        blob, path, offset, nbytes, place = piece
        data = self._buffer[place : place + round_up(nbytes, SECTOR)]
        try:
            with _uncached(path, os.O_RDONLY) as fd:
                count = os.preadv(fd, [data], offset)
        except OSError as error:
            raise Unusable(f"cannot be read ({error.strerror})") from None
        assert blob.checksums
        if count < nbytes or zlib.crc32(data[:nbytes]) != blob.checksums[offset // PIECE_BYTES]:
            raise Unusable("has a wrong checksum")

    def _batches(self, blobs: Iterable[Blob], start: int) -> Iterator[list[Piece]]:
        """Cuts blobs into batches for the half of the buffer that begins at `start`."""
        batch: list[Piece] = []
        place = start
        for blob in blobs:
            path = self._folder / self.name(blob)
            for offset in range(0, blob.nbytes, PIECE_BYTES):
                nbytes = min(PIECE_BYTES, blob.nbytes - offset)
                if place + nbytes > start + BATCH_BYTES:
                    yield batch
                    batch = []
                    place = start
                batch.append(Piece(blob, path, offset, nbytes, place))
                place += round_up(nbytes, SECTOR)
        if batch:
            yield batch


@contextlib.contextmanager
def _uncached(path: Path, flags: int) -> Iterator[int]:
    try:
        fd = open_private(path, flags | os.O_DIRECT)
        direct = True
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        fd = open_private(path, flags)
        direct = False
    try:
        yield fd
        if not direct:
            if flags & os.O_WRONLY:
                os.fdatasync(fd)  # only clean pages can be dropped
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(fd)
