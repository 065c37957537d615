"""Resumes from checkpoints of release 0.1.0, whose pages hold the sliding windows' layers too."""

from __future__ import annotations

import numpy as np

from moe_engine.checkpoints.blob_files import read_pieces
from moe_engine.checkpoints.folder import Folder
from moe_engine.checkpoints.identity import Place
from moe_engine.checkpoints.other_layout import OtherLayout
from moe_engine.checkpoints.tree import Checkpoint
from moe_engine.memory.base import Memory
from moe_engine.models.base import Model
from moe_engine.ops.rings import pages_in_window
from moe_engine.ops.tensors import KvFormat
from moe_engine.runner.sequences import Sequence, pages_for


class PagedWindows(OtherLayout):
    def __init__(self, place: Place, model: Model, kv: KvFormat, device: Memory) -> None:
        self._parts = [(kv.tile_bytes(part.values), part) for part in model.headless.kv_parts]
        self._device = device
        super().__init__(Folder(*place, sum(nbytes for nbytes, _ in self._parts), state_bytes=0))

    def _fill(self, sequence: Sequence, checkpoint: Checkpoint, length: int) -> None:
        for number, blob in enumerate(checkpoint.pages[: pages_for(length)]):
            self._place(b"".join(read_pieces(self._folder.path, blob)), sequence, number, length)

    def _place(self, page: bytes, sequence: Sequence, number: int, length: int) -> None:
        """Deals a page's layers out to the sequence's page of that number, and to its rings."""
        assert sequence.state
        rest = np.frombuffer(page, np.uint8)
        in_page = sequence.pages[number]
        for nbytes, (_, window, ring) in self._parts:
            layer, rest = rest[:nbytes], rest[nbytes:]
            if ring is None:
                self._device.write(in_page, layer)
                in_page += nbytes
            elif number in pages_in_window(window, length):
                self._device.write(ring.within(sequence.state.address).page_address(number), layer)
