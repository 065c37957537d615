"""The image encoder's ops in plain torch: what tests hold the other back ends to."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn import functional

from moe_engine.backends.reference.blocks import dequantise
from moe_engine.backends.reference.views import floats
from moe_engine.memory.host import view
from moe_engine.model_file.formats import FORMATS
from moe_engine.model_file.projector import MERGED_SIDE, PATCH_SIDE
from moe_engine.ops.tensors import Matrix, Tensor
from moe_engine.ops.vision import Ending, Grid, Heads, Operand, VisionOps


def _decoded(data: int, format: int, count: int) -> torch.Tensor:
    blocks = view(data, np.uint8, FORMATS[format].row_bytes(count))
    return torch.tensor(dequantise(blocks, FORMATS[format]))


def _by_squares(values: torch.Tensor) -> torch.Tensor:
    """From [rows, columns, ...] to [patches, ...]."""
    rows, columns, *rest = values.shape
    squares = values.reshape(rows // MERGED_SIDE, MERGED_SIDE, -1, MERGED_SIDE, *rest)
    return squares.transpose(1, 2).reshape(rows * columns, *rest)


def _stored(heads: Heads) -> torch.Tensor:
    return floats(heads.address, heads.grid.patches, 3, heads.heads, heads.dim)


class ReferenceVisionOps(VisionOps):
    def _result(self, values: torch.Tensor) -> Operand:
        out = self.empty_operand(len(values), values[0].numel())
        floats(*out).copy_(values.flatten(1))
        return out

    def patches(self, rgb: int, grid: Grid, first: int, count: int) -> Operand:
        pixels = view(rgb, np.uint8, grid.rows, PATCH_SIDE, grid.columns, PATCH_SIDE, 3)
        values = _by_squares(torch.from_numpy(pixels).permute(0, 2, 4, 1, 3))
        return self._result(values[first : first + count] / 127.5 - 1)

    def positions(self, out: Tensor, table: Matrix, side: int, grid: Grid) -> None:
        planes = floats(table.address, 1, side, side, out.width).permute(0, 3, 1, 2)
        stretched = functional.interpolate(planes, tuple(grid), mode="bilinear", align_corners=True)
        floats(*out).copy_(_by_squares(stretched[0].permute(1, 2, 0)))

    def layer_norm(self, x: Tensor, weight: Matrix, epsilon: float) -> Operand:
        scale = floats(weight.address, x.width)
        bias = floats(weight.bias_address, x.width)
        return self._result(functional.layer_norm(floats(*x), (x.width,), scale, bias, epsilon))

    def store_heads(self, heads: Heads, qkv: Tensor, first: int) -> None:
        grid = heads.grid
        own = slice(first, first + qkv.rows)
        places = torch.cartesian_prod(torch.arange(grid.rows), torch.arange(grid.columns))
        places = _by_squares(places.view(*grid, 2))[own]
        turns = floats(heads.turns, max(grid), heads.dim // 4, 2)[places]
        turns = torch.view_as_complex(turns).view(qkv.rows, 1, 1, -1)
        values = floats(*qkv).view(qkv.rows, 3, heads.heads, heads.dim)
        turned = torch.complex(*values[:, :2].chunk(2, -1)) * turns
        _stored(heads)[own, :2] = torch.cat([turned.real, turned.imag], -1)
        _stored(heads)[own, 2] = values[:, 2]

    def attend(self, heads: Heads, first: int, count: int) -> Operand:
        queries, keys, values = _stored(heads).permute(1, 2, 0, 3)
        scores = queries[:, first : first + count] @ keys.mT / heads.dim**0.5
        return self._result((scores.softmax(-1) @ values).transpose(0, 1))

    def _fill_matrix(self, out: Operand, data: int, format: int, rows: int, width: int) -> None:
        floats(*out).zero_()[:rows, :width] = _decoded(data, format, rows * width).view(rows, -1)

    def _fill_vector(self, out: Tensor, data: int, format: int, count: int) -> None:
        floats(*out).zero_()[0, :count] = _decoded(data, format, count)

    def _multiply(self, out: int, x: Operand, matrix: Matrix, ending: Ending) -> None:
        bias = floats(matrix.bias_address, matrix.rows) if matrix.bias else None
        y = functional.linear(floats(*x), floats(matrix.address, matrix.rows, x.width), bias)
        result = floats(out, *y.shape)
        if ending is Ending.ADD:
            y += result
        elif ending is not Ending.STORE:
            y = functional.gelu(y, approximate="tanh" if ending is Ending.TANH_GELU else "none")
        result.copy_(y)
