"""The image encoder of Qwen3.5 and later: a vision transformer over patches, and a merger that
turns each square of four patches into one row for the text model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from moe_engine.arithmetic import pieces
from moe_engine.memory.scratch import SMALLEST_BLOCK
from moe_engine.model_file.header import TensorInfo
from moe_engine.model_file.projector import MERGED_SIDE, PATCH_SIDE, VisionConfig
from moe_engine.ops.tensors import Matrix, Tensor
from moe_engine.ops.vision import Grid, Heads, Operand, VisionOps

ROPE_BASE = 1e4
TABLE = "v.position_embd.weight"

Weights = dict[str, Matrix]  # of one stage, without "v.blk.N." and ".weight", with their biases


def unpack(ops: VisionOps, placed: Iterable[tuple[TensorInfo, int]]) -> Weights:
    """Brings a stage's tensors, which lie at these addresses, into scratch."""
    tensors = {}
    for info, address in placed:
        name = info.name.split(".", 3)[3] if info.name.startswith("v.blk.") else info.name
        is_matrix = len(info.shape) > 1 and info.name != TABLE
        tensors[name.removesuffix(".weight")] = (ops.matrix if is_matrix else ops.vector)(
            info, address
        )
    for name, tensor in tensors.items():
        tensor.bias = tensors.get(f"{name}.bias")
    return tensors


def encode(
    ops: VisionOps,
    config: VisionConfig,
    stages: Iterator[Weights],
    rgb: NDArray[np.uint8],
    after_tile: Callable[[], None],
) -> Tensor:
    """The rows of an image's tokens. `rgb` is [y, x, channel], with sides of whole tokens. Each of
    `stages` is taken in turn, and is dropped with its part of the scratch."""
    grid = Grid(rgb.shape[0] // PATCH_SIDE, rgb.shape[1] // PATCH_SIDE)
    epsilon = config.epsilon

    def for_tiles(work: Callable[[Tensor, int], None]) -> None:
        for first, count in pieces(grid.patches, ops.tile_patches):
            with ops.scratch:
                work(x.slice(first, count), first)
            after_tile()

    def add_patches(own: Tensor, first: int) -> None:
        patches = ops.patches(pixels, grid, first, own.rows)
        for kernel in ("v.patch_embd", "v.patch_embd.weight.1"):  # a still image is two frames
            ops.add_linear(own, patches, w[kernel])

    def store_heads(own: Tensor, first: int) -> None:
        u = ops.layer_norm(own, w["ln1"], epsilon)
        ops.store_heads(heads, ops.linear(u, w["attn_qkv"]), first)

    def finish_block(own: Tensor, first: int) -> None:
        ops.add_linear(own, ops.attend(heads, first, own.rows), w["attn_out"])
        u = ops.layer_norm(own, w["ln2"], epsilon)
        ops.add_linear(own, ops.gelu_linear(u, w["ffn_up"], exact=False), w["ffn_down"])

    x = ops.empty(grid.patches, config.hidden)
    with ops.scratch:
        w = next(stages)
        pixels = _place(ops, rgb)
        ops.positions(x, w["v.position_embd"], config.table_side, grid)
        for_tiles(add_patches)
    with ops.scratch:
        stored = ops.scratch.take(ops.heads_bytes(grid.patches, config.heads))
        turns = _place(ops, _rope_turns(max(grid), config.head_dim))
        heads = Heads(stored, grid, config.heads, config.head_dim, turns)
        for _ in range(config.blocks):
            with ops.scratch:
                w = next(stages)
                for_tiles(store_heads)
                for_tiles(finish_block)
    w = next(stages)
    u = ops.layer_norm(x, w["v.post_ln"], epsilon)
    squares = Operand(u.address, u.rows // MERGED_SIDE**2, u.width * MERGED_SIDE**2)
    middle = ops.gelu_linear(squares, w["mm.0"], exact=True)
    return ops.linear(middle, next(stages)["mm.2"])


def scratch_bytes(ops: VisionOps, config: VisionConfig, patches: int) -> int:
    """About what `encode` borrows. Scratch comes in blocks, which do not fill up."""
    hidden = config.hidden
    *_, block, widening, narrowing = (
        ops.operand_bytes * sum(map(math.prod, stage.values())) for stage in config.stages
    )
    tile = min(patches, ops.tile_patches) * 4 * (2 * hidden + max(2 * hidden, config.feed_forward))
    blocks = ops.heads_bytes(patches, config.heads) + block + tile
    merger = widening + narrowing + patches * (2 * ops.operand_bytes * hidden + config.outputs)
    return 4 * patches * hidden + blocks + merger + 2 * SMALLEST_BLOCK


def _rope_turns(positions: int, dim: int) -> NDArray[np.float32]:
    angles = np.outer(np.arange(positions), ROPE_BASE ** (-np.arange(dim // 4) / (dim // 4)))
    return np.stack([np.cos(angles), np.sin(angles)], -1).astype(np.float32)


def _place(ops: VisionOps, array: NDArray[np.generic]) -> int:
    address = ops.scratch.take(array.nbytes)
    ops.memory.write(address, array)
    return address
