"""Rows in the forms that a GPU's tensor cores multiply."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from moe_engine._native import DELTA_DIM, GROUP, ROUNDED_GROUP_BYTES, SPAN
from moe_engine.arithmetic import ceil_div
from moe_engine.experts.layout import LayerExperts, SlotPart
from moe_engine.memory.scratch import Scratch
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import Matrix, Tensor

# Of the kernels' struct Rounded.
STEP_VALUES = 64
STEP_BYTES = 80
WIDEST_PREPARED = 8192  # `norm_to_operand` has a row in one block's registers

Readers = Sequence[Matrix | SlotPart]  # the matrices that some rows are multiplied by


class Operand(NamedTuple):
    """Quantised matrices meet rounded rows, as on the CPU, and float ones meet halves. A form that
    no matrix needs has the address 0."""

    width: int
    rounded: int  # int8, with a scale for each pair of groups
    halves: int  # f16
    scales: int  # of the halves: an f32 for each row

    @property
    def addresses(self) -> tuple[int, int, int]:
        return self.rounded, self.halves, self.scales

    def from_row(self, first: int) -> Operand:
        width, rounded, halves, scales = self
        return Operand(
            width,
            rounded and rounded + first * ceil_div(width, STEP_VALUES) * STEP_BYTES,
            halves and halves + 2 * first * width,
            scales and scales + 4 * first,
        )


class Prepared(Tensor):
    """Rows that exist only as an operand. Their own address is 0."""

    operand: Operand

    @classmethod
    def holding(cls, operand: Operand, rows: int) -> Prepared:
        prepared = cls(0, rows, operand.width)
        prepared.operand = operand
        return prepared

    def slice(self, first: int, rows: int) -> Prepared:
        return self.holding(self.operand.from_row(first), rows)

    def operand_for(self, readers: Readers) -> Operand:
        """Has only the forms that these matrices need."""
        width, rounded, halves, scales = self.operand
        are_floats = _are_floats(readers)
        assert all(halves if is_float else rounded for is_float in are_floats), "a new reader"
        if True not in are_floats:
            halves = scales = 0
        return Operand(width, rounded if False in are_floats else 0, halves, scales)


def can_prepare(phase: Phase, readers: Readers, x: Tensor, weight: Matrix) -> bool:
    """Whether a GPU's norm of x goes straight into an operand. In the other phases the CPU may
    need the floats."""
    is_known = weight.rows == 1 and weight.width in (x.width, DELTA_DIM)
    return phase is Phase.PREFILL and bool(readers) and is_known and x.width <= WIDEST_PREPARED


def can_fuse(experts: LayerExperts) -> bool:
    """Whether a long prefill computes these experts in two launches, with no floats between."""
    return _are_floats(experts.matrices) == {False} and experts.gate.format == experts.up.format


def _are_floats(readers: Readers) -> set[bool]:
    return {reader.format.is_float for reader in readers}


def empty_operand(scratch: Scratch, rows: int, width: int, readers: Readers) -> Operand:
    """Takes room for the forms that these matrices need."""
    are_floats = _are_floats(readers)
    rounded = halves = scales = 0
    if False in are_floats:
        rounded = scratch.take(rows * ceil_div(width, STEP_VALUES) * STEP_BYTES)
    if True in are_floats:
        halves, scales = scratch.take(2 * rows * width), scratch.take(4 * rows)
    return Operand(width, rounded, halves, scales)


def empty_input(scratch: Scratch, phase: Phase, readers: Readers, rows: int, width: int) -> Tensor:
    """A GPU's `Ops.empty_for`."""
    if phase is Phase.PREFILL and readers:
        return Prepared.holding(empty_operand(scratch, rows, width, readers), rows)
    return Tensor(scratch.take(4 * rows * width), rows, width)


def rounded_bytes(rows: int, width: int) -> int:
    """What a decode step's rows take once they are rounded. Each has room for whole spans."""
    return rows * ceil_div(width, SPAN) * SPAN // GROUP * ROUNDED_GROUP_BYTES
