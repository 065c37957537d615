"""A prefill's rows in the forms that a GPU's tensor cores multiply."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from moe_engine.arithmetic import ceil_div
from moe_engine.memory.scratch import Scratch
from moe_engine.model_file.formats import Format

# Of the kernels' struct Rounded.
STEP_VALUES = 64
STEP_BYTES = 96


class Operand(NamedTuple):
    """Quantised matrices meet rounded rows, as on the CPU, and float ones meet halves. A form that
    no matrix needs has the address 0."""

    width: int
    rounded: int  # int8, with a scale for each group
    halves: int  # f16
    scales: int  # of the halves: an f32 for each row


def empty_operand(scratch: Scratch, rows: int, width: int, formats: Iterable[Format]) -> Operand:
    """Takes room for the forms that matrices in these formats need."""
    are_floats = {format.block_weights == 1 for format in formats}
    rounded = halves = scales = 0
    if False in are_floats:
        rounded = scratch.take(rows * ceil_div(width, STEP_VALUES) * STEP_BYTES)
    if True in are_floats:
        halves, scales = scratch.take(2 * rows * width), scratch.take(4 * rows)
    return Operand(width, rounded, halves, scales)
