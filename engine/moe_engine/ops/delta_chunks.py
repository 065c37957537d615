"""The scratch in which a GPU prepares the chunks of a DeltaNet layer's prompt."""

from __future__ import annotations

from typing import NamedTuple

from moe_engine._native import DELTA_CHUNK, DELTA_DIRECTIONS_BYTES, DELTA_MIXING_BYTES
from moe_engine.arithmetic import ceil_div
from moe_engine.memory.scratch import Scratch
from moe_engine.ops.tensors import DeltaRule


class PreparedChunks(NamedTuple):
    """Arrays of the structs in delta_prompt.cu."""

    directions: int  # [chunks, key_heads]
    mixings: int  # [chunks, value_heads]


def empty_chunks(scratch: Scratch, layer: DeltaRule, rows: int) -> PreparedChunks:
    chunks = ceil_div(rows, DELTA_CHUNK)
    return PreparedChunks(
        scratch.take(chunks * layer.key_heads * DELTA_DIRECTIONS_BYTES),
        scratch.take(chunks * layer.value_heads * DELTA_MIXING_BYTES),
    )
