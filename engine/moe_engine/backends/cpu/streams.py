"""Residual streams and n-grams on CPU threads."""

from __future__ import annotations

import numpy as np

from moe_engine import _native
from moe_engine.memory.host import view
from moe_engine.ops.base import Ops
from moe_engine.ops.streams import Branch, Gates
from moe_engine.ops.tensors import Convolution, Matrix, Tensor, Tile


class CpuStreamOps(Ops):
    _cpu: _native.Cpu

    def spread(self, x: Tensor, streams: int) -> Tensor:
        out = self.empty(x.rows, streams * x.width)
        rows = view(x.address, np.float32, x.rows, 1, x.width)
        view(out.address, np.float32, x.rows, streams, x.width)[:] = rows
        return out

    def grouped_norm(
        self, x: Tensor, weight: Matrix, epsilon: float, gate: Tensor | None = None
    ) -> Tensor:
        out = self.empty(x.rows, x.width)
        addresses = out.address, x.address, weight.address, gate.address if gate else 0
        runs = x.rows * x.width // weight.width
        _native.grouped_norm(self._cpu, *addresses, runs, weight.rows, weight.width, epsilon)
        return out

    def read_streams(self, out: Tensor, x: Tensor, gates: Gates, branch: Branch | None) -> None:
        normal = self.grouped_norm(x, gates.norm, gates.epsilon)
        low, *injections = self.linear(normal, *gates.inputs)
        scale = 1 / gates.streams
        _native.scaled_silu(self._cpu, low.address, low.address, scale, low.rows, low.width)
        (opening,) = self.linear(low, gates.up)
        _native.blend_streams(
            self._cpu,
            input=out.address,
            total=branch.total.address if branch else 0,
            shares=branch.shares.address if branch else 0,
            normal=normal.address,
            gates=opening.address,
            injections=injections[0].address if branch else 0,
            rows=x.rows,
            streams=gates.streams,
            width=out.width,
        )

    def add_to_streams(self, x: Tensor, branch: Branch) -> None:
        total, shares = branch
        addresses = x.address, total.address, shares.address
        _native.add_to_streams(self._cpu, *addresses, x.rows, shares.width, total.width)

    def gate_by_match(self, out: Tensor, keys: Tensor, queries: Tensor, value: Tensor) -> None:
        addresses = out.address, keys.address, queries.address, value.address
        streams = keys.width // value.width
        _native.gate_by_match(self._cpu, *addresses, keys.rows, streams, value.width)

    def add_spaced_convolution(
        self, total: Tensor, x: Tensor, layer: Convolution, spacing: int, tile: Tile
    ) -> None:
        packed = self._pack_convolution(total, x, layer, tile)
        _native.add_spaced_convolution(self._cpu, packed, spacing)
