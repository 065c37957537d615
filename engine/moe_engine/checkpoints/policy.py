"""Which checkpoint to give up, and when to write one. Decisions over counts and times only."""

from __future__ import annotations

import math
from collections.abc import Callable

from moe_engine.checkpoints.blobs import Blob
from moe_engine.checkpoints.tree import Checkpoint

# A checkpoint left unused for this long is worth half as much.
MEMORY_SECONDS = 300
DISK_SECONDS = 86_400
UNLIKELY = 0.1  # the chance of an edit or a retry, against that of a next turn
SAVED_DISCOUNT = 0.25  # reading a file again costs less than computing it again

# A file is written once its conversation has paused for a time that falls with the tokens at
# stake. With Qwen3.6's 66 MB of state: 9 s for 2,048 new tokens, 80 s for 200.
LEAST_PAUSE_SECONDS = 1.0
PATIENCE_BYTES_PER_TOKEN_SECOND = 4096
MOST_UNSAVED_TOKENS = 4096


def is_likely(checkpoint: Checkpoint) -> bool:
    """The end of a conversation, a system prompt, or a place where conversations have parted."""
    return not checkpoint.side and (checkpoint.preamble or len(checkpoint.children) != 1)


def worth_in_memory(checkpoint: Checkpoint, now: float) -> float:
    freed = _freed_bytes(checkpoint, lambda blob: blob.resident + blob.readers)
    worth = _expected_tokens(checkpoint, lambda other: other.resident or other.saved) / freed
    age = max(now - checkpoint.used_at, 0)
    return worth * (SAVED_DISCOUNT if checkpoint.saved else 1) / (1 + age / MEMORY_SECONDS)


def worth_on_disk(checkpoint: Checkpoint, now: float) -> float:
    freed = _freed_bytes(checkpoint, lambda blob: blob.saved)
    worth = _expected_tokens(checkpoint, lambda other: other.saved) / freed
    return worth / (1 + max(now - checkpoint.used_at, 0) / DISK_SECONDS)


def save_at(checkpoint: Checkpoint) -> float:
    if checkpoint.saved or not is_likely(checkpoint):
        return math.inf
    tokens = _gain(checkpoint, lambda other: other.saved)
    if checkpoint.ending and tokens >= MOST_UNSAVED_TOKENS:
        return 0  # at once, since a busy agent may never pause
    overhead = checkpoint.pages[-1].nbytes + (checkpoint.state.nbytes if checkpoint.state else 0)
    patience = overhead / tokens / PATIENCE_BYTES_PER_TOKEN_SECOND
    return checkpoint.used_at + LEAST_PAUSE_SECONDS + patience


def last_saves(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """What to write before stopping, the most urgent first. The checkpoint before a
    conversation's end serves a retry, and a client that returns the last reply changed."""
    likely = [checkpoint for checkpoint in checkpoints if is_likely(checkpoint)]
    likely.sort(key=lambda checkpoint: (bool(checkpoint.children), -checkpoint.used_at))
    before = [end.parent for end in likely if end.parent and end.state and not end.children]
    return [checkpoint for checkpoint in likely + before if checkpoint.resident]


def _gain(checkpoint: Checkpoint, kept: Callable[[Checkpoint], bool]) -> int:
    """The tokens that would have to be read again without it."""
    others = (node for node in checkpoint.lineage() if node is not checkpoint and kept(node))
    return checkpoint.length - next((node.length for node in others), 0)


def _expected_tokens(checkpoint: Checkpoint, kept: Callable[[Checkpoint], bool]) -> float:
    if not checkpoint.state and any(map(kept, checkpoint.children)):
        return 0  # without recurrent state, a longer checkpoint serves every prefix
    if not is_likely(checkpoint):
        return _gain(checkpoint, kept) * UNLIKELY
    # Unlikely ones go first, so the end of a short reply must not count on the snapshot before it.
    return _gain(checkpoint, lambda other: kept(other) and is_likely(other))


def _freed_bytes(checkpoint: Checkpoint, holders: Callable[[Blob], int]) -> int:
    """Shared pages come first, so its own are found from the end."""
    freed = 1 + (checkpoint.state.nbytes if checkpoint.state else 0)
    for page in reversed(checkpoint.pages):
        if holders(page) > 1:
            break
        freed += page.nbytes
    return freed
