"""Launch shapes for a prefill's quantised products on the int8 tensor cores."""

from __future__ import annotations

from collections.abc import Sequence

from moe_engine._native import Product, pack_products
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.backends.cuda.matmul import STORE, Epilogue
from moe_engine.experts.layout import Activation
from moe_engine.ops.operands import Operand

# As in int8_gemm.cu.
TILE_ROWS = 128
TILE_OUTPUTS = 128
THREADS = 128

BAND_TILES = 4  # tiles of rows whose blocks run side by side


def multiply(
    launch: Launcher,
    x: Operand,
    products: Sequence[Product],
    epilogue: Epilogue = STORE,
    gather: int = 0,
    activated: int = 0,
    activation: Activation = Activation.SWIGLU,
) -> None:
    """Like `gemm.multiply`. With `activated`, each product's `out` holds its gate, and the rounded
    activation of the two goes to that address."""
    row_tiles = ceil_div(max(p.end - p.first for p in products), TILE_ROWS)
    output_tiles = ceil_div(max(p.outputs for p in products), TILE_OUTPUTS)
    band = min(BAND_TILES, row_tiles)
    launch(
        "int8_gemm",
        (band * output_tiles, ceil_div(row_tiles, band), len(products)),
        THREADS,
        x.rounded,
        gather,
        x.width,
        band,
        epilogue.accumulate,
        float(epilogue.scale),
        epilogue.gate,
        activated,
        activation.value,
        pack_products(products),
    )


def feed_forward(
    launch: Launcher,
    x: Operand,
    gather: int,
    gate_and_up: Sequence[Product],
    middle: Operand,
    activation: Activation,
    down: Sequence[Product],
) -> None:
    """Computes a group of experts. The up products are never stored: their kernel activates and
    rounds them, into `middle`."""
    gates, ups = gate_and_up[: len(down)], gate_and_up[len(down) :]
    gated = [
        Product(
            weights=up.weights,
            bias=up.bias,
            out=gate.out,
            format=up.format,
            outputs=up.outputs,
            first=up.first,
            end=up.end,
        )
        for gate, up in zip(gates, ups, strict=True)
    ]
    multiply(launch, x, gates, gather=gather)
    multiply(launch, x, gated, gather=gather, activated=middle.rounded, activation=activation)
    multiply(launch, middle, down)
