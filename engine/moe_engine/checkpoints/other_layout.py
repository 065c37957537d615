"""Resumes from checkpoints of this model whose bytes are laid out in another way.

They have a key and a folder of their own, which this module only reads. The budget, expiry and
erasing treat it as they do another model's.
"""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod

from moe_engine.checkpoints.folder import Folder
from moe_engine.checkpoints.tree import Checkpoint, PrefixTree, Tokens
from moe_engine.host.private_files import Unusable
from moe_engine.runner.sequences import Sequence

log = logging.getLogger(__name__)

READS_FOR_A_PREFILL = 32  # reading this many tokens takes less time than prefilling one


class OtherLayout(ABC):
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._tree = PrefixTree()
        self._has_states = False
        for checkpoint, tokens in folder.peek():
            self._has_states |= bool(checkpoint.state)
            known = self._tree.match(checkpoint.scope, tokens, partly=False)
            if not known or known[1] < len(tokens):
                self._tree.insert(checkpoint, tokens)

    def match(self, scope: str, tokens: Tokens, cached: int) -> tuple[Checkpoint, int] | None:
        """The longest prefix that is held, if it is worth reading when `cached` tokens are not."""
        match = self._tree.match(scope, tokens, partly=not self._has_states)
        return match if match and READS_FOR_A_PREFILL * (match[1] - cached) >= match[1] else None

    def restore(self, sequence: Sequence, checkpoint: Checkpoint, length: int) -> None:
        """Fills a new sequence that has the pages for `length` tokens. Raises Unusable."""
        try:
            self._fill(sequence, checkpoint, length)
        except Unusable as why:
            log.warning("passed over the checkpoint %r, because a blob %s", checkpoint.name, why)
            self._tree.remove(checkpoint)
            raise

    def forget(self, session: str | None) -> None:
        """Forgets a session's checkpoints, or with None all. The gateway erases their files."""
        for checkpoint in self._tree:
            checkpoint.sessions -= {session}
            if session is None or not checkpoint.sessions:
                self._tree.remove(checkpoint)

    @abstractmethod
    def _fill(self, sequence: Sequence, checkpoint: Checkpoint, length: int) -> None:
        """Puts the checkpoint's bytes where the sequence wants them. Raises Unusable."""
