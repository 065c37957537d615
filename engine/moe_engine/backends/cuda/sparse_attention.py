"""Launch shapes for the indexer, and for attention over what it has chosen."""

from __future__ import annotations

from collections.abc import Callable

from moe_engine._native import (
    INDEX_DIM,
    INDEX_HEADS,
    PAGE_GROUPS,
    PAGE_TOKENS,
    SCORE_TILE_PAGES,
    SCORE_TILE_ROWS,
    SELECT_THREADS,
    SELECTED_PREFILL_ROWS,
)
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda.attention import merge_splits
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.ops.base import Ops
from moe_engine.ops.indexer import Indexer, score_pitch
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import Attention, Selection, Tensor, Tile

SCORE_BLOCKS_PER_MULTIPROCESSOR = 4


def select_groups(
    ops: Ops, launch: Launcher, queries: Tensor | None, keys: Tensor, layer: Indexer, tile: Tile
) -> Selection:
    chosen = ops.empty(tile.rows, layer.kept)
    packed = layer.pack(queries, keys, tile, ops.kv)
    launch("prepare_index", (tile.rows, 1 + INDEX_HEADS * bool(queries)), INDEX_DIM, packed)
    if queries:
        decoding = ops.phase is Phase.DECODE
        with ops.scratch:
            scores = ops.empty(1, layer.score_floats(tile.rows, decoding))
            if decoding:
                pitch = score_pitch(layer.context)
                grid = launch.gpu.multiprocessors * SCORE_BLOCKS_PER_MULTIPROCESSOR, tile.rows
                arguments = scores.address, pitch, layer.kept, packed
                launch("score_groups", grid, 16 * PAGE_GROUPS, *arguments)
                _choose(launch, chosen, scores, pitch, tile)
            else:
                _choose_in_prefill(ops, launch, chosen, scores, queries, keys, layer, tile)
    return Selection(chosen.address, layer.kept)


def _choose_in_prefill(
    ops: Ops,
    launch: Launcher,
    chosen: Tensor,
    scores: Tensor,
    queries: Tensor,
    keys: Tensor,
    layer: Indexer,
    tile: Tile,
) -> None:
    """Takes as many rows at a time as `scores` has room for."""
    pitch = score_pitch(tile.stretch.position + tile.rows)
    at_once = scores.width // pitch // SCORE_TILE_ROWS * SCORE_TILE_ROWS
    for first, part in tile.parts(at_once):
        rows = part.rows
        packed = layer.pack(queries.slice(first, rows), keys.slice(first, rows), part, ops.kv)
        grid = ceil_div(pitch, SCORE_TILE_PAGES * PAGE_GROUPS), ceil_div(rows, SCORE_TILE_ROWS)
        launch("score_groups_prefill", grid, 128, scores.address, pitch, layer.kept, packed)
        _choose(launch, chosen.slice(first, rows), scores, pitch, part)


def _choose(launch: Launcher, chosen: Tensor, scores: Tensor, pitch: int, tile: Tile) -> None:
    arguments = chosen.address, scores.address, pitch, chosen.width, tile.table
    launch("select_groups", (tile.rows,), SELECT_THREADS, *arguments)


def attend_selected(
    ops: Ops, launch: Callable[..., None], queries: int, fields: bytes, layer: Attention, rows: int
) -> None:
    """Follows `prepare_attention`. `launch` knows the layer's shape."""
    assert layer.selection
    arguments = queries, *layer.selection, fields
    if ops.phase is Phase.DECODE:
        splits = layer.selection.splits
        partials = ops.empty(rows * layer.heads * splits, layer.dim + 8).address
        grid = splits, layer.kv_heads, rows
        launch("attend_selected", grid, 4 * PAGE_TOKENS, partials, *arguments)
        merge_splits(launch, partials, splits, fields, layer, rows)
    else:
        blocks = ceil_div(rows, SELECTED_PREFILL_ROWS), layer.kv_heads
        launch("attend_selected_prefill", blocks, 32 * SELECTED_PREFILL_ROWS, *arguments)
        launch("finish_heads", (rows * layer.heads,), layer.dim, fields)
