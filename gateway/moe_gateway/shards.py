"""Joins the shards of a GGUF model into one file, which is what the engine reads."""

import os
import shutil
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_engine.errors import UserError
from moe_engine.gguf_file import MAX_ENTRIES, Header, check_signature
from moe_engine.memory.base import round_up

COPY_BYTES = 4 << 20


@dataclass(frozen=True)
class _Shard:
    keys: list[bytes]  # as they are stored, without those that say it is a shard
    tensors: list[tuple[bytes, int]]  # each stored entry up to its offset, and the offset
    alignment: int
    data_start: int
    data_bytes: int


def begin_join(shards: Sequence[Path], joined: Path) -> None:
    """Writes the whole header, and leaves a hole for the weights."""
    first = _read(shards[0])
    entries, size = [], 0
    for shard in (first, *(_read(path, first.alignment) for path in shards[1:])):
        entries += [entry + struct.pack("<Q", size + offset) for entry, offset in shard.tensors]
        size += shard.data_bytes
    head = struct.pack("<4sIQQ", b"GGUF", 3, len(entries), len(first.keys))
    with (unfinished := joined.with_suffix(".header")).open("wb") as out:
        out.writelines((head, *first.keys, *entries))
        out.truncate(round_up(out.tell(), first.alignment) + size)
        os.fsync(out.fileno())
    unfinished.rename(joined)


def finish_join(shards: Sequence[Path], joined: Path) -> None:
    """Each shard is removed once it has been copied, so this needs room for only one more. After
    an interruption, those that are left fill the end of the file."""
    alignment = _read(joined).alignment
    left = [(path, _read(path, alignment)) for path in shards if path.exists()]
    at = joined.stat().st_size - sum(shard.data_bytes for _, shard in left)
    for path, shard in left:
        with path.open("rb") as source, joined.open("r+b") as out:
            source.seek(shard.data_start)
            out.seek(at)
            shutil.copyfileobj(source, out, COPY_BYTES)
            out.flush()
            os.fsync(out.fileno())
        path.unlink()
        at += shard.data_bytes


def _read(path: Path, alignment: int | None = None) -> _Shard:
    """`alignment` is the first shard's, which all must have."""
    with path.open("rb", buffering=0) as stream:
        header = Header(path, stream)
        check_signature(header)
        tensor_count, key_count = (header.count(what, MAX_ENTRIES) for what in ("tensors", "keys"))
        keys, tensors, own = [], [], 32
        for _ in range(key_count):
            start, key, value = header.at, header.string(), header.value()
            if key == "general.alignment":
                own = value
            if not key.startswith("split."):
                keys.append(bytes(header.data[start : header.at]))
        for _ in range(tensor_count):
            start, _ = header.at, header.string()
            header.skip(8 * header.count("dimensions in a tensor", 4, "I") + 4)
            tensors.append((bytes(header.data[start : header.at]), header.numbers("Q", 1)[0]))
    if type(own) is not int or own < 1 or own != (alignment or own):
        raise UserError(
            f"{path} has an unusual alignment; join the shards with `llama-gguf-split --merge`"
        )
    start = round_up(header.at, own)
    return _Shard(keys, tensors, own, start, round_up(max(header.size - start, 0), own))
