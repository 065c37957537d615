"""Launch shapes for a short prefill's experts, with the CPU's bits."""

from __future__ import annotations

from collections.abc import Sequence

from moe_engine._native import SLICE_ROWS, Product, pack_products
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda import matmul
from moe_engine.backends.cuda.gemm import FLOAT_FORMATS
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.experts.layout import Activation
from moe_engine.ops.operands import rounded_bytes
from moe_engine.ops.tensors import Tensor

# As in exact_gemm.cu.
WARPS = 4
RUN_ROWS = (8, 4)

# Of each of its matrices' rows. A block that multiplies fewer spends too long on rounding.
BLOCK_WEIGHTS = 2048
LEAST_BLOCKS = 8  # for each multiprocessor; with fewer, the last wave's gaps cost more


def feed_forward(
    launch: Launcher,
    x: Tensor,
    gather: int,
    gate_and_up: Sequence[Product],
    gate: Tensor,
    up: Tensor,
    activation: Activation,
    down: Sequence[Product],
) -> None:
    """Computes a group of experts. `gate` and `up` are those products' `out`, and the activation
    replaces `up`."""
    formats = {gate_and_up[0].format, gate_and_up[-1].format, down[0].format}
    if formats.isdisjoint(FLOAT_FORMATS) and _run_rows(max(x.width, up.width)):
        _multiply(launch, x, gather, gate_and_up, len(down), activation)
        _multiply(launch, up, 0, down, 0, activation)
    else:
        matmul.exact_products(launch, x, gate_and_up, gather)
        matmul.activate(launch, up, gate, up, activation)
        matmul.exact_products(launch, up, down)


def _run_rows(width: int) -> int:
    """How many rows a block takes at once; 0 if they are too wide."""
    return next((n for n in RUN_ROWS if rounded_bytes(n, width) <= matmul.SHARED_BYTES), 0)


def _multiply(
    launch: Launcher,
    x: Tensor,
    gather: int,
    products: Sequence[Product],
    gates: int,
    activation: Activation,
) -> None:
    """The first `gates` products are the gates of the others."""
    run_rows = _run_rows(x.width)
    runs = sum(ceil_div(p.end - p.first, run_rows) for p in products[gates:])
    most_blocks = ceil_div(products[0].outputs, WARPS * SLICE_ROWS)  # for a run
    wanted = ceil_div(LEAST_BLOCKS * launch.gpu.multiprocessors, runs)
    blocks = min(most_blocks, max(wanted, ceil_div(most_blocks * x.width, BLOCK_WEIGHTS)))
    blocks = ceil_div(most_blocks, most_blocks // blocks)  # with equal shares
    launch(
        "exact_gemm",
        (blocks, runs),
        32 * WARPS,
        x.address,
        gather,
        x.width,
        run_rows,
        gates,
        activation.value,
        pack_products(products),
        shared_bytes=rounded_bytes(run_rows, x.width),
    )
