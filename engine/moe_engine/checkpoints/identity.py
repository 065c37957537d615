"""The key of everything that decides a checkpoint's bytes."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from moe_engine.models.base import Model
from moe_engine.shards import SHARD_STRIDE

# What the bytes of KV pages and recurrent states mean. Kernels may change their rounding freely.
# Another layout, or another recipe for the key, would strand the files that users have: convert
# those when they are read. tests/checkpoints/test_releases.py opens the files of each version.
LAYOUT_VERSION = 1

SAMPLED_TENSORS = 32
SAMPLE_BYTES = 1024
HEADER_PIECE_BYTES = 1 << 20


def numbers_key(model: Model, kv_type: str, device: str) -> bytes:
    """Hashing 22 GB would take a minute, so each file is known by its size, its time of change,
    its header and samples of its weights."""
    settings = f"{LAYOUT_VERSION} {kv_type} {model.experts.used} {device}"
    if model.experts.required < model.experts.used:
        settings += f" required={model.experts.required}"
    if model.draft_head:
        settings += " drafts"
    digest = hashlib.sha256(settings.encode())
    places = sorted(divmod(tensor.offset, SHARD_STRIDE) for tensor in model.file.tensors.values())
    for index, path in enumerate(model.file.paths):
        for piece in _evidence(path, [offset for shard, offset in places if shard == index]):
            digest.update(piece)
    return digest.digest()


def _evidence(path: Path, offsets: list[int]) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as stream:
        fd = stream.fileno()
        status = os.fstat(fd)
        yield f" {status.st_size} {status.st_mtime_ns}\n".encode()
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        header_bytes = offsets[0] if offsets else status.st_size
        for start in range(0, header_bytes, HEADER_PIECE_BYTES):
            yield os.pread(fd, min(HEADER_PIECE_BYTES, header_bytes - start), start)
        for offset in offsets[:: -(-len(offsets) // SAMPLED_TENSORS) or 1]:
            yield os.pread(fd, SAMPLE_BYTES, offset)
