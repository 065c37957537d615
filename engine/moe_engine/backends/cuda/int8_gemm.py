"""Launch shapes for a prefill's quantised products on the int8 tensor cores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from moe_engine._native import Product, pack_products
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.backends.cuda.matmul import STORE, Epilogue
from moe_engine.experts.layout import Activation
from moe_engine.ops.operands import Operand

TILE = 128  # a block's rows, lines of weights and threads, as in int8_tiles.cuh


class Scatter(NamedTuple):
    """Adds results to rows of a total instead of storing them. See kernels/addend.cuh."""

    total: int = 0
    addends: int = 0


NO_SCATTER = Scatter()


def multiply(
    launch: Launcher,
    x: Operand,
    products: Sequence[Product],
    epilogue: Epilogue = STORE,
    gather: int = 0,
    scatter: Scatter = NO_SCATTER,
) -> None:
    """Like `gemm.multiply`."""
    _launch(launch, x, products, _tiles(products, TILE), gather, epilogue, scatter)


def feed_forward(
    launch: Launcher,
    x: Operand,
    gather: int,
    gate_and_up: Sequence[Product],
    middle: Operand,
    activation: Activation,
    down: Sequence[Product],
    scatter: Scatter = NO_SCATTER,
) -> None:
    """Computes a group of experts that `can_fuse`. Gates and ups are never stored: one kernel
    multiplies, activates and rounds them, into `middle`."""
    tiles = _tiles(gate_and_up[: len(down)], TILE // 2)
    activated = middle.rounded, len(down), activation.value
    _launch(launch, x, gate_and_up, tiles, gather, STORE, NO_SCATTER, activated)
    multiply(launch, middle, down, scatter=scatter)


def _tiles(products: Sequence[Product], outputs: int) -> int:
    return sum(ceil_div(p.end - p.first, TILE) * ceil_div(p.outputs, outputs) for p in products)


def _launch(
    launch: Launcher,
    x: Operand,
    products: Sequence[Product],
    tiles: int,
    gather: int,
    epilogue: Epilogue,
    scatter: Scatter,
    activated: tuple[int, int, int] = (0, 0, 0),
) -> None:
    launch(
        "int8_gemm",
        (tiles,),
        TILE,
        x.rounded,
        gather,
        x.width,
        epilogue.accumulate,
        float(epilogue.scale),
        epilogue.gate,
        *scatter,
        *activated,
        pack_products(products),
    )
