"""How blocks read the residual and add to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from moe_engine.models.weights import Weights
from moe_engine.ops.base import Ops
from moe_engine.ops.operands import Readers
from moe_engine.ops.tensors import Matrix, Tensor

Reader = Callable[[Ops, Tensor], Tensor]  # from the residual to the input of a matrix


class Connection(Protocol):
    def __call__(
        self, ops: Ops, x: Tensor, readers: Readers = ()
    ) -> AbstractContextManager[tuple[Tensor, Tensor]]:
        """`with connection(ops, x) as (u, total)` gives a block its input, and the rows that it
        adds to. A block that only multiplies u names the matrices, as for `Ops.norm_for`."""


class Residual(Protocol):
    """Declares the weights that lie between the residual and the blocks."""

    def start(self, ops: Ops, embeddings: Tensor) -> Tensor:
        """The residual before the first layer."""

    def connection(self, layer: int, part: str, norm: str) -> Connection:
        """For a layer's "attn" or "ffn". `norm` names the block's own norm, if files have one."""

    def output(self) -> Reader:
        """What the output matrix takes."""


MakeResidual = Callable[[Weights, int, float], Residual]  # takes the hidden size and epsilon


class PlainResidual:
    """One row for each token. A block reads it through an RMS norm, and adds to it in place."""

    def __init__(self, weights: Weights, hidden: int, epsilon: float) -> None:
        self._weights = weights
        self._hidden = hidden
        self._epsilon = epsilon

    def start(self, ops: Ops, embeddings: Tensor) -> Tensor:
        return embeddings

    def connection(self, layer: int, part: str, norm: str) -> Connection:
        weight = self._norm(f"blk.{layer}.{norm}")

        @contextmanager
        def connect(ops: Ops, x: Tensor, readers: Readers = ()) -> Iterator[tuple[Tensor, Tensor]]:
            yield ops.norm_for(readers, x, weight, self._epsilon), x

        return connect

    def output(self) -> Reader:
        weight = self._norm("output_norm")
        return lambda ops, x: ops.norm(x, weight, self._epsilon)

    def _norm(self, name: str) -> Matrix:
        return self._weights.floats(f"{name}.weight", self._hidden)


class PostNormResidual(PlainResidual):
    """Gemma's: a block's sum goes through a norm too. After each layer, the whole residual is
    scaled."""

    def connection(self, layer: int, part: str, norm: str) -> Connection:
        block = f"blk.{layer}"
        weight = self._norm(f"{block}.{norm}")
        after = self._norm(f"{block}.post_{'attention' if part == 'attn' else 'ffw'}_norm")
        factor = None
        if part == "ffn":
            factor = self._weights.floats(f"{block}.layer_output_scale.weight", 1)

        @contextmanager
        def connect(ops: Ops, x: Tensor, readers: Readers = ()) -> Iterator[tuple[Tensor, Tensor]]:
            total = ops.zeros(x.rows, x.width)
            yield ops.norm_for(readers, x, weight, self._epsilon), total
            ops.add_norm(x, total, after, self._epsilon, factor)

        return connect
