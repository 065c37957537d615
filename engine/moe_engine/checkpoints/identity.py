"""The key of everything that decides a checkpoint's bytes."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from moe_engine import _native
from moe_engine.gguf_file import GgufFile

SAMPLED_TENSORS = 32
SAMPLE_BYTES = 1024
_ARITHMETIC = ("include/*.h", "ops/cuda/kernels/*", "models/*.py")


def numbers_key(file: GgufFile, *settings: str) -> bytes:
    """Hashing 22 GB would take a minute, so the model is known by its size, its time of change,
    its header and samples of its weights. The engine is known by its kernels."""
    digest = hashlib.sha256()
    tensors = list(file.tensors.values())
    keys = {key: value for key, value in file.metadata.items() if not key.startswith("tokenizer.")}
    with file.path.open("rb", buffering=0) as stream:
        status = os.fstat(stream.fileno())
        digest.update(ascii((settings, status.st_size, status.st_mtime_ns, keys)).encode())
        digest.update(ascii([(t.name, t.shape, t.format.name, t.offset) for t in tensors]).encode())
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for tensor in tensors[:: -(-len(tensors) // SAMPLED_TENSORS)]:
            digest.update(os.pread(stream.fileno(), SAMPLE_BYTES, tensor.offset))
    package = Path(__file__).parents[1]
    sources = sorted(path for pattern in _ARITHMETIC for path in package.glob(pattern))
    for path in (*sources, Path(_native.__file__)):
        digest.update(path.read_bytes())
    return digest.digest()
