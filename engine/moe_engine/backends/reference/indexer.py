"""Sparse attention's indexer in plain torch."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from moe_engine._native import GROUP_TOKENS, INDEX_DIM, PAGE_GROUPS, Row
from moe_engine.backends.reference.views import floats, layer_page, normalised
from moe_engine.memory.host import view
from moe_engine.ops.indexer import Indexer
from moe_engine.ops.tensors import KvFormat, Selection, Tensor, index_dtype


def store_group_keys(keys: Tensor, rows: list[Row], layer: Indexer, kv: KvFormat) -> None:
    for key, row in zip(floats(*keys), rows, strict=True):
        state = floats(row.state + layer.state_offset, INDEX_DIM, 2)
        total, positions = state.T
        group, place = divmod(row.position, GROUP_TOKENS)
        if place == 0:
            total.zero_()
            positions.copy_(_rope_positions(row, layer))
        total += key
        if row.snapshot:
            floats(row.snapshot + layer.state_offset, *state.shape).copy_(state)
        if place == GROUP_TOKENS - 1:
            mean = normalised(total / GROUP_TOKENS, layer.k_norm, layer.epsilon)
            page = _page(row, group // PAGE_GROUPS, layer, kv)
            page[group % PAGE_GROUPS] = _turned(mean, positions, layer).numpy()


def choose_groups(
    chosen: Tensor, queries: Tensor, rows: list[Row], layer: Indexer, kv: KvFormat
) -> None:
    lists = view(chosen.address, np.int32, len(rows), layer.kept)
    for own, heads, row in zip(lists, floats(*queries), rows, strict=True):
        groups = (row.position + 1) // GROUP_TOKENS
        if groups > layer.kept:
            pages = [
                _page(row, at // PAGE_GROUPS, layer, kv) for at in range(0, groups, PAGE_GROUPS)
            ]
            keys = torch.from_numpy(np.concatenate(pages)[:groups]).float()
            heads = normalised(heads.view(-1, INDEX_DIM), layer.q_norm, layer.epsilon)
            scores = (_turned(heads, _rope_positions(row, layer), layer) @ keys.T).relu().sum(0)
            own[:] = scores.argsort(stable=True)[-layer.kept :].sort().values.numpy()


def left_out(selection: Selection, rows: list[Row], own: slice, length: int) -> torch.Tensor:
    """[rows, length]: true for the positions of the complete groups that a row did not choose."""
    lists = view(selection.groups, np.int32, len(rows), selection.kept)
    mask = torch.zeros(len(rows[own]), length, dtype=torch.bool)
    for hidden, chosen, row in zip(mask, lists[own], rows[own], strict=True):
        groups = (row.position + 1) // GROUP_TOKENS
        if groups > selection.kept:
            by_group = hidden[: groups * GROUP_TOKENS].view(groups, GROUP_TOKENS)
            by_group[:] = True
            by_group[chosen.tolist()] = False
    return mask


def _page(row: Row, number: int, layer: Indexer, kv: KvFormat) -> NDArray[Any]:
    address = layer_page(row, number, kv.page_offset(layer.values_before, layer.index_before))
    return view(address, index_dtype(kv), PAGE_GROUPS, INDEX_DIM)


def _rope_positions(row: Row, layer: Indexer) -> torch.Tensor:
    """For each dimension, the position by which its pair turns."""
    axes = torch.tensor([row.rope_time, row.rope_height, row.rope_width]).float()
    return axes[torch.arange(INDEX_DIM) % layer.frequencies.width % 3]


def _turned(x: torch.Tensor, positions: torch.Tensor, layer: Indexer) -> torch.Tensor:
    half = layer.frequencies.width
    angles = positions[:half] * floats(layer.frequencies.address, half)
    pairs = torch.complex(x[..., :half], x[..., half : 2 * half])
    pairs = pairs * torch.polar(torch.full_like(angles, layer.magnitude), angles)
    return torch.cat([pairs.real, pairs.imag, x[..., 2 * half :]], -1)
