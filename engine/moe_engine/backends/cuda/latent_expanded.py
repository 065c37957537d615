"""Launches latent attention for a long prompt's rows, over expanded keys and values."""

from __future__ import annotations

from collections.abc import Callable

from moe_engine._native import (
    EXPANDED_QUERIES,
    EXPANSION_TILE,
    GROUP,
    LATENT_RANK,
    LATENT_WIDTH,
)
from moe_engine.arithmetic import ceil_div, pieces
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.ops.expansion import Expansion
from moe_engine.ops.tensors import Latent, Matrix, Tensor, Tile

UNPACK_THREADS = 128


def attend(
    launch: Launcher,
    out: Tensor,
    room: Expansion,
    layer: Latent,
    tile: Tile,
    fields: bytes,
    in_vram: Callable[[Matrix], Matrix],
) -> None:
    """Takes `fields` and `in_vram` as `latent_attention` does."""
    launch("prepare_latent", (tile.rows,), LATENT_RANK, 0, room.turned, fields)
    _unpack_matrix(launch, room, layer, in_vram(layer.to_latent), for_keys=True)
    _unpack_matrix(launch, room, layer, in_vram(layer.from_latent), for_keys=False)
    outputs = layer.heads * (layer.plain_dim + layer.value_dim)
    length = tile.stretch.position + tile.rows
    for first, count in pieces(length, room.run_keys):
        blocks = ceil_div(count * LATENT_WIDTH // 32, UNPACK_THREADS)
        launch("unpack_latents", (blocks,), UNPACK_THREADS, room.latents, first, count, fields)
        launch(
            "expand_latents",
            (ceil_div(count, EXPANSION_TILE), outputs // EXPANSION_TILE),
            EXPANSION_TILE,
            room.expanded,
            room.latents,
            room.weights,
            count,
            outputs,
        )
        launch(
            "attend_expanded",
            (ceil_div(tile.rows, EXPANDED_QUERIES), layer.heads),
            2 * EXPANDED_QUERIES,
            out.address,
            room.carried,
            room.turned,
            room.latents,
            room.expanded,
            layer.value_dim,
            first,
            count,
            fields,
        )


def _unpack_matrix(
    launch: Launcher, room: Expansion, layer: Latent, matrix: Matrix, for_keys: bool
) -> None:
    head_rows = matrix.rows // layer.heads
    first_output = 0 if for_keys else layer.plain_dim
    launch(
        "unpack_expansion",
        (head_rows * matrix.width // GROUP // UNPACK_THREADS, layer.heads),
        UNPACK_THREADS,
        room.weights + 2 * first_output * LATENT_RANK,
        layer.plain_dim + layer.value_dim,
        matrix.address,
        matrix.format.id,
        head_rows,
        matrix.width,
        for_keys,
    )
