"""Latent attention's launches. Its temporaries go by head: [heads * rows, width]."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from moe_engine._native import (
    LATENT_MOST_SPLITS,
    LATENT_PARTIAL,
    LATENT_PREFILL_QUERIES,
    LATENT_RANK,
    LATENT_ROTATED,
    LATENT_STEP_HEADS,
    LATENT_THREADS,
    LATENT_WIDTH,
    MAX_PRODUCTS,
    Product,
)
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda import gemm, latent_expanded, matmul
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.ops.base import Ops
from moe_engine.ops.expansion import empty_expansion, expands
from moe_engine.ops.operands import empty_operand
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import Latent, Matrix, Tensor, Tile

SPLITS_PER_MULTIPROCESSOR = 1  # the blocks of `attend_latent_split` that one runs at a time


def latent_attention(
    ops: Ops,
    launch: Launcher,
    layer: Latent,
    tile: Tile,
    fields: bytes,
    in_vram: Callable[[Matrix], Matrix],
) -> Tensor:
    """`fields` is the packed struct of include/latent.h. What `in_vram` gives is valid until its
    next call."""
    heads = layer.heads
    rows = tile.rows
    if not heads:
        launch("prepare_latent", (rows,), LATENT_RANK, 0, 0, fields)
        return Tensor(0, rows, 0)
    queries = heads * rows
    out = ops.empty(rows, layer.from_latent.rows)
    with ops.scratch:
        if expands(layer, ops.phase):
            room = empty_expansion(ops.scratch, layer, rows)
            latent_expanded.attend(launch, out, room, layer, tile, fields, in_vram)
            return out
        plain = ops.empty(queries, layer.plain_dim)
        turned = ops.empty(queries, LATENT_ROTATED)
        latents = ops.empty(queries, LATENT_RANK)  # the queries, and then their weighted sums
        multiply = partial(_head_products, ops, launch, heads)
        launch("prepare_latent", (rows,), LATENT_RANK, plain.address, turned.address, fields)
        multiply(latents, plain, in_vram(layer.to_latent))
        if ops.kv.rotated:
            launch("spread_latents", (queries,), LATENT_RANK, latents.address)
        if ops.phase is Phase.DECODE:
            _attend_in_splits(ops, launch, latents, turned, heads, fields)
        else:
            grid = (ceil_div(queries, LATENT_PREFILL_QUERIES),)
            addresses = latents.address, turned.address
            launch("attend_latent_prefill", grid, LATENT_THREADS, *addresses, fields)
        if ops.kv.rotated:
            launch("spread_latents", (queries,), LATENT_RANK, latents.address)
        width = layer.value_dim
        from_latent = in_vram(layer.from_latent)
        if rows == 1:  # both orders are the same
            multiply(Tensor(out.address, heads, width), latents, from_latent)
        else:
            by_head = ops.empty(queries, width)
            multiply(by_head, latents, from_latent)
            threads = matmul.row_threads(width)
            launch("gather_heads", (rows, heads), threads, out.address, by_head.address, width)
    return out


def _attend_in_splits(
    ops: Ops, launch: Launcher, latents: Tensor, turned: Tensor, heads: int, fields: bytes
) -> None:
    rows = latents.rows // heads
    splits = min(LATENT_MOST_SPLITS, SPLITS_PER_MULTIPROCESSOR * launch.gpu.multiprocessors)
    partials = ops.empty(latents.rows * LATENT_MOST_SPLITS, LATENT_PARTIAL).address
    grid = splits, ceil_div(heads, LATENT_STEP_HEADS), rows
    addresses = partials, latents.address, turned.address
    launch("attend_latent_split", grid, LATENT_WIDTH // 2, *addresses, fields)
    grid = LATENT_RANK // 128, heads, rows
    launch("merge_latent_splits", grid, LATENT_THREADS, latents.address, partials, splits, fields)


def _head_products(
    ops: Ops, launch: Launcher, heads: int, out: Tensor, x: Tensor, matrix: Matrix
) -> None:
    """Multiplies each head's run of rows by its own rows of the matrix."""
    rows = x.rows // heads
    head_bytes = out.width * matrix.format.row_bytes(matrix.width)
    products = [
        Product(
            weights=matrix.address + head * head_bytes,
            bias=0,
            out=out.address,
            format=matrix.format.id,
            outputs=out.width,
            first=head * rows,
            end=(head + 1) * rows,
        )
        for head in range(heads)
    ]
    batches = [products[at : at + MAX_PRODUCTS] for at in range(0, heads, MAX_PRODUCTS)]
    if ops.phase is Phase.DECODE:
        for batch in batches:
            matmul.exact_products(launch, x, batch)
        return
    with ops.scratch:
        operand = empty_operand(ops.scratch, x.rows, x.width, [matrix])
        gemm.convert(launch, operand, x)
        for batch in batches:
            gemm.multiply(launch, operand, batch)
