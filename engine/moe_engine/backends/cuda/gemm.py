"""A prefill's products on the tensor cores: in int8 for quantised matrices, in f16 for floats."""

from __future__ import annotations

from collections.abc import Sequence

from moe_engine._native import GEMM_TILE, Product, pack_products
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda import int8_gemm
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.backends.cuda.matmul import STORE, Epilogue, row_threads
from moe_engine.memory.scratch import Scratch
from moe_engine.model_file.formats import FORMATS
from moe_engine.ops.operands import STEP_VALUES, Operand, Prepared, Readers, empty_operand
from moe_engine.ops.tensors import Matrix, Tensor

WARP_NORM_VALUES = 1024  # that a warp of `norm_to_operand` holds
FLOAT_FORMATS = frozenset(format.id for format in FORMATS.values() if format.is_float)


def operand_of(launch: Launcher, scratch: Scratch, x: Tensor, readers: Readers) -> Operand:
    """x as these matrices need it: what its norm has prepared, or else a new conversion."""
    if isinstance(x, Prepared):
        return x.operand_for(readers)
    return convert(launch, empty_operand(scratch, x.rows, x.width, readers), x)


def normalise(
    launch: Launcher,
    out: Operand,
    x: Tensor,
    weight: Matrix,
    epsilon: float,
    gate: Tensor | None,
    sigmoid_gate: bool,
) -> None:
    """Like `convert`, for the norm of x. It must be one that `can_prepare` accepts."""
    launch(
        "norm_to_operand",
        (x.rows,),
        32 * ceil_div(x.width, WARP_NORM_VALUES),
        out.rounded,
        out.halves,
        out.scales,
        x.address,
        weight.address,
        gate.address if gate else 0,
        sigmoid_gate,
        x.width,
        weight.width,
        float(epsilon),
    )


def convert(launch: Launcher, out: Operand, x: Tensor) -> Operand:
    """Fills each of the operand's forms."""
    if out.rounded:
        threads = x.rows * ceil_div(x.width, STEP_VALUES) * 8
        arguments = out.rounded, x.address, x.rows, x.width
        launch("round_rows", (ceil_div(threads, 256),), 256, *arguments)
    if out.halves:
        arguments = out.halves, out.scales, x.address, x.width
        launch("to_halves", (x.rows,), row_threads(x.width), *arguments)
    return out


def multiply(
    launch: Launcher,
    x: Operand,
    products: Sequence[Product],
    epilogue: Epilogue = STORE,
    gather: int = 0,
) -> None:
    """Computes the products. `gather` lists x's row for each output row."""
    if floats := [p for p in products if p.format in FLOAT_FORMATS]:
        _multiply_halves(launch, x, floats, epilogue, gather)
    if quantised := [p for p in products if p.format not in FLOAT_FORMATS]:
        int8_gemm.multiply(launch, x, quantised, epilogue, gather)


def _multiply_halves(
    launch: Launcher, x: Operand, products: Sequence[Product], epilogue: Epilogue, gather: int
) -> None:
    longest = max(p.end - p.first for p in products)
    output_tiles = sum(ceil_div(p.outputs, GEMM_TILE // 2) for p in products)
    launch(
        "float_gemm",
        (output_tiles, ceil_div(longest, GEMM_TILE)),
        256,
        x.halves,
        x.scales,
        gather,
        x.width,
        epilogue.accumulate,
        float(epilogue.scale),
        epilogue.gate,
        pack_products(products),
    )
