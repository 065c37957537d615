"""The ops on CPU threads. A token gets the same bits in a prefill as in a decode step."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from moe_engine import _native
from moe_engine._native import DELTA_DIM, LATENT_WIDTH
from moe_engine.arithmetic import pieces
from moe_engine.backends.cpu.entries import CpuEntryOps
from moe_engine.backends.cpu.streams import CpuStreamOps
from moe_engine.experts.host import HostExperts
from moe_engine.experts.layout import Activation
from moe_engine.memory.base import Memory
from moe_engine.memory.host import view
from moe_engine.memory.scratch import Scratch
from moe_engine.ops.indexer import Indexer
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import (
    SOFTMAX,
    Attention,
    Convolution,
    DeltaRule,
    KvFormat,
    Latent,
    Matrix,
    Routing,
    Scoring,
    Selection,
    Tensor,
    Tile,
)
from moe_engine.runner.batch import read_rows

ROWS_AT_ONCE = 128  # their rounded activations stay in L2


def _floats(x: Tensor) -> NDArray[np.float32]:
    return view(x.address, np.float32, x.rows, x.width)


def _product(m: Matrix, out: Tensor) -> _native.CpuProduct:
    return _native.CpuProduct(
        weights=m.address,
        format=m.format.id,
        rows=m.rows,
        width=m.width,
        bias=m.bias_address,
        out=out.address,
    )


class CpuOps(CpuStreamOps, CpuEntryOps):
    def __init__(self, memory: Memory, scratch: Scratch, host: HostExperts, kv: KvFormat) -> None:
        super().__init__(memory, scratch, host.layout, kv)
        self._host = host
        self._cpu = host.cpu

    def norm(self, x: Tensor, weight: Matrix, epsilon: float, gate: Tensor | None = None) -> Tensor:
        out = self.empty(x.rows, x.width)
        runs = x.rows * x.width // weight.width
        gates = gate.address if gate else 0
        self._cpu.norm(out.address, x.address, weight.address, gates, runs, weight.width, epsilon)
        return out

    def linear(self, x: Tensor, *matrices: Matrix) -> list[Tensor]:
        assert all(m.width == x.width for m in matrices)
        outs = [self.empty(x.rows, m.rows) for m in matrices]
        for first, rows in pieces(x.rows, ROWS_AT_ONCE):
            products = [
                _product(m, out.slice(first, 0)) for m, out in zip(matrices, outs, strict=True)
            ]
            self._cpu.linear(x.slice(first, rows).address, rows, products)
        return outs

    def add_linear(
        self,
        total: Tensor,
        x: Tensor,
        matrix: Matrix,
        scale: float = 1.0,
        gate: Tensor | None = None,
    ) -> None:
        (y,) = self.linear(x, matrix)
        self._cpu.add(total.address, y.address, gate.address if gate else 0, scale, y.rows, y.width)

    def activate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        out = self.empty(gate.rows, gate.width)
        addresses = out.address, gate.address, up.address
        self._cpu.activate(*addresses, activation.value, out.rows, out.width)
        return out

    def add(self, total: Tensor, x: Tensor) -> None:
        self._cpu.add(total.address, x.address, 0, 1.0, x.rows, x.width)

    def add_norm(
        self, total: Tensor, x: Tensor, weight: Matrix, epsilon: float, factor: Matrix | None = None
    ) -> None:
        with self.scratch:
            self.add(total, self.norm(x, weight, epsilon))
        if factor:
            _floats(total)[:] *= view(factor.address, np.float32, 1)

    def soft_cap(self, x: Tensor, limit: float) -> None:
        self._cpu.soft_cap(x.address, limit, x.rows, x.width)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, layer: Attention, tile: Tile) -> Tensor:
        out = self.empty(q.rows, layer.heads * layer.dim)
        queries = self.empty(out.rows, out.width)
        packed = self._pack_attention(out, q, k, v, layer, tile)
        self._cpu.attention(packed, queries.address, *layer.selection or ())
        return out

    def latent_attention(self, q: Tensor, kv: Tensor, layer: Latent, tile: Tile) -> Tensor:
        out = self.empty(q.rows, layer.from_latent.rows if layer.heads else 0)
        with self.scratch:
            queries = self.empty(q.rows, layer.heads * LATENT_WIDTH)
            products = _product(layer.to_latent, queries), _product(layer.from_latent, out)
            self._cpu.latent_attention(self._pack_latent(q, kv, layer, tile), *products)
        return out

    def select_groups(
        self, queries: Tensor | None, keys: Tensor, layer: Indexer, tile: Tile
    ) -> Selection:
        chosen = self.empty(tile.rows, layer.kept).address
        packed = layer.pack(queries, keys, tile, self.kv)
        _native.select_groups(self._cpu, packed, chosen, layer.kept)
        return Selection(chosen, layer.kept)

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        out = self.empty(left.rows, 2 * left.width)
        np.concatenate([_floats(left), _floats(right)], 1, out=_floats(out))
        return out

    def delay(self, x: Tensor, state_offset: int, tile: Tile) -> Tensor:
        out = self.empty(x.rows, x.width)
        nbytes = 4 * x.width
        for r, row in enumerate(read_rows(tile)):
            new = x.slice(r, 1).address
            kept = row.state + state_offset
            self.memory.copy([(out.slice(r, 1).address, kept, nbytes), (kept, new, nbytes)])
            if row.snapshot:
                self.memory.copy([(row.snapshot + state_offset, new, nbytes)])
        return out

    def convolve(self, x: Tensor, layer: Convolution, tile: Tile) -> Tensor:
        out = self.empty(x.rows, x.width)
        self._cpu.convolve(self._pack_convolution(out, x, layer, tile))
        return out

    def delta_rule(
        self, qkv: Tensor, alpha: Tensor, beta: Tensor, layer: DeltaRule, tile: Tile
    ) -> Tensor:
        out = self.empty(qkv.rows, layer.value_heads * DELTA_DIM)
        self._cpu.delta_rule(self._pack_delta_rule(out, qkv, alpha, beta, layer, tile))
        return out

    def route(self, u: Tensor, logits: Tensor, layer: int, scoring: Scoring = SOFTMAX) -> Routing:
        routing = self._new_routing(u.rows, layer)
        choice_bias, scales = scoring.addresses
        self._cpu.route(
            experts=routing.experts,
            weights=routing.weights,
            logits=logits.address,
            rows=logits.rows,
            count=logits.width,
            used=self.experts.used,
            score=scoring.score.value,
            choice_bias=choice_bias,
            scales=scales,
        )
        return routing

    def add_experts(self, total: Tensor, u: Tensor, routing: Routing, scale: float = 1.0) -> None:
        layer, experts, weights = routing
        decoding = self.phase is Phase.DECODE
        if not decoding:
            chosen = self.memory.read(experts, np.int32, u.rows, self.experts.used)
            self._host.seed(layer, chosen)
            self._host.read_ahead(layer, np.bincount(chosen.ravel()))
        self._host.compute.add_experts(
            layer, total.address, u.address, u.rows, experts, weights, scale, decoding
        )
