"""Where a layer's experts lie in the file, and how one lies in a slot."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from moe_engine import _native
from moe_engine._native import MAX_ROWS, SECTOR
from moe_engine.arithmetic import round_up
from moe_engine.experts.numbering import ExpertNumbering
from moe_engine.memory.base import MIB
from moe_engine.model_file.formats import F32, Format
from moe_engine.model_file.header import GgufFile

# A prefill holds this many experts at a time, while some are read, copied or computed.
STREAMED_EXPERTS = 64
GROUP_EXPERTS = 16  # of those, the most that travel together; their gates and ups fill a launch
GROUP_BYTES = 64 * MIB
LEAST_GROUP_PAIRS = 1024  # (row, expert) pairs that a group's buffers hold, however few the rows
MOVING_EXPERTS = 16  # RAM slots beyond the working set, so that promotion never stops


class Activation(Enum):
    """How a block joins its gate and up products: `activate` in include/exact.h."""

    SWIGLU = _native.SWIGLU
    CLAMPED_SWIGLU = _native.CLAMPED_SWIGLU  # gpt-oss's
    LIMITED_SWIGLU = _native.LIMITED_SWIGLU  # silu(min(gate, 10)) * clamp(up, -10, 10)
    GEGLU = _native.GEGLU  # gelu(gate) * up, with GELU in its tanh form


@dataclass(frozen=True)
class SlotPart:
    """The gate, up or down matrices of a layer's experts, or their biases."""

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
        """Its room in a slot. Direct reads land at the file's offset within a sector."""
        return round_up(self.nbytes, SECTOR) + SECTOR


@dataclass(frozen=True)
class LayerExperts:
    gate: SlotPart
    up: SlotPart
    down: SlotPart
    biases: tuple[SlotPart, ...] = ()  # none, or one for each matrix
    activation: Activation = Activation.SWIGLU

    @property
    def matrices(self) -> tuple[SlotPart, SlotPart, SlotPart]:
        return self.gate, self.up, self.down

    def places(self, expert: int) -> Iterator[tuple[int, int, int]]:
        """For each part, where it starts in the file and in a slot, and its bytes."""
        at = 0
        for part in self.parts:
            offset = part.offset + expert * part.stride
            yield offset, at + offset % SECTOR, part.nbytes
            at += part.slot_bytes

    @property
    def parts(self) -> tuple[SlotPart, ...]:
        return *self.matrices, *self.biases

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @cached_property
    def slot_bytes(self) -> int:
        return sum(part.slot_bytes for part in self.parts)


def find_experts(
    file: GgufFile, layer: int, count: int, hidden: int, width: int, activation: Activation
) -> LayerExperts:
    """Finds a layer's experts in the file. A dense model's block counts as its one expert."""
    suffix = "_exps" if count > 1 else ""

    def part(name: str, rows: int, inputs: int, pieces: int = 1, index: int = 0) -> SlotPart:
        info = file.tensor(f"blk.{layer}.ffn_{name}{suffix}.weight", count, pieces * rows, inputs)
        nbytes = rows * info.row_bytes
        return SlotPart(info.format, rows, inputs, info.offset + index * nbytes, pieces * nbytes)

    def bias(name: str, rows: int) -> SlotPart:
        info = file.tensor(f"blk.{layer}.ffn_{name}{suffix}.bias", count, rows)
        if info.format != F32:
            raise file.damaged(f"its tensor {info.name} is {info.format.name} instead of F32")
        return SlotPart(F32, 1, rows, info.offset, info.row_bytes)

    biases: tuple[SlotPart, ...] = ()
    if f"blk.{layer}.ffn_down{suffix}.bias" in file.tensors:
        biases = bias("gate", width), bias("up", width), bias("down", hidden)
    if f"blk.{layer}.ffn_gate_up_exps.weight" in file.tensors:
        gate, up = (part("gate_up", width, hidden, 2, index) for index in range(2))
    else:
        gate = part("gate", width, hidden)
        up = part("up", width, hidden)
    return LayerExperts(gate, up, part("down", hidden, width), biases, activation)


@dataclass(frozen=True)
class Pool:
    """The experts of all layers that need slots of one size."""

    slot_bytes: int
    experts: int
    least_ram_slots: int
    comes_last: bool  # it gets only the memory that the other pools cannot use


class ExpertLayout:
    """`layers` are the expert layers alone. `numbering` relates them to the model's. With
    `last_may_idle`, the last is a draft head's that may never run."""

    def __init__(
        self,
        model_layers: Sequence[LayerExperts | None],
        per_layer: int,
        used: int,
        required: int,
        last_may_idle: bool = False,
    ) -> None:
        self.layers = [layer for layer in model_layers if layer]
        self.numbering = ExpertNumbering([layer is not None for layer in model_layers], per_layer)
        self.per_layer = per_layer
        self.used = used
        self.required = required  # of a token's best experts; decoding skips others on disk
        self.working_slots = min(per_layer, max(STREAMED_EXPERTS, MAX_ROWS * used))
        sizes = [layer.slot_bytes for layer in self.layers]
        self.group_size = max(1, min(GROUP_EXPERTS, GROUP_BYTES // max(sizes)))
        # For a group of any layer: with one size, every layer reuses the same blocks of scratch.
        self.staging_bytes = min(self.group_size, per_layer) * max(sizes)
        least = self.working_slots + min(MOVING_EXPERTS, per_layer)
        self.pools = []
        for size in sorted(set(sizes)):
            experts = sizes.count(size) * per_layer
            comes_last = last_may_idle and size not in sizes[:-1]
            self.pools.append(Pool(size, experts, min(experts, least), comes_last))

    @property
    def dense(self) -> bool:
        return self.per_layer == 1

    @property
    def nbytes(self) -> int:
        return sum(pool.slot_bytes * pool.experts for pool in self.pools)

    @property
    def least_ram_bytes(self) -> int:
        return sum(pool.slot_bytes * pool.least_ram_slots for pool in self.pools)

    def create_store(self, reader: _native.Reader) -> _native.ExpertStore:
        sizes = [pool.slot_bytes for pool in self.pools]
        layouts = []
        for layer in self.layers:
            parts = []
            at = 0
            for p in layer.parts:
                parts.append(
                    _native.Part(
                        format=p.format.id,
                        rows=p.rows,
                        width=p.width,
                        file_offset=p.offset,
                        file_stride=p.stride,
                        nbytes=p.nbytes,
                        slot_offset=at,
                    )
                )
                at += p.slot_bytes
            layouts.append(_native.LayerLayout(sizes.index(at), parts, layer.activation.value))
        return _native.ExpertStore(reader, layouts, sizes, self.per_layer, self.working_slots)
