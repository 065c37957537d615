"""The operations that the image encoder is written in. Each back end implements them once."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

from moe_engine import _native
from moe_engine.arithmetic import round_up
from moe_engine.memory.base import Memory
from moe_engine.memory.scratch import Scratch
from moe_engine.model_file.formats import F32
from moe_engine.model_file.header import TensorInfo
from moe_engine.ops.tensors import Matrix, Tensor

PADDING = 32  # a matrix's sides are padded to multiples of this, with zeros


class Ending(IntEnum):
    """What a product does with its sums."""

    STORE = _native.VISION_STORE
    ADD = _native.VISION_ADD
    TANH_GELU = _native.VISION_TANH_GELU
    EXACT_GELU = _native.VISION_EXACT_GELU


class Operand(NamedTuple):
    """Rows that a matrix will multiply, in the precision that the device takes for that."""

    address: int
    rows: int
    width: int


class Grid(NamedTuple):
    """An image's size in patches. They are numbered by squares of 2 x 2, and those row by row."""

    rows: int
    columns: int

    @property
    def patches(self) -> int:
        return self.rows * self.columns


class Heads(NamedTuple):
    """Every patch's queries, keys and values, in a layout of the back end's own."""

    address: int
    grid: Grid
    heads: int
    dim: int
    turns: int  # the address of RoPE's [position, dim / 4, cosine and sine]


class VisionOps(ABC):
    """Results live in `scratch`. A run of patches is a multiple of 4 long, and all but an image's
    last are `tile_patches` long."""

    operand_bytes = 4
    tile_patches = 1024

    def __init__(self, memory: Memory, scratch: Scratch) -> None:
        self.memory = memory
        self.scratch = scratch

    def empty(self, rows: int, width: int) -> Tensor:
        return Tensor(self.scratch.take(4 * rows * width), rows, width)

    def empty_operand(self, rows: int, width: int) -> Operand:
        return Operand(self.scratch.take(self.operand_bytes * rows * width), rows, width)

    def heads_bytes(self, patches: int, heads: int) -> int:
        return self.operand_bytes * 3 * heads * round_up(patches, PADDING) * _native.VISION_HEAD

    def matrix(self, info: TensorInfo, data: int) -> Matrix:
        """Brings a tensor, which lies at `data` as the file has it, into the device's form."""
        rows = info.shape[0]
        width = math.prod(info.shape[1:])
        padded = self.empty_operand(round_up(rows, PADDING), round_up(width, PADDING))
        self._fill_matrix(padded, data, info.format.id, rows, width)
        return Matrix(info.format, padded.rows, padded.width, padded.address)

    def vector(self, info: TensorInfo, data: int) -> Matrix:
        """As `matrix`, but gives all its values in one row of f32."""
        count = math.prod(info.shape)
        padded = self.empty(1, round_up(count, PADDING))
        self._fill_vector(padded, data, info.format.id, count)
        return Matrix(F32, 1, padded.width, padded.address)

    def linear(self, x: Operand, matrix: Matrix) -> Tensor:
        out = self.empty(x.rows, matrix.rows)
        self._multiply(out.address, x, matrix, Ending.STORE)
        return out

    def add_linear(self, total: Tensor, x: Operand, matrix: Matrix) -> None:
        assert (total.rows, total.width) == (x.rows, matrix.rows)
        self._multiply(total.address, x, matrix, Ending.ADD)

    def gelu_linear(self, x: Operand, matrix: Matrix, exact: bool) -> Operand:
        """The GELU of the product, in its exact form or in the one with tanh."""
        out = self.empty_operand(x.rows, matrix.rows)
        self._multiply(out.address, x, matrix, Ending.EXACT_GELU if exact else Ending.TANH_GELU)
        return out

    @contextmanager
    def link(self, most_bytes: int) -> Iterator[None]:
        """Surrounds all uses of `fetched`. Afterwards the device reads none of their RAM."""
        yield

    @contextmanager
    def fetched(self, source: int, nbytes: int) -> Iterator[int]:
        """Gives the address at which ops that start inside this block find these bytes of RAM.
        After the block, `source` may be overwritten."""
        yield source

    @abstractmethod
    def patches(self, rgb: int, grid: Grid, first: int, count: int) -> Operand:
        """Each patch's [channel, y, x], from -1 to 1. `rgb` holds [y, x, channel] in bytes."""

    @abstractmethod
    def positions(self, out: Tensor, table: Matrix, side: int, grid: Grid) -> None:
        """Fills each patch's row bilinearly from [side, side, width], corners meeting corners."""

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Matrix, epsilon: float) -> Operand:
        """Normalises each row to mean 0 and variance 1, then applies the weight and its bias."""

    @abstractmethod
    def store_heads(self, heads: Heads, qkv: Tensor, first: int) -> None:
        """Keeps the heads of the patches from `first` on, with queries and keys turned by RoPE."""

    @abstractmethod
    def attend(self, heads: Heads, first: int, count: int) -> Operand:
        """Lets these patches attend to all."""

    @abstractmethod
    def _fill_matrix(self, out: Operand, data: int, format: int, rows: int, width: int) -> None: ...

    @abstractmethod
    def _fill_vector(self, out: Tensor, data: int, format: int, count: int) -> None: ...

    @abstractmethod
    def _multiply(self, out: int, x: Operand, matrix: Matrix, ending: Ending) -> None: ...
