"""The image encoder's ops on CPU threads, in f32 throughout."""

from __future__ import annotations

from moe_engine import _native
from moe_engine.memory.base import Memory
from moe_engine.memory.scratch import Scratch
from moe_engine.ops.tensors import Matrix, Tensor
from moe_engine.ops.vision import Ending, Grid, Heads, Operand, VisionOps


class CpuVisionOps(VisionOps):
    tile_patches = 1152  # whole tasks of the kernels

    def __init__(self, memory: Memory, scratch: Scratch, cpu: _native.Cpu) -> None:
        super().__init__(memory, scratch)
        self._cpu = _native.CpuVision(cpu)

    def patches(self, rgb: int, grid: Grid, first: int, count: int) -> Operand:
        out = self.empty_operand(count, _native.PATCH_VALUES)
        self._cpu.patches(out.address, rgb, grid.columns, first, count)
        return out

    def positions(self, out: Tensor, table: Matrix, side: int, grid: Grid) -> None:
        self._cpu.positions(out.address, table.address, side, out.width, grid.rows, grid.columns)

    def layer_norm(self, x: Tensor, weight: Matrix, epsilon: float) -> Operand:
        out = self.empty_operand(x.rows, x.width)
        addresses = out.address, x.address, weight.address, weight.bias_address
        self._cpu.norm(*addresses, x.rows, x.width, epsilon)
        return out

    def store_heads(self, heads: Heads, qkv: Tensor, first: int) -> None:
        self._cpu.store_heads(
            stored=heads.address,
            patches=heads.grid.patches,
            heads=heads.heads,
            dim=heads.dim,
            qkv=qkv.address,
            turns=heads.turns,
            columns=heads.grid.columns,
            first=first,
            rows=qkv.rows,
        )

    def attend(self, heads: Heads, first: int, count: int) -> Operand:
        out = self.empty_operand(count, heads.heads * heads.dim)
        sizes = heads.grid.patches, heads.heads, heads.dim
        self._cpu.attend(out.address, heads.address, *sizes, first, count)
        return out

    def _fill_matrix(self, out: Operand, data: int, format: int, rows: int, width: int) -> None:
        self._cpu.matrix(out.address, data, format, rows, width, out.rows, out.width)

    def _fill_vector(self, out: Tensor, data: int, format: int, count: int) -> None:
        self._cpu.vector(out.address, data, format, count, out.width)

    def _multiply(self, out: int, x: Operand, matrix: Matrix, ending: Ending) -> None:
        assert x.width == matrix.width
        addresses = out, x.address, matrix.address, matrix.bias_address
        self._cpu.multiply(*addresses, x.rows, matrix.rows, x.width, ending)
