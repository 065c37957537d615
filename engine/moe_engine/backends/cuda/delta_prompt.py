"""Launches a DeltaNet layer over one sequence's prompt, a chunk of DELTA_CHUNK rows at a time."""

from __future__ import annotations

from moe_engine._native import DELTA_CHUNK, DELTA_DIM, DELTA_PREPARE_THREADS, DELTA_SCAN_THREADS
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.ops.delta_chunks import PreparedChunks
from moe_engine.ops.tensors import DeltaRule, Tile


def advance(
    launch: Launcher,
    room: PreparedChunks,
    layer: DeltaRule,
    tile: Tile,
    convolution_fields: bytes,
    rule_fields: bytes,
) -> None:
    """Chunks count from the tile's first row. A snapshot branches off at the last chunk's end
    before it, so it changes no result, and it has the bits of a prompt that ends there."""
    position, state, snapshots = tile.stretch
    fields = convolution_fields + rule_fields
    done = 0

    def scan(end: int, to: int) -> None:
        if end > done:
            grid = layer.key_heads, ceil_div(end - done, DELTA_CHUNK)
            launch("prepare_delta", grid, DELTA_PREPARE_THREADS, *room, done, end, fields)
        launch("scan_delta", (layer.value_heads,), DELTA_SCAN_THREADS, to, *room, done, end, fields)

    def finish(end: int, to: int) -> None:
        scan(end, to)
        heads = 2 * layer.key_heads + layer.value_heads
        launch("keep_history", (heads,), DELTA_DIM, to, end, convolution_fields)

    for length, snapshot in sorted(snapshots.items()):
        if 0 < (end := length - position) <= tile.rows:
            if (whole := end - end % DELTA_CHUNK) > done:
                scan(whole, state)
                done = whole
            finish(end, snapshot)
    finish(tile.rows, state)
