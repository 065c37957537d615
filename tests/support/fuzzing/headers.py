"""GGUF headers as JSON, so that a fuzzer changes their keys and shapes and keeps them readable."""

import math
import struct

from moe_engine.model_file.formats import FORMATS, I32
from moe_engine.model_file.shards import SHARD_STRIDE

_WHOLE_KEYS = ("general.", "tokenizer.", "split.")
_STRING, _ARRAY = 8, 9
_NUMBERS = {bool: (7, "?"), int: (11, "q"), float: (12, "d")}
_UNSIGNED = 10, "Q"


def described(blueprint, with_vocabulary=False):
    """Keys lose the architecture's name, so that they fit any other."""
    keys = {
        key.removeprefix(f"{blueprint.architecture}."): getattr(
            value, "tolist", lambda v=value: v
        )()
        for key, value in blueprint.fields.items()
        if with_vocabulary or not key.startswith("tokenizer.")
    }
    tensors = {t.name: [int(t.type), *t.shape] for t in blueprint.tensors}
    return {"architecture": blueprint.architecture, "keys": keys, "tensors": tensors}


def write_described(path, header):
    """Writes the header in front of a hole. False if no GGUF file could hold it."""
    try:
        packed, data_bytes = _packed(**header)
    except (TypeError, ValueError, LookupError, AttributeError, struct.error):
        return False
    with path.open("wb") as file:
        file.write(packed)
        file.truncate(len(packed) + min(32 + data_bytes, SHARD_STRIDE // 4))
    return True


def _packed(architecture, keys, tensors):
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), 1 + len(keys))]
    for key, value in {"general.architecture": architecture, **keys}.items():
        parts += _string(key if key.startswith(_WHOLE_KEYS) else f"{architecture}.{key}")
        parts += _value(value)
    offset = 0
    for name, (kind, *shape) in tensors.items():
        parts += _string(name)
        parts.append(struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset))
        offset += FORMATS.get(kind, I32).row_bytes(math.prod(shape))
        offset += -offset % 32
    return b"".join(parts), offset


def _string(text):
    data = text.encode(errors="surrogatepass")
    return struct.pack("<Q", len(data)), data


def _value(value):
    items = value if isinstance(value, list) else [value]
    [kind] = set(map(type, items)) or [int]
    if kind is str:
        number, body = _STRING, [part for item in items for part in _string(item)]
    else:
        is_large = kind is int and max(items, default=0) >> 63 > 0
        number, code = _UNSIGNED if is_large else _NUMBERS[kind]
        body = [struct.pack(f"<{len(items)}{code}", *items)]
    if isinstance(value, list):
        return struct.pack("<IIQ", _ARRAY, number, len(items)), *body
    return struct.pack("<I", number), *body
