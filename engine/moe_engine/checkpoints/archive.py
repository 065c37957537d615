"""The disk tier: which checkpoints have files, within a budget, and the one being written."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from moe_engine.checkpoints.blob_files import BlobFiles, file_bytes
from moe_engine.checkpoints.blobs import Blob
from moe_engine.checkpoints.envelope import (
    Unusable,
    delete_quietly,
    make_private_folder,
    write_atomically,
)
from moe_engine.checkpoints.folder import Folder, delete_unless_in_use
from moe_engine.checkpoints.policy import worth_on_disk
from moe_engine.checkpoints.tree import Checkpoint, PrefixTree

log = logging.getLogger(__name__)

AUTO_BYTES = 8 << 30  # or a quarter of the free space
RETRY_SECONDS = 60
MOST_CHECKPOINTS = 256


class Archive:
    """A checkpoint that is being written must stay resident, until `finish` or `erase`."""

    def __init__(
        self, tree: PrefixTree, folder: Folder, files: BlobFiles, budget: int | None
    ) -> None:
        self._tree, self._folder, self._files, self._asked = tree, folder, files, budget
        self.is_open = False
        self.budget = budget or 0
        self.own_bytes = self.written_bytes = self.read_bytes = 0
        self.paused_until = 0.0
        self.writing: Checkpoint | None = None
        self._steps: Iterator[Future[Any]] = iter(())
        self._pending: list[Future[Any]] = []
        self._manifest_bytes: dict[Checkpoint, int] = {}
        self._neighbours: dict[Path, int] = {}
        self._complaint = ""

    @property
    def nbytes(self) -> int:
        return self.own_bytes + sum(self._neighbours.values())

    def open(self) -> None:
        """May be called until it succeeds: a worker that is stopping still has the folder."""
        try:
            if not self._folder.claim():
                return self._complain("another moe-gateway is using it")
            found, self._neighbours = self._folder.scan(), self._folder.neighbours()
        except OSError as error:
            self._folder.close()
            return self._complain(f"{error.strerror}; check that folder")
        self.is_open, twins = True, []
        for checkpoint, tokens, size in found:
            self._hold(checkpoint, size)
            match = self._tree.match(checkpoint.scope, tokens, partly=False)
            if match and match[1] == len(tokens):
                twins.append(checkpoint)
            else:
                checkpoint.saved = True
                self._tree.insert(checkpoint, tokens)
        for twin in twins:
            self.erase(twin)
        self.resize(self._asked)

    def resize(self, budget: int | None) -> None:
        self.finish()
        self._asked, self.budget = budget, budget or 0
        if budget is None:
            with contextlib.suppress(OSError):
                self.budget = AUTO_BYTES
                free = shutil.disk_usage(self._folder.path).free
                self.budget = min(AUTO_BYTES, (free + self.nbytes) // 4)
        self._make_room(())

    def begin(self, checkpoint: Checkpoint, protected: Collection[Checkpoint]) -> bool:
        """False if it cannot be saved now."""
        self.finish()
        if checkpoint.saved or not self.is_open or time.time() < self.paused_until:
            return checkpoint.saved
        if sum(map(file_bytes, checkpoint.blobs)) + _manifest_room(checkpoint) > self.budget:
            return False
        self._hold(checkpoint, _manifest_room(checkpoint))
        if not self._make_room(protected):
            self.erase(checkpoint)
            return False
        self.writing, self._steps = checkpoint, self._write(checkpoint)
        return True

    def advance(self, seconds: float | None) -> None:
        """Waits this long at most for the disk, then hands it the next buffer's worth."""
        if not self.writing or wait(self._pending, seconds).not_done:
            return
        try:
            self._pending = [next(self._steps)]
        except StopIteration:
            self.writing, self._pending = None, []
        except OSError as error:
            self.erase(self.writing)
            self.paused_until = time.time() + RETRY_SECONDS
            self._complain(f"{error.strerror}; free some space there, or lower cache.prompts_disk")

    def finish(self) -> None:
        while self.writing:
            self.advance(None)

    def settle(self) -> None:
        """Returns once the files of what has been erased are gone."""
        self._files.settle()

    def read(self, targets: dict[Blob, int]) -> None:
        """Raises Unusable, after erasing every checkpoint that needs a damaged file."""
        if faults := self._files.read(targets):
            for checkpoint in list(self._manifest_bytes):
                if blob := next((blob for blob in checkpoint.blobs if blob in faults), None):
                    why = f"its blob {blob.name} {faults[blob]}"
                    log.warning("dropped the checkpoint %r, because %s", checkpoint.name, why)
                    self.erase(checkpoint)
            raise Unusable
        self.read_bytes += sum(map(file_bytes, targets))

    def touch(self, checkpoint: Checkpoint) -> None:
        if checkpoint.saved:
            with contextlib.suppress(OSError):
                os.utime(self._folder.manifest_path(checkpoint))

    def rewrite(self, checkpoint: Checkpoint) -> None:
        """After its sessions have changed."""
        if checkpoint.saved:
            try:
                self._write_manifest(checkpoint)
            except OSError:
                self.erase(checkpoint)
            self._make_room(())

    def erase(self, checkpoint: Checkpoint) -> None:
        """It leaves the tree too, unless it is resident."""
        if checkpoint not in self._manifest_bytes:
            return
        if checkpoint is self.writing:
            wait(self._pending)
            self.writing, self._pending = None, []
        delete_quietly(self._folder.manifest_path(checkpoint))
        self.own_bytes -= self._manifest_bytes.pop(checkpoint)
        for blob in checkpoint.blobs:
            blob.saved -= 1
            if not blob.saved:
                self.own_bytes -= file_bytes(blob)
                self._files.erase(blob)
        checkpoint.saved = False
        if not checkpoint.resident and checkpoint in self._tree:
            self._tree.remove(checkpoint)

    def erase_in_neighbours(self, session: str | None) -> None:
        """None erases all that they hold."""
        with contextlib.suppress(OSError):
            for path in self._folder.neighbours():
                if session is None:
                    delete_unless_in_use(path)
                else:
                    self._folder.erase_session_in(path, session)
            sizes = self._folder.neighbours()
            self._neighbours = {path: sizes[path] for path in self._neighbours if path in sizes}

    def close(self) -> None:
        if self.writing:
            self.erase(self.writing)
        self._files.close()
        self._folder.close()

    def _write(self, checkpoint: Checkpoint) -> Iterator[Future[Any]]:
        """The manifest comes last, so that it never names a file that is not whole."""
        make_private_folder(self._folder.path)  # people empty their cache folders
        fresh = [blob for blob in checkpoint.blobs if blob.checksums is None]
        yield from self._files.write(fresh)
        self._write_manifest(checkpoint)
        self.written_bytes += sum(map(file_bytes, fresh))
        checkpoint.saved, self._complaint = True, ""

    def _write_manifest(self, checkpoint: Checkpoint) -> None:
        manifest = self._folder.manifest(checkpoint)
        write_atomically(self._folder.manifest_path(checkpoint), manifest)
        self.own_bytes += len(manifest) - self._manifest_bytes[checkpoint]
        self._manifest_bytes[checkpoint] = len(manifest)
        self.written_bytes += len(manifest)

    def _hold(self, checkpoint: Checkpoint, manifest_bytes: int) -> None:
        self._manifest_bytes[checkpoint] = manifest_bytes
        self.own_bytes += manifest_bytes
        for blob in checkpoint.blobs:
            self.own_bytes += 0 if blob.saved else file_bytes(blob)
            blob.saved += 1

    def _make_room(self, protected: Collection[Checkpoint]) -> bool:
        now = time.time()
        while self.nbytes > self.budget and self._neighbours:
            oldest = next(iter(self._neighbours))
            self._files.in_background(delete_unless_in_use, oldest)
            del self._neighbours[oldest]
        while self.nbytes > self.budget or len(self._manifest_bytes) > MOST_CHECKPOINTS:
            spare = [c for c in self._manifest_bytes if c.saved and c not in protected]
            if not spare:
                return False
            self.erase(min(spare, key=lambda checkpoint: worth_on_disk(checkpoint, now)))
        return True

    def _complain(self, why: str) -> None:
        if why != self._complaint:
            log.warning("checkpoints are not being saved in %r: %s", str(self._folder.path), why)
        self._complaint = why


def _manifest_room(checkpoint: Checkpoint) -> int:
    """More than its manifest will take."""
    entries = sum(48 + (blob.nbytes >> 18) for blob in checkpoint.blobs)
    names = sum(4 * len(name) + 8 for name in (checkpoint.scope, *checkpoint.sessions))
    return 256 + 4 * checkpoint.length + entries + names
