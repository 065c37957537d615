"""The disk tier: which checkpoints have files, within a budget, and the one being written."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from moe_engine.cache_folder.erasure import trim_folder
from moe_engine.checkpoints.blob_files import BlobFiles, Stamp, altered, file_bytes
from moe_engine.checkpoints.blobs import Blob, new_name
from moe_engine.checkpoints.folder import Folder
from moe_engine.checkpoints.other_layout import OtherLayout
from moe_engine.checkpoints.policy import Neighbour, neighbour_to_trim, worth_on_disk
from moe_engine.checkpoints.tree import Checkpoint, PrefixTree
from moe_engine.host.private_files import Unusable, delete_quietly, write_atomically

log = logging.getLogger(__name__)

AUTO_BYTES = 8 << 30  # or a quarter of the free space
RETRY_SECONDS = 60
DELETED_RETRY_SECONDS = 1  # when files vanish during a write
DATE_SECONDS = 3600  # a manifest's time of change may lag its last use by this much
MOST_CHECKPOINTS = 256


class DiskTier:
    """Saves, reads and erases checkpoints' files. A checkpoint that is being written must stay
    resident, until it is saved or erased.

    Once the folder is open, the writer's thread makes every change to it, in order. Only `read`,
    `verify`, `settle` and `close` wait for the disk. Anyone may delete or replace the files."""

    def __init__(
        self,
        tree: PrefixTree,
        folder: Folder,
        files: BlobFiles,
        budget: int | None,
        other_layouts: Collection[OtherLayout],
    ) -> None:
        self.other_layouts = other_layouts
        self._tree = tree
        self._folder = folder
        self._files = files
        self._asked = budget
        self.is_open = False
        self.budget = budget or 0
        self.own_bytes = 0
        self.written_bytes = 0
        self.read_bytes = 0
        self.paused_until = 0.0
        self.changes = 0  # counts whatever may change what is due to be saved
        self.writing: Checkpoint | None = None
        self._steps: Iterator[Future[Any]] = iter(())
        self._pending: list[Future[Any]] = []  # it may outlast a write that was given up
        self._queries: dict[Future[Any], Callable[[Any], None]] = {}  # and who takes the answer
        self._manifest_bytes: dict[Checkpoint, int] = {}
        self._blobs: set[Blob] = set()
        self._neighbours: dict[Path, Neighbour] = {}
        self._listed_at: int | None = None
        self._folder_was_lost = False
        self._complaint = ""

    @property
    def nbytes(self) -> int:
        return self.own_bytes + sum(neighbour.nbytes for neighbour in self._neighbours.values())

    @property
    def is_saving(self) -> bool:
        return self.is_open and self.budget > 0 and time.time() >= self.paused_until

    def open(self) -> None:
        """Claims the folder and adds its checkpoints to the tree. May be called until it succeeds:
        a worker that is stopping still has the folder."""
        if self.is_open and self._folder.changed_at() is None:
            self._lose_folder()
        if self.is_open or self._asked == 0:
            return
        try:
            if not self._folder.claim():
                self._folder_was_lost = False
                return self._complain("another moe-gateway is using it")
            found = self._folder.scan()
            self._neighbours = self._folder.neighbours()
        except OSError as error:
            self._folder.close()
            return self._complain(f"{error.strerror}; check that folder")
        self.is_open = True
        twins = []
        self._folder_was_lost = False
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
        self._asked = budget
        self.budget = budget or 0
        if budget is None:
            with contextlib.suppress(OSError):
                self.budget = AUTO_BYTES
                free = shutil.disk_usage(self._folder.path).free
                self.budget = min(AUTO_BYTES, (free + self.nbytes) // 4)
        if not self._keep_budget(()) and self.writing:
            self.erase(self.writing)
        self._allow_saving_again()

    def watch(self) -> None:
        """Notices files that others have deleted. What is still resident is then saved again."""
        self._take_answers()
        changed_at = self._folder.changed_at()
        if self.is_open and changed_at is None:
            self._lose_folder()  # it is not made again at once, or `rm -r` might fail
        elif self._folder_was_lost and len(self._tree):
            self.open()
        elif self.is_open and changed_at != self._listed_at and not self._queries:
            self._listed_at = changed_at
            self._list_files()

    def measure_neighbours(self) -> None:
        """Measures other models' folders again, after some of their files have been erased."""

        def update(measured: dict[Path, Neighbour]) -> None:
            self._neighbours = {
                path: min(known, measured[path], key=lambda n: n.nbytes)  # a trim may be pending
                for path, known in self._neighbours.items()
                if path in measured
            }

        if self._neighbours:
            self._queries[self._files.in_background(self._folder.neighbours)] = update

    def begin(self, checkpoint: Checkpoint, protected: Collection[Checkpoint]) -> bool:
        """Starts to save it, or returns False if it cannot now. No other may be being written."""
        assert not self.writing
        self.open()
        checkpoint.tried = True
        self.changes += 1
        if checkpoint.saved or not self.is_saving:
            return checkpoint.saved
        if sum(map(file_bytes, checkpoint.blobs)) + _manifest_room(checkpoint) > self.budget:
            return False
        self._hold(checkpoint, _manifest_room(checkpoint))
        if not self._keep_budget(protected):
            self.erase(checkpoint)
            return False
        self.writing = checkpoint
        self._steps = self._write(checkpoint)
        return True

    @property
    def is_busy(self) -> bool:
        """The disk has not yet finished what `advance` last handed it."""
        return not all(future.done() for future in self._pending)

    def advance(self, seconds: float) -> None:
        """Waits this long at most for the disk, then hands it the next buffer's worth."""
        if not self.writing or wait(self._pending, seconds).not_done:
            return
        try:
            self._pending = [next(self._steps)]
        except StopIteration:
            self.writing = None
            self.changes += 1
        except OSError as error:
            self.erase(self.writing)
            self._allow_saving_again()
            if error.errno == errno.ENOENT:
                self.paused_until = time.time() + DELETED_RETRY_SECONDS
                return
            self.paused_until = time.time() + RETRY_SECONDS
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            remedy = "free some space there, or lower cache.prompts_disk"
            self._complain(f"{error.strerror}; {remedy if full else 'check that folder'}")

    def settle(self) -> None:
        """Returns once the files of what has been erased are gone."""
        self._files.settle()
        self._take_answers()

    def verify(self) -> None:
        """Waits for the disk. Afterwards, whatever counts as saved has its files as written."""
        self.open()
        if self.is_open:
            manifests = [self._folder.manifest_path(c) for c in self._manifest_bytes]
            self._look_for_lost_files(self._folder.damaged, manifests)
            self._look_for_lost_files(altered, self._files.stamps(self._blobs))
            self.settle()

    def read(self, targets: dict[Blob, int]) -> None:
        """Reads blobs to these addresses. Raises Unusable, after erasing every checkpoint that
        needs a damaged file."""
        if faults := self._files.read(targets):
            for checkpoint in list(self._manifest_bytes):
                if blob := next((blob for blob in checkpoint.blobs if blob in faults), None):
                    why = f"its blob {blob.name} {faults[blob]}"
                    log.warning("dropped the checkpoint %r, because %s", checkpoint.name, why)
                    self.erase(checkpoint)
                    checkpoint.tried = False
            raise Unusable
        self.read_bytes += sum(map(file_bytes, targets))

    def touch(self, checkpoint: Checkpoint) -> None:
        if checkpoint.saved and abs(checkpoint.used_at - checkpoint.dated_at) > DATE_SECONDS:
            checkpoint.dated_at = checkpoint.used_at
            self._files.in_background(os.utime, self._folder.manifest_path(checkpoint))

    def rewrite(self, checkpoint: Checkpoint) -> None:
        """Writes its manifest again, after its sessions have changed. If that fails the manifest
        goes, as `watch` will see."""
        if checkpoint is self.writing:
            self.erase(checkpoint)
            checkpoint.tried = False
        elif checkpoint.saved:
            self._write_manifest(checkpoint)
            self._keep_budget(())

    def erase(self, checkpoint: Checkpoint) -> None:
        """Deletes its files. It leaves the tree too, unless it is resident."""
        if checkpoint in self._manifest_bytes:
            self._files.in_background(delete_quietly, self._folder.manifest_path(checkpoint))
            for path in self._release(checkpoint):
                self._delete_blob(path)

    def close(self) -> None:
        if self.writing:
            self.erase(self.writing)
        self._files.close()
        self._folder.close()

    def _write(self, checkpoint: Checkpoint) -> Iterator[Future[Any]]:
        """Writes its files in steps. The manifest comes last, so it names only whole files."""
        if stamps := self._files.stamps(checkpoint.blobs):
            yield (check := self._files.in_background(altered, stamps))
            self._lose_files(check.result(), rewriting=checkpoint)
        fresh = [blob for blob in checkpoint.blobs if blob.checksums is None]
        yield from self._files.write(fresh)
        yield (commit := self._write_manifest(checkpoint))
        commit.result()
        self.written_bytes += sum(map(file_bytes, fresh))
        checkpoint.saved = checkpoint.tried = True
        self._complaint = ""

    def _write_manifest(self, checkpoint: Checkpoint) -> Future[None]:
        manifest = self._folder.manifest(checkpoint)
        self.own_bytes += len(manifest) - self._manifest_bytes[checkpoint]
        self._manifest_bytes[checkpoint] = len(manifest)
        self.written_bytes += len(manifest)
        checkpoint.dated_at = checkpoint.used_at
        checkpoint.has_new_sessions = False
        path = self._folder.manifest_path(checkpoint)
        stamps = self._files.stamps(checkpoint.blobs)
        return self._files.in_background(_commit, path, manifest, checkpoint.used_at, stamps)

    def _hold(self, checkpoint: Checkpoint, manifest_bytes: int) -> None:
        self._manifest_bytes[checkpoint] = manifest_bytes
        self.own_bytes += manifest_bytes
        self._blobs.update(checkpoint.blobs)
        for blob in checkpoint.blobs:
            self.own_bytes += 0 if blob.saved else file_bytes(blob)
            blob.saved += 1

    def _release(self, checkpoint: Checkpoint) -> list[Path]:
        """Takes it off the books, and returns the blobs' files that nothing needs any more."""
        if checkpoint is self.writing:
            self.writing = None
        self.own_bytes -= self._manifest_bytes.pop(checkpoint)
        unused = []
        for blob in checkpoint.blobs:
            blob.saved -= 1
            if not blob.saved:
                self.own_bytes -= file_bytes(blob)
                self._blobs.remove(blob)
                unused.append(self._files.disown(blob))
        checkpoint.saved = False
        checkpoint.name = new_name()
        if not checkpoint.resident and checkpoint in self._tree:
            self._tree.remove(checkpoint)
        self.changes += 1
        return unused

    def _delete_blob(self, path: Path) -> None:
        if path.name not in self._folder.left_alone:
            self._files.delete(path)

    def _list_files(self) -> None:
        expected = {self._files.name(blob) for blob in self._blobs if blob.checksums}
        expected |= {self._folder.manifest_path(c).name for c in self._manifest_bytes if c.saved}
        self._look_for_lost_files(_missing, self._folder.path, expected)

    def _look_for_lost_files(self, search: Callable[..., set[str]], *arguments: object) -> None:
        self._queries[self._files.in_background(search, *arguments)] = self._lose_files

    def _take_answers(self) -> None:
        for query in [query for query in self._queries if query.done()]:
            take = self._queries.pop(query)
            with contextlib.suppress(OSError):
                take(query.result())

    def _lose_files(self, names: Collection[str], rewriting: Checkpoint | None = None) -> None:
        """Erases the checkpoints that need these files, but for one that will write them anew."""
        if not names:
            return
        lost = {blob for blob in self._blobs if self._files.name(blob) in names}
        for checkpoint in list(self._manifest_bytes):
            whole = self._folder.manifest_path(checkpoint).name not in names
            if checkpoint is not rewriting and not (whole and lost.isdisjoint(checkpoint.blobs)):
                self.erase(checkpoint)
                checkpoint.tried = False
        for blob in lost & self._blobs:
            self._delete_blob(self._files.disown(blob))

    def _lose_folder(self) -> None:
        """Forgets every file. Nothing is deleted, since the folder in its place may be a copy."""
        log.warning("%r was deleted or replaced", str(self._folder.path))
        if self.writing:
            self.erase(self.writing)
        for checkpoint in list(self._manifest_bytes):
            self._release(checkpoint)
        self._folder.close()
        self._neighbours = {}
        self._queries = {}
        self.is_open = False
        self._folder_was_lost = True
        self.paused_until = 0

    def _allow_saving_again(self) -> None:
        for checkpoint in self._tree:
            checkpoint.tried = False
        self.changes += 1

    def _keep_budget(self, protected: Collection[Checkpoint]) -> bool:
        now = time.time()
        while (excess := self.nbytes - self.budget) > 0 or self._has_too_many:
            saved = [checkpoint for checkpoint in self._manifest_bytes if checkpoint.saved]
            spare = [checkpoint for checkpoint in saved if checkpoint not in protected]
            own_bytes = self.own_bytes if saved else 0  # a first checkpoint always gets room
            if excess > 0 and (trim := neighbour_to_trim(self._neighbours, excess, own_bytes, now)):
                self._trim_neighbour(*trim)
            elif spare:
                self.erase(min(spare, key=lambda checkpoint: worth_on_disk(checkpoint, now)))
            else:
                return False
        return True

    @property
    def _has_too_many(self) -> bool:
        return len(self._manifest_bytes) > MOST_CHECKPOINTS

    def _trim_neighbour(self, path: Path, most_bytes: int) -> None:
        self._files.in_background(trim_folder, path, most_bytes)
        self._neighbours[path].nbytes = most_bytes
        if not most_bytes:
            del self._neighbours[path]
        self.measure_neighbours()  # whole checkpoints go, so it may free more

    def _complain(self, why: str) -> None:
        if why != self._complaint:
            log.warning("checkpoints are not being saved in %r: %s", str(self._folder.path), why)
        self._complaint = why


def _commit(path: Path, manifest: bytes, used_at: float, stamps: dict[str, Stamp]) -> None:
    try:
        if altered(stamps):
            raise FileNotFoundError(errno.ENOENT, "a blob has gone")
        write_atomically(path, manifest, used_at)
    except OSError:
        delete_quietly(path)
        raise


def _missing(folder: Path, expected: set[str]) -> set[str]:
    return expected.difference(os.listdir(folder))


def _manifest_room(checkpoint: Checkpoint) -> int:
    """An upper bound on the bytes of its manifest."""
    entries = sum(48 + (blob.nbytes >> 18) for blob in checkpoint.blobs)
    ids = [*checkpoint.sessions, *checkpoint.parents, *checkpoint.parents.values()]
    names = sum(4 * len(name) + 8 for name in (checkpoint.scope, *ids))
    return 256 + 4 * checkpoint.length + entries + names
