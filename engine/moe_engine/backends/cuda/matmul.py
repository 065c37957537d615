"""Launch shapes for the matrix products that have the CPU's bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from moe_engine._native import (
    GROUP,
    MAX_ROWS,
    MAX_TARGETS,
    ROUNDED_GROUP_BYTES,
    SLICE_ROWS,
    TARGETS_BYTES,
    TEAM,
    Product,
    pack_products,
    pack_target,
)
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.experts.layout import Activation
from moe_engine.model_file.formats import Format
from moe_engine.ops.tensors import Matrix, Tensor

SHARED_BYTES = 48 << 10  # what every card gives a block without being asked
BLOCKS_PER_MULTIPROCESSOR = 6  # of `linear_one`
CAPACITIES = (1, 2, 4, 8)  # there is a kernel for up to this many rows
ROWS_WARPS = 16  # of a block that takes several rows, as in linear_rows.cu


class Epilogue(NamedTuple):
    """out = (accumulate ? out : 0) + scale * sigmoid(gate) * product"""

    accumulate: bool = False
    scale: float = 1.0
    gate: int = 0


STORE = Epilogue()


def rounded_bytes(rows: int, width: int) -> int:
    """The shared memory that this many rows of rounded activations take."""
    return rows * width // GROUP * ROUNDED_GROUP_BYTES


def rows_at_once(width: int) -> int:
    """How many activations fit in shared memory, beside a kernel's own kilobyte."""
    return min(MAX_ROWS, (SHARED_BYTES - 1024) // rounded_bytes(1, width))


def row_threads(width: int) -> int:
    return min(512, 32 * ceil_div(width, 128))


def rows_in_slice(format: Format, activations: int = 1) -> int:
    """The rows of a matrix that are taken at a time: by a block for one activation, and by a warp
    for several."""
    if format.block_weights > 1:
        return SLICE_ROWS
    return TEAM // 32 if activations == 1 else 1


def tall_blocks(multiprocessors: int) -> int:
    """A product of one row gets `linear_tall` if it has more blocks than this."""
    return 4 * multiprocessors * BLOCKS_PER_MULTIPROCESSOR


def matvec(
    launch: Launcher,
    x: Tensor,
    matrices: Sequence[Matrix],
    outs: Sequence[Tensor],
    epilogue: Epilogue,
) -> None:
    """Multiplies a decode step's rows by each matrix, with the CPU's bits."""
    assert len(matrices) <= MAX_TARGETS
    capacities = [rows for rows in CAPACITIES if rounded_bytes(rows, x.width) <= SHARED_BYTES]
    for first in range(0, x.rows, capacities[-1]):
        count = min(capacities[-1], x.rows - first)
        capacity = next(rows for rows in capacities if rows >= count)
        targets = b""
        all_slices = 0
        for matrix, out in zip(matrices, outs, strict=True):
            slice_rows = rows_in_slice(matrix.format, capacity)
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
        launch(
            *_matvec_kernel(capacity, all_slices, launch.gpu.multiprocessors),
            x.slice(first, count).address,
            count,
            x.width,
            epilogue.accumulate,
            float(epilogue.scale),
            epilogue.gate + 4 * first if epilogue.gate else 0,
            targets.ljust(TARGETS_BYTES, b"\0"),
            shared_bytes=rounded_bytes(capacity, x.width),
        )


def _matvec_kernel(capacity: int, slices: int, multiprocessors: int) -> tuple[str, tuple[int], int]:
    """Its name, grid and threads. For several rows all the blocks run at once and share the
    slices, so that each rounds the rows only once."""
    if capacity > 1:
        return f"linear_{capacity}_rows", (min(slices, multiprocessors),), 32 * ROWS_WARPS
    return "linear_tall" if slices > tall_blocks(multiprocessors) else "linear_one", (slices,), TEAM


def activate(
    launch: Launcher, out: Tensor, gate: Tensor, up: Tensor | None, activation: Activation
) -> None:
    arguments = out.address, gate.address, up.address if up else 0, out.width, activation.value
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
