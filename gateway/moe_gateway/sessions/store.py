"""Sessions on disk, one file each, written by a thread of their own."""

import contextlib
import logging
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from moe_engine.checkpoints.envelope import (
    Envelope,
    Unusable,
    delete_quietly,
    make_private_folder,
    write_atomically,
)
from moe_gateway.sessions.session import Session

log = logging.getLogger(__name__)

VERSION = 1
SUFFIX = ".session"
FORGET_OTHERS_SECONDS = 30 * 86_400


class SessionStore:
    """`key` stands for the vocabulary and the template, which stored tokens depend on."""

    def __init__(self, root: Path, key: bytes) -> None:
        self._root, self._folder = root, root / key[:8].hex()
        self._envelope = Envelope(b"MOE-SESS", VERSION, key)
        self._thread = ThreadPoolExecutor(1, "sessions")
        self._failing = False

    def load(self) -> list[Session]:
        sessions = []
        with contextlib.suppress(OSError):
            for folder in self._root.iterdir():
                stale = time.time() - folder.stat().st_mtime > FORGET_OTHERS_SECONDS
                if stale and folder != self._folder:
                    shutil.rmtree(folder, ignore_errors=True)
            for path in sorted(self._folder.iterdir()):
                try:
                    session = self._envelope.read(path, Session)
                    if path.name != session.id + SUFFIX:
                        raise Unusable("it is half written, or a copy")
                    sessions.append(session)
                except Unusable as why:
                    log.warning("dropped the session file %r, because %s", path.name, why)
                    delete_quietly(path)
        return sessions

    def save(self, session: Session) -> None:
        self._thread.submit(self._write, session.id, self._envelope.seal(session))

    def erase(self, id: str | None) -> Future[None]:
        """None erases all, those of other models too."""
        if id is None:
            return self._thread.submit(shutil.rmtree, self._root, True)
        return self._thread.submit(delete_quietly, self._folder / (id + SUFFIX))

    def _write(self, id: str, data: bytes) -> None:
        try:
            make_private_folder(self._folder)
            write_atomically(self._folder / (id + SUFFIX), data)
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning("sessions are not being saved in %s: %s", self._folder, error.strerror)
            self._failing = True
