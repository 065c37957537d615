"""Compressed attention and mixed streams in plain torch."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from torch.nn import functional

from moe_engine._native import (
    INDEX_DIM,
    LATENT_RANK,
    MIXED_STREAMS,
    PAGE_TOKENS,
    RUN_ENTRIES,
    Row,
)
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.reference.kv import KvTile
from moe_engine.backends.reference.latent import rotate_tail
from moe_engine.backends.reference.views import floats, layer_page, weights_of
from moe_engine.memory.host import view
from moe_engine.ops.base import Ops
from moe_engine.ops.entries import (
    Entries,
    EntryAttention,
    EntryChoice,
    Pooling,
    StreamWeighing,
    values_for_a_token,
)
from moe_engine.ops.tensors import Columns, Matrix, Tensor, Tile
from moe_engine.runner.batch import read_rows


def _columns(c: Columns, dtype: type = np.float32) -> torch.Tensor:
    values = torch.from_numpy(view(c.address, dtype, (c.rows - 1) * c.pitch + c.width))
    return values.as_strided((c.rows, c.width), (c.pitch, 1))


def _best(scores: torch.Tensor, count: int) -> torch.Tensor:
    """In ascending order. The later of equals wins."""
    return scores.argsort(stable=True)[-count:].sort().values


def _with_token(pool: torch.Tensor, gate: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """A pool has each channel's highest gate, its sum of weights, and its weighted sum."""
    top = torch.maximum(pool[:, 0], gate)
    fade = (pool[:, 0] - top).exp()
    weight = (gate - top).exp()
    return torch.stack([top, pool[:, 1] * fade + weight, pool[:, 2] * fade + weight * value], 1)


