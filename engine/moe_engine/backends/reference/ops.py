"""The ops in plain torch, with unrounded activations: what tests hold the other back ends to."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from moe_engine._native import CONV_TAPS, DELTA_DIM, LATENT_RANK, SWIGLU_LIMIT
from moe_engine.backends.reference.attention import attend
from moe_engine.backends.reference.blocks import dequantise
from moe_engine.backends.reference.entries import ReferenceEntryOps
from moe_engine.backends.reference.indexer import choose_groups, store_group_keys
from moe_engine.backends.reference.latent import attend_to_latents, rotate_tail, store_latents
from moe_engine.backends.reference.streams import ReferenceStreamOps
from moe_engine.backends.reference.views import floats, normalised
from moe_engine.experts.layout import Activation, ExpertLayout, SlotPart
from moe_engine.memory.base import Memory
from moe_engine.memory.host import view
from moe_engine.memory.scratch import Scratch
from moe_engine.model_file.formats import Format
from moe_engine.model_file.shards import SHARD_STRIDE
from moe_engine.ops.indexer import Indexer
from moe_engine.ops.tensors import (
    SOFTMAX,
    Attention,
    Convolution,
    DeltaRule,
    KvFormat,
    Latent,
    Matrix,
    Routing,
    Score,
    Scoring,
    Selection,
    Tensor,
    Tile,
)
from moe_engine.runner.batch import read_rows


def _decoded(blocks: NDArray[np.uint8], format: Format, rows: int) -> torch.Tensor:
    return torch.tensor(dequantise(blocks.reshape(rows, -1), format))


@lru_cache(maxsize=128)  # all of a tiny model's
def _weights(m: Matrix) -> torch.Tensor:
    return _decoded(
        view(m.address, np.uint8, m.rows, m.format.row_bytes(m.width)), m.format, m.rows
    )


def forget_decoded_weights() -> None:
    _weights.cache_clear()


def _product(x: Tensor, m: Matrix) -> torch.Tensor:
    return functional.linear(floats(*x), _weights(m), _weights(m.bias)[0] if m.bias else None)


def _activate(gate: torch.Tensor, up: torch.Tensor, activation: Activation) -> torch.Tensor:
    if activation is Activation.SWIGLU:
        return functional.silu(gate) * up
    if activation is Activation.GEGLU:
        return functional.gelu(gate, approximate="tanh") * up
    if activation is Activation.LIMITED_SWIGLU:
        return functional.silu(gate.clamp(max=SWIGLU_LIMIT)) * up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


def _scores(logits: torch.Tensor, score: Score) -> torch.Tensor:
    if score is Score.LOGIT:
        return logits
    return logits.sigmoid() if score is Score.SIGMOID else functional.softplus(logits).sqrt()


class ReferenceOps(ReferenceStreamOps, ReferenceEntryOps):
    """Reads experts straight from the file, so that it shares nothing with the expert cache."""

    def __init__(
        self,
        memory: Memory,
        scratch: Scratch,
        experts: ExpertLayout,
        kv: KvFormat,
        paths: Sequence[Path],
        kept_experts: int = 128,
    ) -> None:
        super().__init__(memory, scratch, experts, kv)
        self._paths = paths
        self._read = lru_cache(maxsize=3 * kept_experts)(self._read_from_file)

    def norm(self, x: Tensor, weight: Matrix, epsilon: float, gate: Tensor | None = None) -> Tensor:
        y = normalised(floats(*x).view(x.rows, -1, weight.width), weight, epsilon).flatten(1)
        return self._result(y * functional.silu(floats(*gate)) if gate else y)

    def linear(self, x: Tensor, *matrices: Matrix) -> list[Tensor]:
        return [self._result(_product(x, m)) for m in matrices]

    def add_linear(
        self,
        total: Tensor,
        x: Tensor,
        matrix: Matrix,
        scale: float = 1.0,
        gate: Tensor | None = None,
    ) -> None:
        y = scale * _product(x, matrix)
        floats(*total).add_(y * floats(*gate).sigmoid() if gate else y)

    def activate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return self._result(_activate(floats(*gate), floats(*up), activation))

    def add(self, total: Tensor, x: Tensor) -> None:
        floats(*total).add_(floats(*x))

    def add_norm(
        self, total: Tensor, x: Tensor, weight: Matrix, epsilon: float, factor: Matrix | None = None
    ) -> None:
        floats(*total).add_(normalised(floats(*x), weight, epsilon))
        floats(*total).mul_(_weights(factor) if factor else 1)

    def soft_cap(self, x: Tensor, limit: float) -> None:
        floats(*x).div_(limit).tanh_().mul_(limit)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, layer: Attention, tile: Tile) -> Tensor:
        out = attend(q, k, v, read_rows(tile), layer, self.kv)
        return q if out is None else self._result(out)

    def latent_attention(self, q: Tensor, kv: Tensor, layer: Latent, tile: Tile) -> Tensor:
        rows = read_rows(tile)
        positions = [row.position for row in rows]
        frequencies = _weights(layer.frequencies)
        latents = rotate_tail(floats(*kv)[:, None], positions, frequencies)[:, 0]
        latents[:, :LATENT_RANK] = normalised(latents[:, :LATENT_RANK], layer.norm, layer.epsilon)
        store_latents(latents, rows, layer, self.kv)
        if not layer.heads:
            return q
        queries = rotate_tail(floats(*q).view(q.rows, layer.heads, -1), positions, frequencies)
        matrices = _weights(layer.to_latent), _weights(layer.from_latent)
        return self._result(attend_to_latents(queries, *matrices, rows, layer, self.kv))

    def select_groups(
        self, queries: Tensor | None, keys: Tensor, layer: Indexer, tile: Tile
    ) -> Selection:
        chosen = self.empty(tile.rows, layer.kept)
        store_group_keys(keys, read_rows(tile), layer, self.kv)
        if queries:
            choose_groups(chosen, queries, read_rows(tile), layer, self.kv)
        return Selection(chosen.address, layer.kept)

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        return self._result(torch.cat([floats(*left), floats(*right)], 1))

    def delay(self, x: Tensor, state_offset: int, tile: Tile) -> Tensor:
        outs = []
        for new, row in zip(floats(*x), read_rows(tile), strict=True):
            outs.append(floats(row.state + state_offset, x.width).clone())
            for address in filter(None, (row.state, row.snapshot)):
                floats(address + state_offset, x.width).copy_(new)
        return self._result(torch.stack(outs))

    def convolve(self, x: Tensor, layer: Convolution, tile: Tile) -> Tensor:
        outs = []
        taps = _weights(layer.taps).T
        for new, row in zip(floats(*x), read_rows(tile), strict=True):
            history = floats(row.state + layer.state_offset, CONV_TAPS - 1, x.width)
            window = torch.cat([history, new[None]])
            outs.append(functional.silu((window * taps).sum(0)))
            history.copy_(window[1:])
            if row.snapshot:
                floats(row.snapshot + layer.state_offset, *history.shape).copy_(history)
        return self._result(torch.stack(outs))

    def delta_rule(
        self, qkv: Tensor, alpha: Tensor, beta: Tensor, layer: DeltaRule, tile: Tile
    ) -> Tensor:
        sizes = [layer.key_heads, layer.key_heads, layer.value_heads]
        q, k, v = torch.split(floats(*qkv).view(qkv.rows, -1, DELTA_DIM), sizes, 1)
        key_head = torch.arange(layer.value_heads) % layer.key_heads
        key_head = key_head.sort().values if layer.grouped else key_head
        q, k = (t * torch.rsqrt(t.square().sum(-1, keepdim=True) + layer.epsilon) for t in (q, k))
        q = q[:, key_head] / DELTA_DIM**0.5
        k = k[:, key_head]
        keep = torch.exp(
            _weights(layer.decay) * functional.softplus(floats(*alpha) + _weights(layer.bias))
        )
        rate = floats(*beta).sigmoid()
        outs = []
        for r, row in enumerate(read_rows(tile)):
            s = floats(row.state + layer.state_offset, layer.value_heads, DELTA_DIM, DELTA_DIM)
            s *= keep[r, :, None, None]
            change = rate[r, :, None] * (v[r] - (s * k[r, :, None]).sum(-1))
            s += change[:, :, None] * k[r, :, None]
            outs.append((s * q[r, :, None]).sum(-1))
            if row.snapshot:
                floats(row.snapshot + layer.state_offset, *s.shape).copy_(s)
        return self._result(torch.stack(outs))

    def route(self, u: Tensor, logits: Tensor, layer: int, scoring: Scoring = SOFTMAX) -> Routing:
        scores = _scores(floats(*logits), scoring.score)
        biased = scores + _weights(scoring.choice_bias) if scoring.choice_bias else scores
        experts = biased.topk(self.experts.used).indices.sort().values
        chosen = scores.gather(1, experts)
        is_logit = scoring.score is Score.LOGIT
        weights = chosen.softmax(-1) if is_logit else chosen / chosen.sum(-1, keepdim=True)
        if scoring.scales:
            weights *= _weights(scoring.scales)[0, experts]
        routing = self._new_routing(u.rows, layer)
        self.memory.write(routing.experts, experts.int().numpy())
        self.memory.write(routing.weights, weights.numpy())
        return routing

    def add_experts(self, total: Tensor, u: Tensor, routing: Routing, scale: float = 1.0) -> None:
        chosen = torch.from_numpy(view(routing.experts, np.int32, u.rows, self.experts.used))
        weights = floats(routing.weights, *chosen.shape)
        layer = self.experts.layers[routing.layer]
        for expert in sorted(set(chosen.flatten().tolist())):
            gate, up, down = (self._read(part, expert) for part in layer.matrices)
            biases = [self._read(bias, expert) for bias in layer.biases]
            gate_bias, up_bias, down_bias = biases or [torch.zeros(1)] * 3
            rows, choices = torch.where(chosen == expert)
            x = floats(*u)[rows]
            middle = _activate(x @ gate.T + gate_bias, x @ up.T + up_bias, layer.activation)
            y = middle @ down.T + down_bias
            floats(*total).index_add_(0, rows, scale * weights[rows, choices, None] * y)

    def _read_from_file(self, part: SlotPart, expert: int) -> torch.Tensor:
        shard, offset = divmod(part.offset + expert * part.stride, SHARD_STRIDE)
        return _decoded(
            np.fromfile(self._paths[shard], np.uint8, part.nbytes, offset=offset),
            part.format,
            part.rows,
        )
