"""Hands out what blocks need: weights, room in KV pages and in the state, and expert layers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from moe_engine.experts.layout import LayerExperts
from moe_engine.model_file.header import GgufFile
from moe_engine.models.ngram_table import NgramTable
from moe_engine.models.residual import MakeResidual
from moe_engine.models.rope import Rope, divide_frequencies
from moe_engine.models.weights import Weights
from moe_engine.ops.base import Ops
from moe_engine.ops.entries import Entries
from moe_engine.ops.rings import ring_pages
from moe_engine.ops.tensors import NO_WINDOW, KvFormat, Matrix, Ring, Tensor, Tile

Mixer = Callable[[Ops, Tensor, Tile], None]  # adds to the residual rows of a tile
FeedForward = Callable[[Ops, Tensor], None]  # adds to all the residual rows


class KvPart(NamedTuple):
    """What one block keeps for each token."""

    values: int
    window: int = NO_WINDOW
    ring: Ring | None = None  # without one, it is in the KV pages


class Builder:
    """Room goes out in the order of asking. That order is the layout of stored checkpoints, so it
    must not change for a released architecture."""

    def __init__(
        self, file: GgufFile, hidden: int, epsilon: float, kv: KvFormat, residual: MakeResidual
    ) -> None:
        self.file = file
        self.hidden = hidden
        self.epsilon = epsilon
        self.weights = Weights(file)
        self.residual = residual(self.weights, hidden, epsilon)
        self.kv_values = 0  # for each token
        self.kv_parts: list[KvPart] = []
        self.index_values = 0  # for each token, of sparse attention's keys of groups
        self.ngram_table: NgramTable | None = None
        self.ngram_layer = 0
        self.entries: Entries | None = None  # the latest of compressed attention, and their keys
        self.index_keys: Entries | None = None
        self.state_bytes = 0  # for each sequence
        self.experts: dict[int, LayerExperts] = {}  # by the model's layer
        self._kv = kv
        self._frequencies: dict[Rope, Matrix] = {}

    def reserve_kv(self, values: int) -> int:
        """Reserves this many values for each token of a page, and returns how many come before."""
        before = self.kv_values
        self.kv_values += values
        self.kv_parts.append(KvPart(values))
        return before

    def reserve_ring(self, values: int, window: int) -> Ring:
        """Reserves this many values for each token of a sliding window, in the state."""
        ring = Ring(ring_pages(window), self._kv.tile_bytes(values), self.state_bytes)
        self.state_bytes += ring.nbytes
        self.kv_parts.append(KvPart(values, window, ring))
        return ring

    def reserve_index(self, values: int) -> int:
        """As `reserve_kv`, for values that keep at least 16 bits whatever the KV's format."""
        before = self.index_values
        self.index_values += values
        return before

    def reserve_state(self, floats: int) -> int:
        """Reserves a part of each sequence's recurrent state, and returns its offset in bytes."""
        offset = self.state_bytes
        self.state_bytes += 4 * floats
        return offset

    def add_expert_layer(self, layer: int, experts: LayerExperts) -> int:
        """Gives a layer's experts to the tiers, and returns their number among expert layers."""
        self.experts[layer] = experts
        return len(self.experts) - 1

    def frequencies(self, rope: Rope) -> Matrix:
        """The RoPE's frequencies in the trunk, which layers share."""
        if rope not in self._frequencies:
            plain = np.array(rope.frequencies, np.float32)
            self._frequencies[rope] = (
                self.weights.derived(rope.divisors, len(plain), partial(divide_frequencies, plain))
                if rope.divisors
                else self.weights.constant(plain)
            )
        return self._frequencies[rope]
