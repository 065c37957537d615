"""Runs the image encoder in borrowed memory. Its weights are read anew for each image, unless
RAM is to spare or more images follow."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from itertools import accumulate, cycle

import numpy as np
from numpy.typing import NDArray

from moe_engine import _native
from moe_engine._native import SECTOR
from moe_engine.arithmetic import round_up
from moe_engine.errors import UserError
from moe_engine.memory.arena import Arena
from moe_engine.memory.base import MIB, Block
from moe_engine.model_file.header import TensorInfo
from moe_engine.model_file.projector import MERGED_SIDE, Projector
from moe_engine.model_file.reader import PIECE_BYTES, READ_THREADS, explain_read_error
from moe_engine.model_file.watch import ModelWatch
from moe_engine.models import vision
from moe_engine.ops.vision import VisionOps

PURPOSE = "images"
UNUSED_MARGIN = 256 * MIB  # beside kept weights, so that a step's allocations displace no expert


class ImageEncoder:
    """`make_ops` is called when the first image arrives. `identity` stands for the weights."""

    def __init__(
        self, projector: Projector, identity: bytes, ram: Arena, make_ops: Callable[[], VisionOps]
    ) -> None:
        self.config = projector.config
        self.identity = identity
        self._projector = projector
        self._ram = ram
        self._make_ops = make_ops
        self._watch = ModelWatch(projector.file.paths, projector.file.stamps)
        self._reader = _native.Reader([os.fsencode(projector.file.path)], READ_THREADS, True)
        self._stage_bytes = max(map(_room_for_all, projector.stages))
        self._weight_bytes = sum(map(_room_for_all, projector.stages))
        self._kept: list[Block] = []  # the first stages, as the file has them

    @cached_property
    def ops(self) -> VisionOps:
        return self._make_ops()

    @property
    def buffer_bytes(self) -> int:
        """The RAM that `encode` borrows for reading, unless it keeps the weights."""
        return (3 if self.ops.copies_late else 2) * self._stage_bytes

    def scratch_bytes(self, tokens: int) -> int:
        """About what `encode` borrows on the device."""
        patches = tokens * MERGED_SIDE**2
        return vision.scratch_bytes(self.ops, self.config, patches) + self._stage_bytes

    def is_worth_keeping(self, following: int, other_bytes: int) -> bool:
        """Whether to keep the weights, with this many images next in line and `other_bytes` of RAM
        about to be taken. The experts that they displace must be read again, which costs as much as
        reading the weights for one image."""
        ram = self._ram
        if self._kept or self._has_unused(other_bytes + self._weight_bytes):
            return True
        return following >= 2 and ram.available_bytes >= other_bytes + 2 * self._weight_bytes

    def give_way(self) -> None:
        """Frees the weights, unless they lie in RAM that nothing else wants."""
        if not self._has_unused(0):
            self.free_weights()

    def reclaim(self, device: Arena, nbytes: int) -> None:
        if device is self._ram and nbytes > device.free_bytes:
            self.free_weights()

    def free_weights(self) -> None:
        while self._kept:
            self._ram.free(self._kept.pop())

    def encode(
        self,
        rgb: NDArray[np.uint8],
        out: int,
        after_tile: Callable[[], None] = lambda: None,
        keep: bool = False,
    ) -> None:
        """Writes the f32 rows of an image's tokens to RAM at `out`. `after_tile` may raise. With
        `keep`, the weights stay in RAM for the next image."""
        ops = self.ops
        with ExitStack() as stack:
            if keep:
                addresses = self._kept_stages()
            else:
                buffer = self._ram.allocate(PURPOSE, self.buffer_bytes)
                stack.callback(self._ram.free, buffer)
                thread = stack.enter_context(ThreadPoolExecutor(1))  # joined before the buffer goes
                addresses = self._streamed_stages(buffer, thread)
            stack.callback(ops.scratch.trim)
            stack.enter_context(ops.scratch)
            stack.enter_context(ops.link(self._stage_bytes))
            stages = map(self._unpack, self._projector.stages, addresses)
            rows = vision.encode(ops, self.config, stages, rgb, after_tile)
            ops.memory.copy([(out, rows.address, 4 * rows.rows * rows.width)])

    def _has_unused(self, nbytes: int) -> bool:
        return self._ram.ceiling is None and self._ram.free_bytes >= nbytes + UNUSED_MARGIN

    def _streamed_stages(self, buffer: Block, thread: Executor) -> Iterator[int]:
        """Yields each stage's address in RAM, once the read of the next has begun."""
        places = range(buffer.address, buffer.address + self.buffer_bytes, self._stage_bytes)
        reads = (
            (thread.submit(self._read, stage, start), start)
            for stage, start in zip(self._projector.stages, cycle(places))
        )
        following = next(reads, None)
        while following:
            read, start = following
            read.result()
            following = next(reads, None)
            yield start

    def _kept_stages(self) -> Iterator[int]:
        for index, stage in enumerate(self._projector.stages):
            if index == len(self._kept):
                self._kept.append(self._ram.allocate(PURPOSE, _room_for_all(stage)))
                try:
                    self._read(stage, self._kept[index].address)
                except BaseException:
                    self._ram.free(self._kept.pop())
                    raise
            yield self._kept[index].address

    def _read(self, stage: list[TensorInfo], buffer: int) -> None:
        reads = []
        for info in stage:
            start = info.offset - info.offset % SECTOR
            end = info.offset + info.nbytes
            for offset in range(start, end, PIECE_BYTES):
                reads.append((offset, min(PIECE_BYTES, end - offset), buffer + offset - start))
            buffer += _room_for(info)
        try:
            self._reader.read(reads)
        except _native.ReadError as error:
            raise UserError(explain_read_error(self._projector.file.path, error)) from None
        finally:
            self._watch.check()

    def _unpack(self, stage: list[TensorInfo], buffer: int) -> vision.Weights:
        with self.ops.fetched(buffer, _room_for_all(stage)) as address:
            starts = accumulate(map(_room_for, stage), initial=address)
            placed = zip(stage, starts, strict=False)
            return vision.unpack(self.ops, [(t, at + t.offset % SECTOR) for t, at in placed])


def _room_for_all(stage: list[TensorInfo]) -> int:
    return sum(map(_room_for, stage))


def _room_for(info: TensorInfo) -> int:
    return round_up(info.offset % SECTOR + info.nbytes, SECTOR)
