"""Activations, allocated like a stack."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from moe_engine.arithmetic import round_up
from moe_engine.memory.arena import Arena
from moe_engine.memory.base import MIB, Block

ALIGNMENT = 256
SMALLEST_BLOCK = 32 * MIB


class Scratch:
    """`with scratch:` frees, at its end, what was taken inside it.

    The first block is for decode and stays, since graphs keep its addresses. Prefill borrows more.
    """

    def __init__(self, arena: Arena, decode_bytes: int) -> None:
        self._arena = arena
        self._blocks = [arena.allocate("scratch", decode_bytes) if decode_bytes else Block(0, 0)]
        self._used = [0]
        self._marks: list[list[int]] = []
        self._may_grow = True

    def take(self, nbytes: int) -> int:
        nbytes = round_up(nbytes, ALIGNMENT)
        for i, block in enumerate(self._blocks):
            if self._used[i] + nbytes <= block.nbytes:
                self._used[i] += nbytes
                return block.address + self._used[i] - nbytes
        assert self._may_grow, "a decode step outgrew its scratch"
        self._blocks.append(self._arena.allocate("scratch", max(nbytes, SMALLEST_BLOCK)))
        self._used.append(nbytes)
        return self._blocks[-1].address

    @contextmanager
    def frozen(self) -> Iterator[None]:
        self._may_grow = False
        try:
            yield
        finally:
            self._may_grow = True

    @property
    def borrowed_bytes(self) -> int:
        return sum(block.nbytes for block in self._blocks[1:])

    def trim(self) -> None:
        """Returns the borrowed blocks."""
        while len(self._blocks) > 1:
            self._used.pop()
            self._arena.free(self._blocks.pop())

    def __enter__(self) -> None:
        self._marks.append(self._used.copy())

    def __exit__(self, *_: object) -> None:
        mark = self._marks.pop()
        self._used = mark + [0] * (len(self._blocks) - len(mark))
