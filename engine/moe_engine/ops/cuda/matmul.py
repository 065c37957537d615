"""Launch shapes for matrix products: exact ones when decoding, matrix units for prompts."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from moe_engine.memory.scratch import Scratch
from moe_engine.ops.cuda.launcher import Launcher, blocks
from moe_engine.ops.tensors import MAX_ROWS, Matrix, Tensor

# These repeat constants of the kernels.
TEAM, SLICE_ROWS, TARGETS = 128, 16, 4
GEMM_TILE, GEMM_MATRICES = 128, 16

SHARED_BYTES = 48 << 10  # what every card gives a block without being asked
BLOCKS_PER_MULTIPROCESSOR = 6


class Halves(NamedTuple):
    """Rows as f16, each with an f32 scale."""

    values: int
    scales: int
    width: int


class Epilogue(NamedTuple):
    """out = (accumulate ? out : 0) + scale * sigmoid(gate) * product"""

    accumulate: bool = False
    scale: float = 1.0
    gate: int = 0


STORE = Epilogue()


def rounded_bytes(rows: int, width: int) -> int:
    return rows * width // 16 * 24


def row_threads(width: int) -> int:
    return min(512, 32 * blocks(width, 128))


def matvec(
    launch: Launcher,
    x: Tensor,
    matrices: Sequence[Matrix],
    outs: Sequence[Tensor],
    epilogue: Epilogue,
) -> None:
    assert len(matrices) <= TARGETS
    most_blocks = launch.gpu.multiprocessors * BLOCKS_PER_MULTIPROCESSOR
    at_once = min(MAX_ROWS, SHARED_BYTES // rounded_bytes(1, x.width))
    for first in range(0, x.rows, at_once):
        count, fields = min(at_once, x.rows - first), []
        for m, out in zip(matrices, outs, strict=True):
            each = TEAM // 32 if m.format.block_weights == 1 else SLICE_ROWS
            slices = blocks(m.rows, each)
            own = blocks(slices, blocks(slices, most_blocks))
            fields += [m.address, out.slice(first, count).address, m.format.id, m.rows, each, own]
        gate = epilogue.gate and epilogue.gate + 4 * first
        launch(
            "linear_one" if count == 1 else "linear_many",
            (sum(fields[5::6]),),
            TEAM,
            *(*x.slice(first, count), epilogue.accumulate, float(epilogue.scale), gate),
            struct.pack(f"{len(fields)}q", *fields).ljust(48 * TARGETS, b"\0"),
            shared_bytes=rounded_bytes(count, x.width),
        )


def empty_halves(scratch: Scratch, rows: int, width: int) -> Halves:
    return Halves(scratch.take(2 * rows * width), scratch.take(4 * rows), width)


def to_halves(launch: Launcher, out: Halves, x: Tensor, gate: int = 0) -> Halves:
    """Of x, times silu(gate) if there is one."""
    launch(
        "to_halves",
        (x.rows,),
        row_threads(x.width),
        out.values,
        out.scales,
        x.address,
        gate,
        x.width,
    )
    return out


def gemm(
    launch: Launcher,
    out: Tensor,
    x: Halves,
    format_id: int,
    weights: Sequence[int],
    starts: Sequence[int],
    epilogue: Epilogue = STORE,
    gather: int = 0,
) -> None:
    """Matrix i gives rows starts[i] to starts[i + 1]. `gather` lists the row of x for each."""
    padding = [0] * (GEMM_MATRICES - len(weights))
    longest = max(b - a for a, b in pairwise(starts))
    launch(
        "gemm",
        (blocks(longest, GEMM_TILE), blocks(out.width, GEMM_TILE), len(weights)),
        256,
        *(out.address, x.values, x.scales, gather, format_id, out.width, x.width),
        *(epilogue.accumulate, float(epilogue.scale), epilogue.gate),
        struct.pack(f"{2 * GEMM_MATRICES + 1}q", *weights, *padding, *starts, *padding),
    )
