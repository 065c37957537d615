"""The image encoder's ops on the GPU. Weights cross PCIe beside the kernels of the stage before."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from moe_engine._native import PATCH_VALUES
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.memory.base import Copy, Memory
from moe_engine.memory.scratch import Scratch
from moe_engine.ops.tensors import Matrix, Tensor
from moe_engine.ops.vision import Ending, Grid, Heads, Operand, VisionOps

TILE = 128  # as in kernels/vision/encoder.cu
BAND_TILES = 8


class CudaVisionOps(VisionOps):
    """`upload` starts a copy on a stream, at the pace of the link."""

    operand_bytes = 2
    tile_patches = 4096

    def __init__(
        self,
        launch: Launcher,
        memory: Memory,
        scratch: Scratch,
        upload: Callable[[Any, Copy], None],
    ) -> None:
        super().__init__(memory, scratch)
        self._launch = launch
        self._gpu = launch.gpu
        self._upload = upload
        self._stream = self._gpu.new_copy_stream()
        self._landing = 0  # where weights arrive, as the file has them
        self._arrived = self._gpu.new_event()
        self._landing_free = self._gpu.new_event()

    @contextmanager
    def link(self, most_bytes: int) -> Iterator[None]:
        gpu = self._gpu
        self._landing = self.scratch.take(most_bytes)
        gpu.record(gpu.stream, self._landing_free)
        try:
            yield
        finally:
            gpu.synchronize(self._stream)
            gpu.synchronize(gpu.stream)

    @contextmanager
    def fetched(self, source: int, nbytes: int) -> Iterator[int]:
        gpu = self._gpu
        gpu.wait(self._stream, self._landing_free)
        self._upload(self._stream, (self._landing, source, nbytes))
        gpu.record(self._stream, self._arrived)
        gpu.wait(gpu.stream, self._arrived)
        yield self._landing
        gpu.record(gpu.stream, self._landing_free)
        gpu.await_event(self._arrived)  # the card has the stage before to compute meanwhile

    def patches(self, rgb: int, grid: Grid, first: int, count: int) -> Operand:
        out = self.empty_operand(count, PATCH_VALUES)
        arguments = out.address, rgb, grid.columns, first
        self._launch("vision_patches", (count,), PATCH_VALUES // 2, *arguments)
        return out

    def positions(self, out: Tensor, table: Matrix, side: int, grid: Grid) -> None:
        arguments = out.address, table.address, side, out.width, grid.rows, grid.columns
        self._launch("vision_positions", (grid.patches,), 128, *arguments)

    def layer_norm(self, x: Tensor, weight: Matrix, epsilon: float) -> Operand:
        out = self.empty_operand(x.rows, x.width)
        addresses = out.address, x.address, weight.address, weight.bias_address
        self._launch("vision_norm", (x.rows // 4,), 128, *addresses, x.width, float(epsilon))
        return out

    def store_heads(self, heads: Heads, qkv: Tensor, first: int) -> None:
        addresses = heads.address, qkv.address, heads.turns
        sizes = heads.grid.patches, heads.grid.columns, heads.heads, heads.dim
        self._launch("vision_heads", (qkv.rows,), 256, *addresses, first, *sizes)

    def attend(self, heads: Heads, first: int, count: int) -> Operand:
        out = self.empty_operand(count, heads.heads * heads.dim)
        grid = ceil_div(count, TILE), heads.heads
        sizes = heads.grid.patches, heads.heads, heads.dim
        self._launch("vision_attend", grid, 128, out.address, heads.address, first, count, *sizes)
        return out

    def _fill_matrix(self, out: Operand, data: int, format: int, rows: int, width: int) -> None:
        arguments = out.address, data, format, rows, width, out.width
        self._launch("vision_matrix", (out.rows,), 128, *arguments)

    def _fill_vector(self, out: Tensor, data: int, format: int, count: int) -> None:
        arguments = out.address, data, format, count, out.width
        self._launch("vision_vector", (ceil_div(out.width, 256),), 256, *arguments)

    def _multiply(self, out: int, x: Operand, matrix: Matrix, ending: Ending) -> None:
        assert x.width == matrix.width
        tiles = ceil_div(x.rows, TILE)
        grid = min(tiles, BAND_TILES), ceil_div(matrix.rows, TILE), ceil_div(tiles, BAND_TILES)
        addresses = out, x.address, matrix.address, matrix.bias_address
        self._launch("vision_product", grid, 128, *addresses, x.rows, matrix.rows, x.width, ending)
