"""Launch shapes for ordinary attention."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from moe_engine._native import PAGE_TOKENS, PREFILL_QUERIES, PREFILL_WARP_DIMS
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda.compiler import AttentionShape
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.ops.base import Ops
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import KV_FORMATS, Attention
from moe_engine.runner.memory_plan import GPU_PACING

PREPARE_WARPS = 4
SPLIT_THREADS = 256  # at most; on the tensor cores so many take a multiprocessor's registers
MERGE_THREADS = 64
WARP_QUERIES = 16


def for_layer(launch: Launcher, layer: Attention) -> Callable[..., None]:
    """Launches the kernels that were compiled for this layer's shape."""
    return partial(launch, shape=AttentionShape(layer.dim, layer.heads // layer.kv_heads))


def prepare(
    ops: Ops, launch: Launcher, queries: int, fields: bytes, layer: Attention, rows: int
) -> None:
    """A prefill has rows enough to fill the card, and so works out each row's angles once."""
    heads = layer.heads + 2 * layer.kv_heads
    blocks = ceil_div(heads, PREPARE_WARPS) if ops.phase is Phase.DECODE else 1
    arguments = (rows, blocks), 32 * PREPARE_WARPS, queries, fields
    for_layer(launch, layer)("prepare_attention", *arguments)


def attend_in_splits(
    ops: Ops, launch: Launcher, queries: int, fields: bytes, layer: Attention, rows: int
) -> None:
    """The number of splits decides a row's bits, so it never depends on the step."""
    splits = min(GPU_PACING.attention_splits, ceil_div(layer.window, PAGE_TOKENS) + 1)
    # Room for the most splits, as the dry run counts it without knowing the card.
    partials = ops.empty(rows * layer.heads * splits, layer.dim + 8).address
    threads = SPLIT_THREADS
    if ops.kv != KV_FORMATS["f32"]:
        threads = min(layer.dim, SPLIT_THREADS)
        at_once = launch.gpu.multiprocessors * SPLIT_THREADS // threads
        splits = min(splits, max(at_once // layer.kv_heads, 1))
    shaped = for_layer(launch, layer)
    shaped("attend_split", (splits, layer.kv_heads, rows), threads, partials, queries, fields)
    merge_splits(shaped, partials, splits, fields, layer, rows)


def merge_splits(
    launch: Callable[..., None],
    partials: int,
    splits: int,
    fields: bytes,
    layer: Attention,
    rows: int,
) -> None:
    """`launch` knows the layer's shape."""
    grid = layer.dim // MERGE_THREADS, layer.heads, rows
    launch("merge_splits", grid, MERGE_THREADS, partials, splits, fields)


def attend_prefill(
    ops: Ops, launch: Launcher, queries: int, fields: bytes, layer: Attention, rows: int
) -> None:
    count = rows * layer.heads // layer.kv_heads
    each = _block_queries(count, layer, launch.gpu.multiprocessors)
    grid = ceil_div(count, each), layer.kv_heads
    shaped = for_layer(launch, layer)
    shaped("attend_prefill", grid, 2 * PREFILL_QUERIES, queries, each, fields)
    if ops.kv.rotated:
        shaped("finish_heads", (rows * layer.heads,), layer.dim, fields)


def _block_queries(count: int, layer: Attention, multiprocessors: int) -> int:
    """As few of a KV head's queries as take no more waves of blocks than full blocks would."""
    most = PREFILL_QUERIES // ceil_div(layer.dim, PREFILL_WARP_DIMS)
    waves = ceil_div(ceil_div(count, most) * layer.kv_heads, multiprocessors)
    blocks = waves * multiprocessors // layer.kv_heads
    return ceil_div(count, blocks * WARP_QUERIES) * WARP_QUERIES
