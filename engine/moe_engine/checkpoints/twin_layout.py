"""Resumes from checkpoints that were made without the MTP head that is loaded, or with one that
is not. A head's parts are the ends of each page and of the state: they are cut off, or zeroed."""

from __future__ import annotations

import numpy as np

from moe_engine.checkpoints.blob_files import read_pieces
from moe_engine.checkpoints.blobs import Blob
from moe_engine.checkpoints.folder import Folder
from moe_engine.checkpoints.identity import Place
from moe_engine.checkpoints.other_layout import OtherLayout
from moe_engine.checkpoints.tree import Checkpoint
from moe_engine.memory.base import Memory
from moe_engine.models.base import Model
from moe_engine.ops.tensors import KvFormat
from moe_engine.runner.sequences import Sequence


class TwinLayout(OtherLayout):
    def __init__(self, place: Place, model: Model, kv: KvFormat, device: Memory) -> None:
        twin = model.swapped()
        self._page_bytes = model.page_bytes(kv)
        self._state_bytes = model.state_bytes
        self._device = device
        super().__init__(Folder(*place, twin.page_bytes(kv), twin.checkpoint_state_bytes))

    def _fill(self, sequence: Sequence, checkpoint: Checkpoint, length: int) -> None:
        for address, page in zip(sequence.pages, checkpoint.pages, strict=False):
            self._place(page, address, self._page_bytes)
        if checkpoint.state and sequence.state:
            self._place(checkpoint.state, sequence.state.address, self._state_bytes)

    def _place(self, blob: Blob, address: int, nbytes: int) -> None:
        end = address + nbytes
        for piece in read_pieces(self._folder.path, blob):
            if wanted := min(len(piece), end - address):
                self._device.write(address, np.frombuffer(piece, np.uint8, wanted))
                address += wanted
        if address < end:
            self._device.zero(address, end - address)
