"""The key and the folder of everything that decides a checkpoint's bytes."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from moe_engine.arithmetic import ceil_div
from moe_engine.cache_folder.ownership import folder_name
from moe_engine.checkpoints.lineage import is_unchanged, lineage_of
from moe_engine.model_file.header import GgufFile
from moe_engine.model_file.shards import SHARD_STRIDE
from moe_engine.models.base import Model
from moe_engine.models.header import Header
from moe_engine.models.rope import read_base, read_scaling
from moe_engine.protocol import EngineSettings

# What the bytes of KV pages and recurrent states mean. Kernels may change their rounding freely.
# Another layout, or another recipe for the key, would strand the files that users have: convert
# those when they are read. tests/system/test_releases.py opens the files of each version.
LAYOUT_VERSION = 1

SAMPLED_TENSORS = 32
SAMPLE_BYTES = 1024
HEADER_PIECE_BYTES = 1 << 20
# For recognising a renamed model. The gateway ends a worker that is silent for much longer.
PATIENCE_AT_START_SECONDS = 90
PATIENCE_WHILE_SERVING_SECONDS = 2


class Place(NamedTuple):
    folder: Path
    key: bytes  # that its checkpoints carry


class Places(NamedTuple):
    own: Place
    twin: Place | None  # of those made with an MTP head if the model has none, or the reverse
    paged_windows: Place | None  # of those made without the model's rings


def find_places(
    model: Model, settings: EngineSettings, device: str, serving: bool = False
) -> Places:
    """Where this model's checkpoints are kept. Models that look alike have the same key, but never
    the same folder."""
    assert settings.checkpoint_dir
    root = Path(settings.checkpoint_dir)
    file = model.headless.file
    lineage = lineage_of(
        file,
        hash_with_evidence(b"", file),
        Path(settings.cache_dir, "lineages") if settings.cache_dir else None,
        PATIENCE_WHILE_SERVING_SECONDS if serving else PATIENCE_AT_START_SECONDS,
    )

    def place(key: bytes) -> Place:
        folder = root / folder_name(key, lineage.name)
        if is_unchanged(file) and not os.path.lexists(folder):
            with contextlib.suppress(OSError):  # there is none, or another gateway has it
                _adopt(root / key[:8].hex(), folder, lineage.unchanged_since_ns)
        return Place(folder, key)

    def place_of(variant: Model) -> Place:
        key = numbers_key(variant, settings.kv_type, device)
        return place(hashlib.sha256(key + b" rings").digest() if variant.rings else key)

    return Places(
        own=place_of(model),
        twin=place_of(model.swapped()) if model.twin else None,
        paged_windows=place(numbers_key(model.headless, settings.kv_type, device))
        if model.rings
        else None,
    )


def numbers_key(model: Model, kv_type: str, device: str) -> bytes:
    """A hash of the settings, and of each file's size, time, header and samples of its weights.
    A head's own file is no part of it: another head's keys and values only make worse guesses."""
    settings = f"{LAYOUT_VERSION} {kv_type} {model.experts.used} {device}"
    if model.experts.required < model.experts.used:
        settings += f" required={model.experts.required}"
    if model.draft_head:
        settings += " drafts"
    if _was_misread(model.headless):
        settings += " reread"
    return hash_with_evidence(settings.encode(), model.headless.file)


def _was_misread(model: Model) -> bool:
    """Whether the file has something that release 0.1.0 passed over, and that changes logits."""
    header = Header(model.file)
    rope_base = read_base(header)

    def stated(key: str, neutral: object) -> object:
        return model.file.metadata.get(header.key(key), neutral)

    scaling, factor = read_scaling(header)
    alternating = [layer % 2 == 0 for layer in range(len(model.layers))]
    return (
        (scaling == "linear" and factor != 1)
        or model.config.router.scale != 1
        or stated("rope.scaling.attn_factor", 1) != 1
        or stated("rope.freq_base_swa", rope_base) != rope_base
        or stated("attention.sliding_window_pattern", 2) not in (2, alternating)
        or any(
            name.endswith(".bias")
            and name.removesuffix("bias") + "weight" not in model.file.tensors
            for name in model.file.tensors
            if ".ssm_dt." not in name
        )  # the biases of a joined matrix's parts
    )


def _adopt(old: Path, new: Path, unchanged_since_ns: int) -> None:
    """Renames a folder of release 0.1.0, which named them after the key alone. It goes to the first
    model that asks, unless that model's file changed after the oldest file in it was written."""
    fd = os.open(old, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if all(path.lstat().st_ctime_ns >= unchanged_since_ns for path in old.iterdir()):
            old.rename(new)
    finally:
        os.close(fd)


def hash_with_evidence(start: bytes, file: GgufFile) -> bytes:
    """Hashes `start` with each file's size, time, header and samples of its weights."""
    digest = hashlib.sha256(start)
    places = sorted(divmod(tensor.offset, SHARD_STRIDE) for tensor in file.tensors.values())
    for index, path in enumerate(file.paths):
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
        stride = max(1, ceil_div(len(offsets), SAMPLED_TENSORS))
        for offset in offsets[::stride]:
            yield os.pread(fd, SAMPLE_BYTES, offset)
