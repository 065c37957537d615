"""Which experts a prefill reads before it asks for them, and how many of those it holds."""

from __future__ import annotations

import time

import numpy as np
from numpy.typing import NDArray

from moe_engine import _native
from moe_engine.experts.layout import ExpertLayout

# A chunk that needs this part of a layer's experts will need most of the next layers' too. Below
# it, guesses would displace cached experts for little.
SWEEPING_SHARE = 0.75
# Before any router has run, a chunk with this many rows for the average expert is taken to sweep.
SWEEPING_ROWS = 16
LAYERS_AHEAD = 2  # since attention layers take longer than the others
LEAST_LEAD = 32  # experts: two groups


class ReadAhead:
    """The lead is the number of experts that may be read and not yet used. Each displaces one that
    a later layer must then read again, so the lead grows only by what an idle disk could have read.

    `layers` counts the expert layers that a prefill runs."""

    def __init__(
        self, layout: ExpertLayout, store: _native.ExpertStore, reader: _native.Reader, layers: int
    ) -> None:
        self._layout = layout
        self._store = store
        self._reader = reader
        self._layers = layers
        self._lead = LEAST_LEAD
        self._idle_before: float | None = None  # at the last layer, if that read for later ones

    def begin(self, rows: int, waiting_seconds: float) -> None:
        """Starts on the first layer's experts, if a chunk this long will need most of them. Its
        first layers will wait `waiting_seconds` for something else."""
        layout = self._layout
        if rows * layout.used >= SWEEPING_ROWS * layout.per_layer:
            self._grow_lead(0, waiting_seconds)
            self._store.read_ahead(list(range(layout.per_layer)), 0, self._lead)

    def advance(self, layer: int, counts: NDArray[np.intp]) -> None:
        """Takes the rows that a layer has routed to each of its experts."""
        per_layer = self._layout.per_layer
        expected = (np.flatnonzero(counts) + layer * per_layer).tolist()
        sweeping = layer < self._layers and len(expected) >= SWEEPING_SHARE * per_layer
        if sweeping:
            end = min(layer + 1 + LAYERS_AHEAD, self._layers)
            expected += range((layer + 1) * per_layer, end * per_layer)
        idle = time.perf_counter() - self._reader.busy_seconds
        if self._idle_before is not None:
            self._grow_lead(layer, idle - self._idle_before)
        self._idle_before = idle if sweeping else None
        self._store.read_ahead(expected, layer, self._lead)

    def stop(self) -> None:
        self._store.stop_reading_ahead()
        self._lead = LEAST_LEAD
        self._idle_before = None

    def _grow_lead(self, layer: int, idle_seconds: float) -> None:
        if busy := self._reader.busy_seconds:
            unread_bytes = idle_seconds * self._reader.bytes_read / busy
            unread = round(unread_bytes / self._layout.layers[layer].slot_bytes)
            most = LEAST_LEAD + LAYERS_AHEAD * self._layout.per_layer
            self._lead = min(self._lead + max(unread, 0), most)
