"""Ordinary attention in plain torch."""

from __future__ import annotations

import torch

from moe_engine._native import PAGE_TOKENS, Row
from moe_engine.backends.reference.indexer import left_out
from moe_engine.backends.reference.kv import KvTile
from moe_engine.backends.reference.views import floats, layer_page, normalised, weights_of
from moe_engine.ops.tensors import Attention, KvFormat, Tensor


def attend(
    q: Tensor, k: Tensor, v: Tensor, rows: list[Row], layer: Attention, kv: KvFormat
) -> torch.Tensor | None:
    """Stores the keys and values. Gives [rows, heads, dim], unless the layer has no heads."""
    heads = floats(*q).view(q.rows, layer.heads, 2 if layer.gated else 1, layer.dim)
    queries = heads[:, :, 0]
    keys, values = (floats(*x).view(-1, layer.kv_heads, layer.dim) for x in (k, v))
    if layer.q_norm and layer.k_norm:
        queries = normalised(queries, layer.q_norm, layer.epsilon)
        keys = normalised(keys, layer.k_norm, layer.epsilon)
    axes = torch.tensor([(r.rope_time, r.rope_height, r.rope_width) for r in rows]).float()
    queries = _rotate(queries, axes, layer)
    keys = _rotate(keys, axes, layer)

    for row, new in zip(rows, torch.cat([keys, values], 1), strict=True):
        for index, vector in enumerate(new):
            _tile(row, row.position, index, layer, kv).store(row.position % PAGE_TOKENS, vector)
    if not layer.heads:
        return None
    sequences = [slice(r - row.before, r + 1) for r, row in enumerate(rows) if not row.after]
    out = torch.cat([_attend_sequence(queries, rows, own, layer, kv) for own in sequences])
    return out * heads[:, :, 1].sigmoid() if layer.gated else out


def _attend_sequence(
    queries: torch.Tensor, rows: list[Row], own: slice, layer: Attention, kv: KvFormat
) -> torch.Tensor:
    """For the rows of one sequence, which are `own` among the others."""
    last = rows[own][-1]
    length = last.position + 1
    positions = torch.tensor([row.position for row in rows[own]])
    oldest = max(length - last.before - layer.window, 0) // PAGE_TOKENS * PAGE_TOKENS

    def stored(index: int) -> torch.Tensor:
        starts = range(oldest, length, PAGE_TOKENS)
        return torch.cat([_tile(last, at, index, layer, kv).load(length - at) for at in starts])

    by_kv_head = torch.stack([stored(index) for index in range(2 * layer.kv_heads)])
    keys, values = by_kv_head.repeat_interleave(layer.heads // layer.kv_heads, 0).chunk(2)
    scores = layer.scale * queries[own].transpose(0, 1) @ keys.mT
    ages = positions[:, None] - torch.arange(oldest, length)
    scores.masked_fill_((ages < 0) | (ages >= layer.window), -torch.inf)
    if layer.selection:
        scores.masked_fill_(left_out(layer.selection, rows, own, length), -torch.inf)
    if layer.sinks:
        sinks = weights_of(layer.sinks).view(-1, 1, 1).expand(-1, len(positions), 1)
        scores = torch.cat([scores, sinks], -1)
    return (scores.softmax(-1)[..., : length - oldest] @ values).transpose(0, 1)


def _tile(row: Row, position: int, index: int, layer: Attention, kv: KvFormat) -> KvTile:
    """A page has a tile for each KV head's keys, and then for each one's values."""
    offset = kv.page_offset(layer.values_before, layer.index_before)
    first = layer_page(row, position // PAGE_TOKENS, offset, layer.ring)
    return KvTile(first + kv.tile_bytes(index * layer.dim), kv, layer.dim)


def _rotate(x: torch.Tensor, positions: torch.Tensor, layer: Attention) -> torch.Tensor:
    """`positions` is [rows, 3]. The pairs take the three axes in turn."""
    half = layer.frequencies.width
    angles = positions[:, None, torch.arange(half) % 3] * weights_of(layer.frequencies)
    first = torch.arange(half) * (2 if layer.adjacent_pairs else 1)
    second = first + (1 if layer.adjacent_pairs else half)
    out = x.clone()
    cosines = layer.magnitude * angles.cos()
    sines = layer.magnitude * angles.sin()
    out[..., first] = x[..., first] * cosines - x[..., second] * sines
    out[..., second] = x[..., second] * cosines + x[..., first] * sines
    return out
