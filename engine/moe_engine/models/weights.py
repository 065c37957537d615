"""The trunk: the weights that every token needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from moe_engine import _native
from moe_engine.arithmetic import round_up
from moe_engine.memory.base import Memory
from moe_engine.model_file.formats import F32, I32
from moe_engine.model_file.gds import VramReader
from moe_engine.model_file.header import GgufFile, TensorInfo
from moe_engine.model_file.reader import Disk
from moe_engine.ops.tensors import Matrix

ALIGNMENT = 256

Source = TensorInfo | list[TensorInfo] | NDArray[np.float32]  # a list has runs of a matrix's rows
Change = Callable[[NDArray[np.float32]], NDArray[np.float32]]


class Weights:
    """A model declares its tensors here, so that their size is known before any is read."""

    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._sources: dict[Matrix, Source] = {}
        self._changes: dict[Matrix, Change] = {}
        self._ones: dict[int, Matrix] = {}

    @property
    def matrices(self) -> list[Matrix]:
        return list(self._sources)

    @property
    def nbytes(self) -> int:
        return total_bytes(self._sources)

    def by_block(self) -> dict[str, list[Matrix]]:
        """The matrices of each of the file's blocks, such as "blk.3"."""
        found: dict[str, list[Matrix]] = {}
        for matrix, source in self._sources.items():
            info = source[0] if isinstance(source, list) else source
            if isinstance(info, TensorInfo) and info.name.startswith("blk."):
                found.setdefault(".".join(info.name.split(".")[:2]), []).append(matrix)
        return found

    def matrix(self, name: str, rows: int, width: int) -> Matrix:
        """Declares a matrix, with its bias if the file has one."""
        info = self._matrix_info(name, rows, width)
        bias = self._bias(name.removesuffix(".weight"), rows)
        return self._declare(Matrix(info.format, rows, width, bias=bias), info)

    def by_head(self, name: str, heads: int, rows: int, width: int) -> Matrix:
        """A matrix for each head, as one that has their rows in turn."""
        info = self._matrix_info(name, heads, rows, width)
        return self._declare(Matrix(info.format, heads * rows, width), info)

    def stacked(self, block: str, name: str, width: int, **rows: int) -> list[Matrix]:
        """Matrices of one input. A file has each under its own name, or their rows in this order
        in the one tensor `name`."""
        if f"{block}.{name}.weight" not in self._file.tensors:
            return [self.matrix(f"{block}.{own}.weight", n, width) for own, n in rows.items()]
        whole = self.matrix(f"{block}.{name}.weight", sum(rows.values()), width)
        info = self._sources.pop(whole)
        biases = whole.bias and self._sources.pop(whole.bias)
        assert isinstance(info, TensorInfo)
        parts = []
        first = 0
        for own, count in rows.items():
            bias: Matrix | None
            if isinstance(biases, TensorInfo):
                bias = self._declare(Matrix(F32, 1, count), _piece(biases, first, 1, count))
            else:
                bias = self._bias(f"{block}.{own}", count)
            part = Matrix(info.format, count, width, bias=bias)
            parts.append(self._declare(part, _piece(info, first * width, count, width)))
            first += count
        return parts

    def interleaved(
        self, name: str, width: int, groups: int, *layouts: Sequence[range]
    ) -> list[Matrix]:
        """Matrices of one input, from a tensor of `groups` equal groups of rows. A layout makes
        one: it has the first range of every group's rows, then the second range and so on."""
        group_rows = sum(len(run) for layout in layouts for run in layout)
        info = self._matrix_info(name, groups * group_rows, width)
        matrices = []
        for layout in layouts:
            runs = [
                _piece(info, (group * group_rows + run.start) * width, len(run), width)
                for run in layout
                for group in range(groups)
            ]
            rows = groups * sum(map(len, layout))
            matrices.append(self._declare(Matrix(info.format, rows, width), runs))
        return matrices

    def split(self, name: str, width: int, rows: Sequence[int]) -> list[Matrix]:
        """Matrices with these numbers of rows, which follow each other in one tensor."""
        ends = pairwise(accumulate(rows, initial=0))
        return self.interleaved(name, width, 1, *([range(*bounds)] for bounds in ends))

    def integers(self, name: str, width: int, rows: int) -> Matrix:
        """A table of int32, whose bits pass for F32."""
        info = self._file.tensor(name, rows, width)
        if info.format != I32:
            raise self._file.damaged(f"its tensor {name} is {info.format.name} instead of I32")
        return self._declare(Matrix(F32, rows, width), replace(info, format=F32))

    def floats(self, name: str, width: int, rows: int = 1) -> Matrix:
        """A small tensor that ops take as F32, however it is stored."""
        return self._declare(Matrix(F32, rows, width), self._file.tensor(name, rows, width))

    def derived(self, name: str, width: int, change: Change) -> Matrix:
        """A vector that is computed from one of the file's, while loading."""
        vector = self.floats(name, width)
        self._changes[vector] = change
        return vector

    def floats_in_rows(self, name: str, width: int, rows: int) -> Matrix:
        """As `floats`, for a tensor that a file may also keep as one long row."""
        flat = name in self._file.tensors and len(self._file.tensors[name].shape) == 1
        info = self._file.tensor(name, *((rows * width,) if flat else (rows, width)))
        return self._declare(Matrix(F32, rows, width), info)

    def constant(self, values: NDArray[np.float32]) -> Matrix:
        return self._declare(Matrix(F32, 1, len(values)), values)

    def ones(self, width: int) -> Matrix:
        """The weight of a norm that has none."""
        if width not in self._ones:
            self._ones[width] = self.constant(np.ones(width, np.float32))
        return self._ones[width]

    def load(
        self,
        matrices: Sequence[Matrix],
        disk: Disk,
        cpu: _native.Cpu,
        memory: Memory,
        address: int,
        progress: Callable[[float], None],
        direct: VramReader | None = None,
    ) -> None:
        """Puts these of its matrices one after another, in `total_bytes` from `address` on."""
        start = address
        total = total_bytes(matrices)
        for matrix in matrices:
            source = self._sources[matrix]
            matrix.address = address
            if isinstance(source, list):
                _load_runs(disk, source, memory, address)
            elif not isinstance(source, TensorInfo):
                memory.write(address, source)
            elif change := self._changes.get(matrix):
                memory.write(address, change(read_floats(disk, cpu, source)).astype(np.float32))
            elif source.format != matrix.format:
                memory.write(address, read_floats(disk, cpu, source))
            elif direct:
                direct.read([(address, source.offset, source.nbytes)])
            else:
                load_tensor(disk, source, memory, address)
            address += round_up(matrix.nbytes, ALIGNMENT)
            progress((address - start) / total)

    def _matrix_info(self, name: str, *shape: int) -> TensorInfo:
        info = self._file.tensor(name, *shape)
        if (width := shape[-1]) % 32:
            raise self._file.damaged(f"its tensor {name} has a width of {width}")
        return info

    def _bias(self, stem: str, rows: int) -> Matrix | None:
        return self.floats(f"{stem}.bias", rows) if f"{stem}.bias" in self._file.tensors else None

    def _declare(self, matrix: Matrix, source: Source) -> Matrix:
        self._sources[matrix] = source
        return matrix


def load_tensor(disk: Disk, info: TensorInfo, memory: Memory, address: int) -> None:
    for offset, piece in disk.read([(info.offset, info.nbytes)]):
        memory.write(address + offset - info.offset, piece)


def _load_runs(disk: Disk, runs: list[TensorInfo], memory: Memory, address: int) -> None:
    for _, piece in disk.read([(run.offset, run.nbytes) for run in runs]):
        memory.write(address, piece)
        address += piece.nbytes


def _piece(info: TensorInfo, skipped_weights: int, *shape: int) -> TensorInfo:
    return replace(info, shape=shape, offset=info.offset + info.format.row_bytes(skipped_weights))


def read_floats(disk: Disk, cpu: _native.Cpu, info: TensorInfo) -> NDArray[np.float32]:
    blocks = np.concatenate([piece.copy() for _, piece in disk.read([(info.offset, info.nbytes)])])
    out = np.empty(info.shape, np.float32)
    cpu.dequantise(out.ctypes.data, blocks.ctypes.data, info.format.id, 1, out.size)
    return out


def total_bytes(matrices: Iterable[Matrix]) -> int:
    return sum(round_up(matrix.nbytes, ALIGNMENT) for matrix in matrices)
