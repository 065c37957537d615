"""Where a layer's experts lie in the file, and how one lies in a slot."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from moe_engine import _native
from moe_engine.disk import SECTOR
from moe_engine.formats import Format
from moe_engine.gguf_file import GgufFile
from moe_engine.memory.base import round_up
from moe_engine.ops.tensors import MAX_ROWS

# Prompts hold this many experts at a time, while some are read, copied or computed.
STREAMED_EXPERTS = 64
MOVING_EXPERTS = 16  # RAM slots beyond the working set, so that promotion never stops


@dataclass(frozen=True)
class Part:
    """The gate, up or down matrices of a layer's experts."""

    format: Format
    rows: int
    width: int
    offset: int
    stride: int

    @property
    def nbytes(self) -> int:
        return self.rows * self.format.row_bytes(self.width)

    @property
    def slot_bytes(self) -> int:
        """Direct reads land at the file's offset within a sector, whatever that is."""
        return round_up(self.nbytes, SECTOR) + SECTOR


@dataclass(frozen=True)
class LayerExperts:
    gate: Part
    up: Part
    down: Part

    @property
    def parts(self) -> tuple[Part, Part, Part]:
        return self.gate, self.up, self.down

    def places(self, expert: int) -> Iterator[tuple[int, int, int]]:
        """For each part, where it starts in the file and in a slot, and its bytes."""
        at = 0
        for part in self.parts:
            offset = part.offset + expert * part.stride
            yield offset, at + offset % SECTOR, part.nbytes
            at += part.slot_bytes

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def slot_bytes(self) -> int:
        return sum(part.slot_bytes for part in self.parts)


def find_experts(file: GgufFile, layer: int, count: int, hidden: int, width: int) -> LayerExperts:
    def part(name: str, rows: int, inputs: int, pieces: int = 1, index: int = 0) -> Part:
        info = file.tensor(f"blk.{layer}.ffn_{name}_exps.weight", count, pieces * rows, inputs)
        nbytes = rows * info.row_bytes
        return Part(info.format, rows, inputs, info.offset + index * nbytes, pieces * nbytes)

    if f"blk.{layer}.ffn_gate_up_exps.weight" in file.tensors:
        gate, up = (part("gate_up", width, hidden, 2, index) for index in range(2))
    else:
        gate, up = part("gate", width, hidden), part("up", width, hidden)
    return LayerExperts(gate, up, part("down", hidden, width))


@dataclass(frozen=True)
class Pool:
    """The experts of all layers that need slots of one size."""

    slot_bytes: int
    experts: int
    least_ram_slots: int


class ExpertLayout:
    def __init__(self, layers: Sequence[LayerExperts], per_layer: int, used: int) -> None:
        self.layers, self.per_layer, self.used = layers, per_layer, used
        self.required = used  # of a token's best experts; decoding skips others that are on disk
        self.working_slots = min(per_layer, max(STREAMED_EXPERTS, MAX_ROWS * used))
        sizes = [layer.slot_bytes for layer in layers]
        self.pools = []
        for size in sorted(set(sizes)):
            experts = sizes.count(size) * per_layer
            self.pools.append(
                Pool(size, experts, min(experts, self.working_slots + MOVING_EXPERTS))
            )

    @property
    def nbytes(self) -> int:
        return sum(pool.slot_bytes * pool.experts for pool in self.pools)

    @property
    def least_ram_bytes(self) -> int:
        return sum(pool.slot_bytes * pool.least_ram_slots for pool in self.pools)

    def create_store(self, reader: Any) -> Any:
        sizes = [pool.slot_bytes for pool in self.pools]
        layouts = []
        for layer in self.layers:
            parts, at = [], 0
            for p in layer.parts:
                parts.append(
                    _native.Part(p.format.id, p.rows, p.width, p.offset, p.stride, p.nbytes, at)
                )
                at += p.slot_bytes
            layouts.append(_native.LayerLayout(sizes.index(at), parts))
        return _native.ExpertStore(reader, layouts, sizes, self.per_layer, self.working_slots)
