"""Moves NumPy arrays into a back end's scratch, and results out of it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_engine.model_file.formats import F32
from moe_engine.ops.base import Ops
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import Matrix, Tensor, Tile
from moe_engine.runner.batch import Feed, write_tables


class Arrays:
    def __init__(self, ops: Ops) -> None:
        self.ops = ops

    def place(self, array: NDArray[Any]) -> int:
        address = self.ops.scratch.take(array.nbytes)
        self.ops.memory.write(address, array)
        return address

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return Tensor(self.place(array.astype(np.float32)), *array.shape)

    def floats(self, array: NDArray[Any]) -> Matrix:
        rows, width = np.atleast_2d(array).shape
        return Matrix(F32, rows, width, self.place(array.astype(np.float32)))

    def read(self, tensor: Tensor) -> NDArray[np.float32]:
        return self.ops.memory.read(tensor.address, np.float32, tensor.rows, tensor.width)

    def begin(self, phase: Phase, feeds: list[Feed]) -> Tile:
        """Begins a forward pass over the feeds, and counts their tokens as read."""
        self.ops.phase = phase
        (tile,) = write_tables(self.ops, feeds, sum(len(feed.tokens) for feed in feeds))
        for feed in feeds:
            feed.sequence.tokens += feed.tokens
        return tile