class ReferenceEntryOps(Ops):
    def copy_columns(self, target: Columns, source: Columns) -> None:
        _columns(target, np.int32).copy_(_columns(source, np.int32))

    def weigh_streams(self, logits: Tensor, layer: StreamWeighing) -> None:
        z = floats(*logits)
        epsilon = layer.epsilon
        sizes = [MIXED_STREAMS, MIXED_STREAMS, MIXED_STREAMS**2][: layer.scale.width]
        z *= weights_of(layer.scale)[0].repeat_interleave(torch.tensor(sizes))
        z += weights_of(layer.base)
        inputs, *others = z.split(sizes, 1)
        inputs.sigmoid_().add_(epsilon)
        if not others:
            return
        shares, mixing = others
        shares.sigmoid_().mul_(2)
        square = mixing.unflatten(1, (MIXED_STREAMS, -1)).softmax(2) + epsilon
        for axis in [1] + [2, 1] * (layer.iterations - 1):
            square /= square.sum(axis, keepdim=True) + epsilon
        mixing.copy_(square.flatten(1))

    def sum_streams(self, out: Tensor, streams: Columns, weights: Columns) -> None:
        x = _columns(streams).unflatten(1, (MIXED_STREAMS, -1))
        floats(*out).copy_((_columns(weights)[..., None] * x).sum(1))

    def mix_streams(self, streams: Columns, result: Tensor, weights: Tensor) -> None:
        x = _columns(streams).unflatten(1, (MIXED_STREAMS, -1))
        parts = floats(*weights).unflatten(1, (-1, MIXED_STREAMS))
        x.copy_(parts[:, 1, :, None] * floats(*result)[:, None] + parts[:, 2:].mT @ x)

    def route_by_token(self, logits: Tensor, tokens: Columns, table: Matrix) -> None:
        listed = weights_of(table).view(torch.int32)[_columns(tokens, np.int32)[:, 0]]
        times = (listed[..., None] == torch.arange(logits.width)).sum(1)
        floats(*logits).copy_((times * functional.softplus(floats(*logits)).sqrt()).log())

    def pool_tokens(
        self, out: Tensor, values: Tensor, gates: Tensor, layer: Pooling, tile: Tile
    ) -> None:
        empty = torch.tensor([-3e38, 0, 0]).expand(out.width, 3)
        for r, row in enumerate(read_rows(tile)):
            pools = floats(row.state + layer.state_offset, out.width, 2, 3)
            own, following = pools.unbind(1)
            place = row.position % layer.ratio
            if not place:
                own.copy_(following if row.position else empty)
                following.copy_(empty)
            gate = floats(*gates)[r] + (weights_of(layer.bias)[place] if layer.bias else 0)
            halves = zip(gate.split(out.width), floats(*values)[r].split(out.width), strict=True)
            for pool, half in zip(
                [following, own] if layer.overlap else [own], halves, strict=True
            ):
                pool.copy_(_with_token(pool, *half))
            floats(*out)[r] = own[:, 2] / own[:, 1]
            if row.snapshot:
                floats(row.snapshot + layer.state_offset, *pools.shape).copy_(pools)

    def store_entries(self, x: Tensor, entries: Entries, tile: Tile) -> None:
        rows = read_rows(tile)
        starts = [row.position + 1 - entries.ratio for row in rows]
        turned = rotate_tail(floats(*x)[:, None], starts, weights_of(entries.frequencies))
        for row, values in zip(rows, turned, strict=True):
            if (row.position + 1) % entries.ratio == 0:
                page, token = divmod(row.position, PAGE_TOKENS)
                self._entry_tile(entries, row, page).store(token // entries.ratio, values[0])

    def choose_entries(
        self, queries: Tensor, weights: Tensor, layer: EntryChoice, tile: Tile
    ) -> None:
        rows = read_rows(tile)
        heads = floats(*queries).view(tile.rows, -1, INDEX_DIM)
        heads = rotate_tail(heads, [r.position for r in rows], weights_of(layer.keys.frequencies))
        for r, row in enumerate(rows):
            count = (row.position + 1) // layer.keys.ratio
            if count <= layer.chosen.width:
                continue
            keys = self._load(layer.keys, row, range(count))
            scores = floats(*weights)[r] @ (heads[r] @ keys.T).relu()
            if layer.runs and count > layer.runs.width * RUN_ENTRIES:
                runs = _columns(layer.runs, np.int32)[r]
                if layer.rates_runs:
                    ratings = torch.stack([run.max() for run in scores.split(RUN_ENTRIES)])
                    ratings[-1] = torch.inf
                    runs.copy_(_best(ratings, len(runs)))
                else:
                    scores[~torch.isin(torch.arange(count) // RUN_ENTRIES, runs)] = -torch.inf
            _columns(layer.chosen, np.int32)[r] = _best(scores, layer.chosen.width)

    def attend_entries(self, q: Tensor, layer: EntryAttention, tile: Tile) -> None:
        rows = read_rows(tile)
        frequencies = weights_of(layer.window_rows.frequencies)
        own = floats(*q).view(tile.rows, layer.heads, LATENT_RANK)
        queries = rotate_tail(own, [row.position for row in rows], frequencies)
        for r, row in enumerate(rows):
            length = row.position + 1
            keys = self._load(layer.window_rows, row, range(max(length - layer.window, 0), length))
            if layer.entries and (count := length // layer.entries.ratio):
                seen: Iterable[int] = range(count)
                if layer.chosen and count > layer.chosen.width:
                    seen = _columns(layer.chosen, np.int32)[r].tolist()
                keys = torch.cat([keys, self._load(layer.entries, row, seen)])
            scores = torch.cat(
                [queries[r] @ keys.T / LATENT_RANK**0.5, weights_of(layer.sinks).T], 1
            )
            own[r] = scores.softmax(1)[:, :-1] @ keys
        own.copy_(rotate_tail(own, [-row.position for row in rows], frequencies))

    def _entry_tile(self, entries: Entries, row: Row, page: int) -> KvTile:
        offset = self.kv.page_offset(entries.values_before, entries.index_before)
        address = layer_page(row, page, offset, entries.ring)
        count = values_for_a_token(entries.width, entries.ratio) * PAGE_TOKENS // entries.width
        return KvTile(address, entries.format(self.kv), entries.width, count)

    def _load(self, entries: Entries, row: Row, numbers: Iterable[int]) -> torch.Tensor:
        ratio = entries.ratio

        @cache
        def of_page(page: int) -> torch.Tensor:
            tokens = min(row.position + 1 - page * PAGE_TOKENS, PAGE_TOKENS)
            return self._entry_tile(entries, row, page).load(ceil_div(tokens, ratio))

        places = (divmod((number + 1) * ratio - 1, PAGE_TOKENS) for number in numbers)
        return torch.stack([of_page(page)[token // ratio] for page, token in places])
