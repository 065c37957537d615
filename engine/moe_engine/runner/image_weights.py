"""Reads the image encoder's weights, stage by stage, into a ring of borrowed RAM."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from moe_engine import _native
from moe_engine._native import SECTOR
from moe_engine.arithmetic import round_up
from moe_engine.errors import UserError
from moe_engine.memory.base import Block
from moe_engine.model_file.header import TensorInfo
from moe_engine.model_file.projector import Projector
from moe_engine.model_file.reader import PIECE_BYTES, READ_THREADS, explain_read_error
from moe_engine.model_file.watch import ModelWatch

QUEUED_STAGES = 2  # so that the disk does not run dry at the end of each


class StageReader:
    """In RAM a stage's tensors follow each other, each with the whole sectors around it."""

    def __init__(self, projector: Projector) -> None:
        file = projector.file
        self.sizes = [sum(map(_room_for, stage)) for stage in projector.stages]
        self._projector = projector
        self._watch = ModelWatch(file.paths, file.stamps)
        self._watch_turn = threading.Lock()  # several threads read
        self._reader = _native.Reader([os.fsencode(file.path)], READ_THREADS, True)

    def placed(self, stage: int, address: int) -> list[tuple[TensorInfo, int]]:
        """The tensors of a stage that lies at `address`, each with its own."""
        tensors = []
        for info in self._projector.stages[stage]:
            tensors.append((info, address + info.offset % SECTOR))
            address += _room_for(info)
        return tensors

    def read(self, stage: int, address: int) -> None:
        reads = []
        for info, at in self.placed(stage, address):
            end = info.offset + info.nbytes
            for offset in range(info.offset - info.offset % SECTOR, end, PIECE_BYTES):
                reads.append((offset, min(PIECE_BYTES, end - offset), at + offset - info.offset))
        try:
            self._reader.read(reads)
        except _native.ReadError as error:
            raise UserError(explain_read_error(self._projector.file.path, error)) from None
        finally:
            with self._watch_turn:
                self._watch.check()


class WeightRing:
    """Starts reading at once, and runs as far ahead of the encoder as `block` allows. One that has
    room for all stages overwrites none, and so serves any number of images."""

    def __init__(self, reader: StageReader, block: Block) -> None:
        self.block = block
        self._reader = reader
        self._places = ring_places(reader.sizes, block.nbytes)
        self._threads = ThreadPoolExecutor(QUEUED_STAGES)
        self._reads: list[Future[None]] = []  # by stage
        self.release(before=0)

    @property
    def has_failed(self) -> bool:
        return any(read.done() and read.exception() for read in self._reads)

    def await_stage(self, stage: int) -> int:
        """Its address, once it has been read. The earlier ones must have been released."""
        self._reads[stage].result()
        return self.block.address + self._places[stage].start

    def release(self, before: int) -> None:
        """Lets later stages take the room of those before this one."""
        for stage in range(len(self._reads), len(self._places)):
            own = self._places[stage]
            held = self._places[before:stage]
            if any(other.start < own.stop and own.start < other.stop for other in held):
                return
            address = self.block.address + own.start
            self._reads.append(self._threads.submit(self._reader.read, stage, address))

    def close(self) -> None:
        """Returns once nothing writes to `block`."""
        self._threads.shutdown(cancel_futures=True)


def ring_places(sizes: Sequence[int], nbytes: int) -> list[range]:
    """Lays these sizes end to end, and begins again at 0 with one that would pass `nbytes`."""
    places = []
    end = 0
    for size in sizes:
        start = end if end + size <= nbytes else 0
        end = start + size
        places.append(range(start, end))
    return places


def _room_for(info: TensorInfo) -> int:
    return round_up(info.offset % SECTOR + info.nbytes, SECTOR)
