"""Residual streams and n-grams in plain torch."""

from __future__ import annotations

import torch
from torch.nn import functional

from moe_engine._native import CONV_TAPS
from moe_engine.backends.reference.views import floats, normalised
from moe_engine.ops.base import Ops
from moe_engine.ops.streams import Branch, Gates
from moe_engine.ops.tensors import Convolution, Matrix, Tensor, Tile
from moe_engine.runner.batch import read_rows


def _streams(x: Tensor, width: int) -> torch.Tensor:
    return floats(*x).view(x.rows, -1, width)


class ReferenceStreamOps(Ops):
    def _result(self, values: torch.Tensor) -> Tensor:
        out = self.empty(len(values), values[0].numel())
        floats(*out).copy_(values.flatten(1))
        return out

    def spread(self, x: Tensor, streams: int) -> Tensor:
        return self._result(floats(*x).repeat(1, streams))

    def grouped_norm(
        self, x: Tensor, weight: Matrix, epsilon: float, gate: Tensor | None = None
    ) -> Tensor:
        runs = floats(*x).view(x.rows, -1, weight.rows, weight.width)
        y = normalised(runs, weight, epsilon).flatten(1)
        return self._result(y * floats(*gate).sigmoid() if gate else y)

    def read_streams(self, out: Tensor, x: Tensor, gates: Gates, branch: Branch | None) -> None:
        normal = self.grouped_norm(x, gates.norm, gates.epsilon)
        low, *injections = self.linear(normal, *gates.inputs)
        floats(*low).copy_(functional.silu(floats(*low) / gates.streams))
        (opening,) = self.linear(low, gates.up)
        gated = _streams(normal, out.width) * _streams(opening, out.width).sigmoid()
        floats(*out).copy_(gated.mean(1))
        if branch:
            floats(*branch.total).zero_()
            floats(*branch.shares).copy_(2 * (floats(*injections[0]) / gates.streams).sigmoid())

    def add_to_streams(self, x: Tensor, branch: Branch) -> None:
        added = floats(*branch.shares)[..., None] * floats(*branch.total)[:, None]
        floats(*x).add_(added.flatten(1))

    def gate_by_match(self, out: Tensor, keys: Tensor, queries: Tensor, value: Tensor) -> None:
        width = value.width
        match = (_streams(keys, width) * _streams(queries, width)).sum(-1) / width**0.5
        gate = (match.sign() * match.abs().clamp(min=1e-6).sqrt()).sigmoid()
        _streams(out, width).copy_(gate[..., None] * floats(*value)[:, None])

    def add_spaced_convolution(
        self, total: Tensor, x: Tensor, layer: Convolution, spacing: int, tile: Tile
    ) -> None:
        taps = floats(layer.taps.address, x.width, CONV_TAPS).T
        shape = (CONV_TAPS - 1) * spacing, x.width
        for out, new, row in zip(floats(*total), floats(*x), read_rows(tile), strict=True):
            window = torch.cat([floats(row.state + layer.state_offset, *shape), new[None]])
            out += functional.silu((window[::spacing] * taps).sum(0))
            for address in filter(None, (row.state, row.snapshot)):
                floats(address + layer.state_offset, *shape).copy_(window[1:])
