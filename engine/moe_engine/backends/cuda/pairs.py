"""A prefill chunk's (row, expert) pairs in one layer, sorted by expert."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from moe_engine._native import Product
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.backends.cuda.streaming import Parts, group_experts
from moe_engine.experts.layout import LEAST_GROUP_PAIRS
from moe_engine.ops.base import Ops
from moe_engine.ops.tensors import Routing, Tensor

ADDED_COLUMNS = 512  # that a warp of `add_group` takes at a time
ADDING_WARPS = 8


class Pairs:
    """Sorts the pairs, and a pair's place is its rank. `chosen` is the routing's choice."""

    def __init__(self, ops: Ops, routing: Routing, chosen: NDArray[np.int32], scale: float) -> None:
        rows = len(chosen)
        self._memory = ops.memory
        self._routing = routing
        self._scale = float(scale)
        self._used = ops.experts.used
        self._group_size = ops.experts.group_size
        self._parts = ops.experts.layers[routing.layer].matrices
        self.chosen = chosen
        self.counts = np.bincount(chosen.ravel(), minlength=ops.experts.per_layer)
        self.most = rows if ops.experts.dense else max(rows, LEAST_GROUP_PAIRS)  # in a group
        # The tables of `list_pairs`.
        self._addends = ops.empty(1, 5 * chosen.size + len(self.counts)).address
        self._rows = self._addends + 8 * chosen.size
        self._places = self._rows + 4 * chosen.size
        self._order = self._places + 4 * chosen.size  # the experts' groups follow it
        self._ranks = np.arange(len(self.counts), dtype=np.int16)  # by which experts are sorted
        self._starts: list[int] = []
        self._groups: list[list[int]] = []

    def group(self, elsewhere: list[int]) -> list[list[int]]:
        """Groups all experts but these, whose pairs get the last places."""
        self._ranks[elsewhere] += len(self.counts)
        counts = np.where(self._ranks < len(self.counts), self.counts, 0).tolist()
        self._starts = [0, *accumulate(counts)]
        self._groups = group_experts(counts, self._group_size, self.most)
        return self._groups

    def upload(self, launch: Launcher, with_addends: bool = False) -> None:
        """Makes the GPU's tables. The pairs that get addends are left out by `add`."""
        count = self.chosen.size
        tables = np.zeros(count + len(self.counts), np.int32)
        tables[:count] = self._ranks.take(self.chosen.ravel()).argsort(kind="stable")
        for index, group in enumerate(self._groups):
            tables[count:][group] = index
        self._memory.write(self._order, tables)
        launch(
            "list_pairs",
            (ceil_div(count, 256),),
            256,
            self._rows,
            self._places,
            self._addends if with_addends else 0,
            self._order,
            self._order + 4 * count,
            self._routing.experts,
            self._routing.weights,
            self._scale,
            count,
            self._used,
        )

    def span(self, group: list[int]) -> tuple[int, int]:
        return self._starts[group[0]], self._starts[group[-1] + 1]

    def rows_from(self, place: int) -> int:
        """The address of a list with the row of each place from this one on."""
        return self._rows + 4 * place

    def addends_from(self, place: int) -> int:
        """The same of their addends."""
        return self._addends + 8 * place

    def products(
        self, group: list[int], parts: Parts, outs: Sequence[int]
    ) -> tuple[list[Product], list[Product]]:
        """A group's products: gates and ups, then downs. Each kind goes to its address in `outs`,
        from the first row on."""
        spans = list(pairwise(accumulate(self.counts[group].tolist(), initial=0)))
        all_biases = parts[3:] or [[0] * len(group)] * 3
        gates, ups, downs = (
            [
                Product(
                    weights=w,
                    bias=bias,
                    out=out,
                    format=part.format.id,
                    outputs=part.rows,
                    first=start,
                    end=end,
                )
                for w, bias, (start, end) in zip(weights, biases, spans, strict=True)
            ]
            for weights, biases, out, part in zip(
                parts[:3], all_biases, outs, self._parts, strict=True
            )
        )
        return gates + ups, downs

    def add(self, launch: Launcher, total: Tensor, results: Tensor, first: int, end: int) -> None:
        """Adds the results of these places to their rows, in the order of the experts."""
        blocks = ceil_div(total.rows, ADDING_WARPS)
        is_few = blocks < 8 * launch.gpu.multiprocessors
        launch(
            "add_group",
            (blocks, ceil_div(total.width, ADDED_COLUMNS) if is_few else 1),
            32 * ADDING_WARPS,
            total.address,
            results.address,
            self._routing.weights,
            self._scale,
            total.rows,
            total.width,
            self._used,
            self._places,
            first,
            end,
        )
