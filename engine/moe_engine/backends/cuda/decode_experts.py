"""A decode step's routed experts, computed where the expert service's plan puts them."""

from __future__ import annotations

import math

from moe_engine._native import GROUP, PROGRESS_BYTES, SLICE_ROWS, SLICE_WARPS, pack_expert_shapes
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda.expert_link import ExpertLink
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.experts.layout import LayerExperts
from moe_engine.ops.base import Ops
from moe_engine.ops.operands import rounded_bytes
from moe_engine.ops.tensors import Routing, Tensor

PLAN_THREADS = 128  # of a block of `await_plan`
LEAST_WARPS = 4  # of a block: one for each of a multiprocessor's schedulers
UPLOADING_WARPS = 32  # half as many read a third less over PCIe 5.0, and more read no more
DOWN_RUN = 2  # slices of a down matrix that a warp takes at a time, on a busy card


def add_experts(
    ops: Ops,
    launch: Launcher,
    link: ExpertLink,
    total: Tensor,
    u: Tensor,
    routing: Routing,
    scale: float,
) -> None:
    layer = ops.experts.layers[routing.layer]
    hidden = u.width
    width = layer.up.rows
    used = ops.experts.used
    pairs = u.rows * used
    middle = ops.empty(pairs, width).address
    results = ops.empty(pairs, hidden).address
    progress = ops.scratch.take(PROGRESS_BYTES)
    rounded_u = ops.scratch.take(rounded_bytes(u.rows, hidden))
    rounded_middle = ops.scratch.take(rounded_bytes(pairs, width))
    exchange = link.state, link.mailbox, link.timeout_ns
    inputs = progress, u.address, rounded_u, u.rows
    shapes = _pack_shapes(layer, used)
    rounding_blocks = ceil_div(u.rows * hidden // GROUP, PLAN_THREADS)
    launch("await_plan", (1 + rounding_blocks,), PLAN_THREADS, *exchange, *inputs, shapes)
    multiprocessors = launch.gpu.multiprocessors
    warps = _block_warps(pairs * width // SLICE_ROWS, multiprocessors)
    launch(
        "compute_experts",
        (multiprocessors,),
        32 * warps,
        *exchange,
        *inputs,
        middle,
        rounded_middle,
        results,
        ceil_div(UPLOADING_WARPS, warps),
        math.gcd(DOWN_RUN, hidden // SLICE_ROWS) if warps == SLICE_WARPS else 1,
        link.bus_ns_per_byte,
        shapes,
    )
    launch(
        "add_results",
        (ceil_div(hidden, 256), u.rows),
        256,
        total.address,
        results,
        routing.weights,
        float(scale),
        hidden,
        used,
        link.state,
        link.mailbox,
    )


def _block_warps(slices: int, multiprocessors: int) -> int:
    """Slices go to the warps that ask first. On a large card, full blocks would crowd them onto a
    few multiprocessors."""
    return min(max(ceil_div(2 * slices, multiprocessors), LEAST_WARPS), SLICE_WARPS)


def _pack_shapes(layer: LayerExperts, used: int) -> bytes:
    gate, up, down = layer.matrices
    return pack_expert_shapes(
        hidden=up.width,
        width=up.rows,
        used=used,
        activation=layer.activation.value,
        gate_format=gate.format.id,
        up_format=up.format.id,
        down_format=down.format.id,
    )
