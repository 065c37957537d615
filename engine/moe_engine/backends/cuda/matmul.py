"""Launch shapes for the matrix products that have the CPU's bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from moe_engine._native import (
    MAX_ROWS,
    MAX_TARGETS,
    SLICE_ROWS,
    SLICE_WARPS,
    TARGETS_BYTES,
    TEAM,
    WIDE_SLICE_WARPS,
    Product,
    pack_products,
    pack_target,
)
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.experts.layout import Activation
from moe_engine.ops.operands import rounded_bytes
from moe_engine.ops.tensors import Matrix, Tensor

SHARED_BYTES = 48 << 10  # what every card gives a block without being asked
TALL_SLICES = 8  # for each multiprocessor
CAPACITIES = (1, 2, 4, 8)  # there is a kernel for up to this many rows


class Epilogue(NamedTuple):
    """out = (accumulate ? out : 0) + scale * sigmoid(gate) * product"""

    accumulate: bool = False
    scale: float = 1.0
    gate: int = 0


STORE = Epilogue()


def rows_at_once(width: int) -> int:
    """How many activations fit in shared memory, beside a kernel's own kilobyte."""
    return min(MAX_ROWS, (SHARED_BYTES - 1024) // rounded_bytes(1, width))


def row_threads(width: int) -> int:
    return min(512, 32 * ceil_div(width, 128))


def tall_rows(multiprocessors: int) -> int:
    """For matrices with this many rows or more, one activation goes to the tensor cores too."""
    return TALL_SLICES * multiprocessors * SLICE_ROWS


def matvec(
    launch: Launcher,
    x: Tensor,
    matrices: Sequence[Matrix],
    outs: Sequence[Tensor],
    epilogue: Epilogue,
) -> None:
    """Multiplies a decode step's rows by each matrix, with the CPU's bits."""
    assert len(matrices) <= MAX_TARGETS
    multiprocessors = launch.gpu.multiprocessors
    is_tall = sum(matrix.rows for matrix in matrices) >= tall_rows(multiprocessors)
    # Slices of quantised rows take longest, so they start first.
    products = sorted(zip(matrices, outs, strict=True), key=lambda p: p[0].format.is_float)
    capacities = [rows for rows in CAPACITIES if rounded_bytes(rows, x.width) <= SHARED_BYTES]
    for first in range(0, x.rows, capacities[-1]):
        count = min(capacities[-1], x.rows - first)
        capacity = next(rows for rows in capacities if rows >= count)
        by_warps = is_tall or count > 1
        float_rows = 1 if by_warps else TEAM // 32
        warps = WIDE_SLICE_WARPS if capacity == MAX_ROWS else SLICE_WARPS
        targets = b""
        all_slices = 0
        for matrix, out in products:
            slice_rows = float_rows if matrix.format.is_float else SLICE_ROWS
            slices = ceil_div(matrix.rows, slice_rows)
            targets += pack_target(
                weights=matrix.address,
                bias=matrix.bias_address,
                out=out.slice(first, count).address,
                format=matrix.format.id,
                rows=matrix.rows,
                slice_rows=slice_rows,
                blocks=slices,
            )
            all_slices += slices
        # The blocks of `linear_*_rows` all run at once, so that each rounds the rows only once.
        launch(
            f"linear_{capacity}_rows" if by_warps else "linear_one",
            (min(all_slices, multiprocessors) if by_warps else all_slices,),
            32 * warps if by_warps else TEAM,
            x.slice(first, count).address,
            count,
            x.width,
            epilogue.accumulate,
            float(epilogue.scale),
            epilogue.gate + 4 * first if epilogue.gate else 0,
            targets.ljust(TARGETS_BYTES, b"\0"),
            shared_bytes=rounded_bytes(capacity, x.width),
        )


def activate(
    launch: Launcher, out: Tensor, gate: Tensor, up: Tensor, activation: Activation
) -> None:
    arguments = out.address, gate.address, up.address, out.width, activation.value
    launch("activate_rows", (out.rows,), row_threads(out.width), *arguments)


def exact_products(
    launch: Launcher, x: Tensor, products: Sequence[Product], gather: int = 0
) -> None:
    """Like `gemm.multiply`, with the CPU's bits. All have the same outputs, in whole slices."""
    longest = max(p.end - p.first for p in products)
    at_once = rows_at_once(x.width)
    launch(
        "exact_products",
        (products[0].outputs // SLICE_ROWS, ceil_div(longest, at_once), len(products)),
        TEAM,
        x.address,
        gather,
        x.width,
        at_once,
        pack_products(products),
        shared_bytes=rounded_bytes(min(longest, at_once), x.width),
    )
