"""When a chunk is cut in two, so that its first part is computed while the disk still reads the
n-grams of the rest. That changes no bit, and costs one more sweep through the experts."""

from __future__ import annotations

from typing import Protocol

# Of either part. A much shorter rest would go to decode steps, which round differently on a GPU.
LEAST_PART_TOKENS = 512
# A lead-in has a quarter of the tokens. A longer one waits longer to begin, and a shorter one hides
# less of its sweep behind its own products.
LEAD_IN_DIVISOR = 4
LEAST_CHUNK_SECONDS = 0.1  # that another chunk costs even if every expert is on the device


class Arrivals(Protocol):
    """The rows of a chunk's tokens, which come in order."""

    @property
    def arrived_tokens(self) -> int: ...

    def seconds_until(self, tokens: int) -> float: ...


def is_long(tokens: int) -> bool:
    """Whether a chunk may wait long enough for its n-grams that anything is done about it."""
    return tokens >= LEAD_IN_DIVISOR * LEAST_PART_TOKENS


def lead_in_tokens(tokens: int, cut: int, rows: Arrivals, sweep_seconds: float) -> int:
    """How many of a chunk's tokens go first: all, or a multiple of `cut`."""
    if not is_long(tokens):
        return tokens
    first = max(tokens // LEAD_IN_DIVISOR, rows.arrived_tokens) // cut * cut
    if tokens - first < LEAST_PART_TOKENS:
        return tokens
    spared = rows.seconds_until(tokens) - rows.seconds_until(first)
    return first if spared > max(sweep_seconds, LEAST_CHUNK_SECONDS) else tokens
