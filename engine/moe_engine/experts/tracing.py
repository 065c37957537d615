"""Records what the cache is asked for, while somebody collects it."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from moe_engine import _native
from moe_engine.experts.layout import ExpertLayout
from moe_engine.protocol import ExpertShape, RoutingTrace, Step, Sweep, Trace

MOST_UNCOLLECTED = 500_000  # numbers, about 20 MB; beyond that the collector must have gone


def expert_shape(layout: ExpertLayout) -> ExpertShape:
    """The experts' sizes by the model's layers, with 0 for a layer that has none."""
    by_model_layer = layout.numbering.by_model_layer
    return ExpertShape(
        per_layer=layout.per_layer,
        expert_bytes=by_model_layer([layer.nbytes for layer in layout.layers], 0),
        slot_bytes=by_model_layer([layer.slot_bytes for layer in layout.layers], 0),
        working_slots=layout.working_slots,
    )


class Tracer:
    def __init__(self, layout: ExpertLayout, store: _native.ExpertStore) -> None:
        self._layout = layout
        self._store = store
        self._records: list[Step | Sweep] = []
        self._numbers = 0
        self._ahead = np.zeros((len(layout.layers), layout.per_layer), np.int64)  # counts, by layer

    def collect(self, command: Trace) -> RoutingTrace:
        self.end_step()
        records = self._records
        self._records = []
        self._numbers = 0
        if not self._store.tracing:  # an earlier trace may have ended within a chunk
            self._ahead[:] = 0
        self._store.tracing = command.on
        return RoutingTrace(id=command.id, shape=expert_shape(self._layout), records=records)

    def end_step(self) -> None:
        if self._store.tracing and (experts := self._store.take_journal()):
            self._add(Step(experts=self._layout.numbering.to_model(experts)), len(experts))

    def sweep_ahead(self, layer: int, chosen: NDArray[np.int32]) -> None:
        """Counts tiles that run ahead towards the layer's next sweep. A trace has one for each
        chunk, as on a machine whose disk holds experts."""
        if self._store.tracing:
            self._ahead[layer] += np.bincount(chosen.ravel(), minlength=self._layout.per_layer)

    def sweep(self, layer: int, chosen: NDArray[np.int32], recent: list[list[int]]) -> None:
        if self._store.tracing:
            self.end_step()
            self.sweep_ahead(layer, chosen)
            counts = self._ahead[layer].tolist()
            self._ahead[layer] = 0
            numbering = self._layout.numbering
            recent = [numbering.to_model(experts) for experts in recent]
            sweep = Sweep(layer=numbering.model_layers[layer], counts=counts, recent=recent)
            self._add(sweep, len(counts) + sum(map(len, recent)))

    def _add(self, record: Step | Sweep, numbers: int) -> None:
        self._records.append(record)
        self._numbers += numbers
        if self._numbers > MOST_UNCOLLECTED:
            self._store.tracing = False
            self._records = []
            self._numbers = 0
