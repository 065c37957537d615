"""Runs the image encoder in borrowed memory. Its weights are read anew for each image, unless
RAM is to spare or more images follow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from moe_engine.memory.arena import Arena
from moe_engine.memory.base import MIB
from moe_engine.model_file.projector import MERGED_SIDE, Projector
from moe_engine.models import vision
from moe_engine.ops.vision import VisionOps
from moe_engine.runner.image_weights import StageReader, WeightRing

PURPOSE = "images"
UNUSED_MARGIN = 256 * MIB  # beside kept weights, so that a step's allocations displace no expert
# The ring's size, in its largest stages. A card waits for the disk, so what `read_ahead` has put in
# the ring is time saved. More would gain little: the prefill reads the displaced experts again.
GPU_RING_STAGES = 4
CPU_RING_STAGES = 2


class ImageEncoder:
    """`make_ops` is called when the first image arrives. `identity` stands for the weights."""

    def __init__(
        self,
        projector: Projector,
        identity: bytes,
        ram: Arena,
        make_ops: Callable[[], VisionOps],
        on_gpu: bool,
    ) -> None:
        self.config = projector.config
        self.identity = identity
        self._ram = ram
        self._make_ops = make_ops
        self._reader = StageReader(projector)
        self._stage_bytes = max(self._reader.sizes)
        self._weight_bytes = sum(self._reader.sizes)
        stages = GPU_RING_STAGES if on_gpu else CPU_RING_STAGES
        self._ring_bytes = min(stages * self._stage_bytes, self._weight_bytes)
        self._ring: WeightRing | None = None
        self._is_keeping = False  # the ring has room for all the weights, and outlasts an image

    @cached_property
    def ops(self) -> VisionOps:
        return self._make_ops()

    @property
    def lacking_bytes(self) -> int:
        """The RAM that `encode` has yet to borrow for reading, unless it keeps the weights."""
        return 0 if self._ring else self._ring_bytes

    def scratch_bytes(self, tokens: int) -> int:
        """About what `encode` borrows on the device."""
        patches = tokens * MERGED_SIDE**2
        return vision.scratch_bytes(self.ops, self.config, patches) + self._stage_bytes

    def is_worth_keeping(self, following: int, other_bytes: int) -> bool:
        """Whether to keep the weights, with this many images next in line and `other_bytes` of RAM
        about to be taken. The experts that they displace must be read again, which costs as much as
        reading the weights for one image."""
        ram = self._ram
        if self._is_keeping or self._has_unused(other_bytes + self._weight_bytes):
            return True
        return following >= 2 and ram.available_bytes >= other_bytes + 2 * self._weight_bytes

    def read_ahead(self, keep: bool = False) -> WeightRing:
        """Starts reading the weights for the next `encode`, unless that is under way or done."""
        if self._ring and (keep != self._is_keeping or self._ring.has_failed):
            self.free_weights()
        if not self._ring:
            block = self._ram.allocate(PURPOSE, self._weight_bytes if keep else self._ring_bytes)
            self._ring = WeightRing(self._reader, block)
            self._is_keeping = keep
        return self._ring

    def give_way(self) -> None:
        """Frees the weights, unless they are kept in RAM that nothing else wants."""
        if not (self._is_keeping and self._has_unused(0)):
            self.free_weights()

    def reclaim(self, device: Arena, nbytes: int) -> None:
        """Kept weights go before any expert. Those read ahead go after them, since their image
        would take the same room again."""
        if device is not self._ram or not self._ring:
            return
        if nbytes > (device.free_bytes if self._is_keeping else device.available_bytes):
            self.free_weights()

    def free_weights(self) -> None:
        if ring := self._ring:
            self._ring = None
            self._is_keeping = False
            ring.close()
            self._ram.free(ring.block)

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
        ring = self.read_ahead(keep)
        with ExitStack() as stack:
            stack.callback(self._free_unless_kept, ring)
            stack.callback(ops.scratch.trim)
            stack.enter_context(ops.scratch)
            stack.enter_context(ops.link(self._stage_bytes))
            rows = vision.encode(ops, self.config, self._stages(ring), rgb, after_tile)
            ops.memory.copy([(out, rows.address, 4 * rows.rows * rows.width)])

    def _has_unused(self, nbytes: int) -> bool:
        return self._ram.ceiling is None and self._ram.free_bytes >= nbytes + UNUSED_MARGIN

    def _free_unless_kept(self, ring: WeightRing) -> None:
        if ring.has_failed or not self._is_keeping:
            self.free_weights()

    def _stages(self, ring: WeightRing) -> Iterator[vision.Weights]:
        for stage, nbytes in enumerate(self._reader.sizes):
            with self.ops.fetched(ring.await_stage(stage), nbytes) as address:
                weights = vision.unpack(self.ops, self._reader.placed(stage, address))
            ring.release(before=stage + 1)
            yield weights
