"""One model's folder of checkpoints: its manifests, its lock, and its neighbours."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from moe_engine.checkpoints import blob_files
from moe_engine.checkpoints.blobs import Blob
from moe_engine.checkpoints.envelope import Envelope, Unusable, delete_quietly, make_private_folder
from moe_engine.checkpoints.tree import Checkpoint, Tokens
from moe_engine.sequences import pages_for

log = logging.getLogger(__name__)

VERSION = 1
SUFFIX = ".checkpoint"
_FOLDER_NAME = re.compile("[0-9a-f]{16}")


class Entry(msgspec.Struct, array_like=True):
    name: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{24}\Z")]
    checksums: list[int]


class Manifest(msgspec.Struct):
    scope: str
    sessions: set[str]
    preamble: bool
    tokens: bytes  # little-endian int32
    pages: list[Entry]
    state: Entry | None


class Folder:
    def __init__(self, root: Path, key: bytes, page_bytes: int, state_bytes: int) -> None:
        self.path = root / key[:8].hex()
        self._envelope = Envelope(b"MOE-CKPT", VERSION, key)
        self._page_bytes, self._state_bytes = page_bytes, state_bytes
        self._lock: int | None = None

    def claim(self) -> bool:
        """False while another process has it."""
        make_private_folder(self.path)
        self._lock = _locked(self.path)
        if self._lock is not None:
            os.utime(self.path)
        return self._lock is not None

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def manifest_path(self, checkpoint: Checkpoint) -> Path:
        return self.path / (checkpoint.name + SUFFIX)

    def manifest(self, checkpoint: Checkpoint) -> bytes:
        def entry(blob: Blob) -> Entry:
            return Entry(blob.name, blob.checksums or [])

        return self._envelope.seal(
            Manifest(
                checkpoint.scope,
                checkpoint.sessions,
                checkpoint.preamble,
                checkpoint.tokens().astype("<i4").tobytes(),
                [entry(page) for page in checkpoint.pages],
                entry(checkpoint.state) if checkpoint.state else None,
            )
        )

    def scan(self) -> list[tuple[Checkpoint, Tokens, int]]:
        """The usable checkpoints, with their manifests' sizes. Everything else is deleted.
        The blobs' checksums are checked when they are read."""
        files = {entry.name: entry.stat(follow_symlinks=False) for entry in os.scandir(self.path)}
        found, blobs, wanted = [], dict[str, Blob](), set[str]()
        for name in [name for name in files if name.endswith(SUFFIX)]:
            try:
                checkpoint, tokens = self._read(name, files, blobs)
            except Unusable as why:
                log.warning("dropped the checkpoint %r, because %s", name, why)
                delete_quietly(self.path / name)
                del files[name]
                continue
            found.append((checkpoint, tokens, files[name].st_size))
            wanted |= {name, *(blob.name + blob_files.SUFFIX for blob in checkpoint.blobs)}
        if strays := files.keys() - wanted:
            log.warning("dropped %d files that belong to no whole checkpoint", len(strays))
        for name in strays:
            delete_quietly(self.path / name)
        return found

    def neighbours(self) -> dict[Path, int]:
        """The sizes of the folders of other models and settings, the least recent first."""
        folders = []
        for path in self.path.parent.iterdir():
            if path != self.path and _FOLDER_NAME.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    size = sum(entry.stat().st_size for entry in os.scandir(path))
                    folders.append((path.stat().st_mtime, path, size))
        return {path: size for _, path, size in sorted(folders)}

    def erase_session_in(self, neighbour: Path, session: str) -> None:
        """A session outlasts a change of model or settings, and leaves files under each key."""
        with _unless_in_use(neighbour) as free:
            if not free:
                return
            unwanted, wanted = set[str](), set[str]()
            for path in list(neighbour.glob("*" + SUFFIX)):
                with contextlib.suppress(Unusable):
                    manifest = self._envelope.read(path, Manifest, any_key=True)
                    names = {entry.name for entry in (*manifest.pages, manifest.state) if entry}
                    if session in manifest.sessions:
                        delete_quietly(path)
                        unwanted |= names
                    else:
                        wanted |= names
            for name in unwanted - wanted:
                delete_quietly(neighbour / (name + blob_files.SUFFIX))

    def _read(
        self, name: str, files: dict[str, os.stat_result], blobs: dict[str, Blob]
    ) -> tuple[Checkpoint, Tokens]:
        def blob(entry: Entry, nbytes: int, is_page: bool) -> Blob:
            made = Blob(nbytes, is_page, entry.name, checksums=entry.checksums)
            known, file = blobs.get(entry.name, made), files.get(entry.name + blob_files.SUFFIX)
            if not file or file.st_size != blob_files.file_bytes(made):
                raise Unusable(f"its blob {entry.name} is missing or cut short")
            pieces = -(-nbytes // blob_files.PIECE_BYTES)
            if len(entry.checksums) != pieces or known.checksums != entry.checksums:
                raise Unusable("its content is damaged")
            return blobs.setdefault(entry.name, known)

        manifest = self._envelope.read(self.path / name, Manifest)
        length, rest = divmod(len(manifest.tokens), 4)
        shape = len(manifest.pages), bool(manifest.state)
        if rest or not length or shape != (pages_for(length), bool(self._state_bytes)):
            raise Unusable("its content is damaged")
        checkpoint = Checkpoint(
            manifest.scope,
            length,
            [blob(entry, self._page_bytes, True) for entry in manifest.pages],
            blob(manifest.state, self._state_bytes, False) if manifest.state else None,
            manifest.sessions,
            used_at=files[name].st_mtime,
            preamble=manifest.preamble,
            name=name.removesuffix(SUFFIX),
        )
        return checkpoint, np.frombuffer(manifest.tokens, "<i4")


def delete_unless_in_use(folder: Path) -> None:
    with _unless_in_use(folder) as free:
        if free:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _unless_in_use(folder: Path) -> Iterator[bool]:
    lock = None
    with contextlib.suppress(OSError):
        lock = _locked(folder)
    try:
        yield lock is not None
    finally:
        if lock is not None:
            os.close(lock)


def _locked(folder: Path) -> int | None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(fd)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return fd
