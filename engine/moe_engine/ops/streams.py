"""The operations of models with several residual streams, and of the n-grams added to those.

A row of the residual holds its streams side by side.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from moe_engine.ops.tensors import Convolution, Matrix, Tensor, Tile

WIDEST_STREAMS = 16_384  # together, each in whole warps: a GPU's block holds a row in registers


class Gates(NamedTuple):
    """The weights between the streams and one block."""

    norm: Matrix  # a row for each stream
    inputs: tuple[Matrix, ...]  # `down`, and `inject` where the block adds to the streams
    up: Matrix
    epsilon: float

    @property
    def streams(self) -> int:
        return self.norm.rows


class Branch(NamedTuple):
    """What a block adds to the streams."""

    total: Tensor  # [rows, hidden], which the block adds to
    shares: Tensor  # [rows, streams]: how much of it each stream takes

    def slice(self, first: int, rows: int) -> Branch:
        return Branch(self.total.slice(first, rows), self.shares.slice(first, rows))


class TableRows(Protocol):
    """The rows of the n-gram table that a forward pass needs. They may still be on their way."""

    @property
    def delivery(self) -> int:
        """Where a GPU finds a decode step's, behind their ticket (include/streams.h)."""

    def read(self, first: int, tokens: int) -> NDArray[np.float32]:
        """Waits for them, and gives each of these tokens' rows side by side."""


class StreamOps(ABC):
    table: TableRows | None = None  # the runner sets it before each forward pass

    @abstractmethod
    def spread(self, x: Tensor, streams: int) -> Tensor:
        """Copies each row to this many streams."""

    @abstractmethod
    def grouped_norm(
        self, x: Tensor, weight: Matrix, epsilon: float, gate: Tensor | None = None
    ) -> Tensor:
        """RMS norm of each run of `weight.width` values, times sigmoid(gate). The runs take the
        weight's rows in turn."""

    @abstractmethod
    def read_streams(self, out: Tensor, x: Tensor, gates: Gates, branch: Branch | None) -> None:
        """With n the `grouped_norm` of x, and S streams:

            out = the mean over the streams of n * sigmoid(up silu(down n / S))

        A branch's total becomes 0, and its shares 2 * sigmoid(inject n / S). `out` may come from
        `empty_for`. The caller returns the scratch that this takes."""

    @abstractmethod
    def add_to_streams(self, x: Tensor, branch: Branch) -> None:
        """Each stream += its share * total."""

    @abstractmethod
    def table_rows(self, tile: Tile, width: int) -> Tensor:
        """The tile's rows of `table`."""

    @abstractmethod
    def gate_by_match(self, out: Tensor, keys: Tensor, queries: Tensor, value: Tensor) -> None:
        """Each stream of out = value * sigmoid(the signed root of key . query / sqrt(width))."""

    @abstractmethod
    def add_spaced_convolution(
        self, total: Tensor, x: Tensor, layer: Convolution, spacing: int, tile: Tile
    ) -> None:
        """total += silu of a causal convolution whose taps are `spacing` tokens apart. Advances
        the rows' state."""
