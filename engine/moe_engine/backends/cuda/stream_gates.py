"""Launch shapes for what a block reads from the residual streams."""

from __future__ import annotations

from collections.abc import Callable

from moe_engine._native import GROUP, SLICE_ROWS, TARGETS_BYTES, TEAM, pack_target
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.backends.cuda.matmul import row_threads
from moe_engine.ops.base import Ops
from moe_engine.ops.operands import Operand, Prepared, empty_operand, rounded_bytes
from moe_engine.ops.streams import Branch, Gates
from moe_engine.ops.tensors import Matrix, Tensor

# As the bounds of `gate_streams` allow: of a block, and of a multiprocessor.
MOST_GATE_TEAMS = 4
RESIDENT_TEAMS = 8


def read_in_step(
    ops: Ops,
    launch: Launcher,
    out: Tensor,
    x: Tensor,
    gates: Gates,
    branch: Branch | None,
    in_vram: Callable[[Matrix], Matrix],
) -> None:
    """The matrices are too small to fill a card by their rows, so each stream has its own
    blocks."""
    streams = gates.streams
    normal = ops.empty(x.rows, x.width)
    inputs = in_vram(gates.inputs[0]), *gates.inputs[1:]
    parts = [ops.empty(x.rows * streams, matrix.rows) for matrix in inputs]
    launch(
        "project_streams",
        (x.rows, streams, sum(ceil_div(matrix.rows, SLICE_ROWS) for matrix in inputs)),
        TEAM,
        normal.address,
        x.address,
        gates.norm.address,
        out.width,
        float(gates.epsilon),
        b"".join(map(_target, inputs, parts)).ljust(TARGETS_BYTES, b"\0"),
        shared_bytes=_shared_bytes(out.width),
    )
    up = in_vram(gates.up)
    slices = out.width // SLICE_ROWS
    launch(
        "gate_streams",
        (x.rows, slices),
        TEAM * _gate_teams(x.rows * slices, streams, launch.gpu.multiprocessors),
        out.address,
        *_addresses(branch),
        normal.address,
        parts[0].address,
        parts[-1].address,
        up.address,
        up.bias_address,
        up.format.id,
        up.width,
        streams,
        out.width,
        shared_bytes=_shared_bytes(up.width),
    )


def read_in_prefill(
    ops: Ops, launch: Launcher, out: Tensor, x: Tensor, gates: Gates, branch: Branch | None
) -> None:
    streams = gates.streams
    stream_threads = 32 * ceil_div(out.width, 32 * GROUP)
    factors = ops.empty(x.rows, streams)
    normal = empty_operand(ops.scratch, x.rows, x.width, gates.inputs)
    launch(
        "streams_to_operand",
        (x.rows,),
        streams * stream_threads,
        *normal.addresses,
        factors.address,
        x.address,
        gates.norm.address,
        streams,
        out.width,
        float(gates.epsilon),
    )
    products = ops.linear(Prepared.holding(normal, x.rows), *gates.inputs)
    low = products[0]
    launch("scaled_silu", (x.rows,), row_threads(low.width), low.address, low.width, 1 / streams)
    (opening,) = ops.linear(low, gates.up)
    forms = out.operand if isinstance(out, Prepared) else Operand(out.width, 0, 0, 0)
    launch(
        "blend_streams",
        (x.rows,),
        stream_threads,
        out.address,
        *forms.addresses,
        *_addresses(branch),
        x.address,
        factors.address,
        gates.norm.address,
        opening.address,
        products[-1].address,
        streams,
        out.width,
    )


def _gate_teams(blocks: int, streams: int, multiprocessors: int) -> int:
    """As many for each block as the card can run at once. The number changes no bit."""
    room = RESIDENT_TEAMS // ceil_div(blocks, multiprocessors)
    return max(min(room, streams, MOST_GATE_TEAMS), 1)


def _target(matrix: Matrix, out: Tensor) -> bytes:
    return pack_target(
        weights=matrix.address,
        bias=matrix.bias_address,
        out=out.address,
        format=matrix.format.id,
        rows=matrix.rows,
        slice_rows=SLICE_ROWS,
        blocks=ceil_div(matrix.rows, SLICE_ROWS),
    )


def _shared_bytes(width: int) -> int:
    """For one activation, rounded and as floats."""
    return rounded_bytes(1, width) + 4 * width


def _addresses(branch: Branch | None) -> tuple[int, int]:
    return (branch.total.address, branch.shares.address) if branch else (0, 0)
