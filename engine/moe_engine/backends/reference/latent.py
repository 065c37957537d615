"""Latent attention in plain torch. It expands the latents into each head's keys and values, which
the other back ends do only in a GPU's long prefill."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from moe_engine._native import LATENT_RANK, LATENT_ROTATED, LATENT_WIDTH, PAGE_TOKENS, Row
from moe_engine.backends.reference.kv import KvTile
from moe_engine.backends.reference.views import layer_page
from moe_engine.ops.tensors import KvFormat, Latent


def rotate_tail(
    x: torch.Tensor, positions: Sequence[int], frequencies: torch.Tensor
) -> torch.Tensor:
    """RoPE on adjacent pairs at the end of [rows, heads, width]."""
    angles = torch.tensor(positions, dtype=torch.float32)[:, None, None] * frequencies
    first = x[..., -LATENT_ROTATED::2]
    second = x[..., 1 - LATENT_ROTATED :: 2]
    turned = torch.complex(first, second) * torch.complex(angles.cos(), angles.sin())
    return torch.cat([x[..., :-LATENT_ROTATED], torch.view_as_real(turned).flatten(-2)], -1)


def store_latents(latents: torch.Tensor, rows: Sequence[Row], layer: Latent, kv: KvFormat) -> None:
    for latent, row in zip(latents, rows, strict=True):
        _tile(row, row.position, layer, kv).store(row.position % PAGE_TOKENS, latent)


def attend_to_latents(
    queries: torch.Tensor,
    to_latent: torch.Tensor,
    from_latent: torch.Tensor,
    rows: Sequence[Row],
    layer: Latent,
    kv: KvFormat,
) -> torch.Tensor:
    """From [rows, heads, key width] to [rows, heads, value width]."""
    heads = layer.heads
    outs = []
    for r, row in enumerate(rows):
        if row.after:
            continue
        length = row.position + 1
        starts = range(0, length, PAGE_TOKENS)
        stored = torch.cat([_tile(row, at, layer, kv).load(length - at) for at in starts])
        latents, turned = stored.split([LATENT_RANK, LATENT_ROTATED], -1)
        plain = latents @ to_latent.view(heads, LATENT_RANK, -1)
        keys = torch.cat([plain, turned.expand(heads, -1, -1)], -1)
        values = latents @ from_latent.view(heads, -1, LATENT_RANK).mT
        scores = layer.scale * queries[r - row.before : r + 1].transpose(0, 1) @ keys.mT
        ahead = torch.arange(length) > torch.arange(row.position - row.before, length)[:, None]
        outs.append((scores.masked_fill(ahead, -torch.inf).softmax(-1) @ values).transpose(0, 1))
    return torch.cat(outs)


def _tile(row: Row, position: int, layer: Latent, kv: KvFormat) -> KvTile:
    address = layer_page(row, position // PAGE_TOKENS, kv.tile_bytes(layer.values_before))
    return KvTile(address, kv, LATENT_WIDTH)
