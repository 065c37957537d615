"""A prompt's images in the scheduler: the tokens that stand for them, their pixels and their rows.

The gateway keeps the pixels. They are asked for only when a prefill is about to reach an image, so
one that a checkpoint covers is never decoded, sent or encoded again.
"""

from __future__ import annotations

import hashlib
import struct
from array import array
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from moe_engine.errors import UserError
from moe_engine.memory.arena import Arena
from moe_engine.memory.base import MIB, Block
from moe_engine.memory.host import view
from moe_engine.model_file.projector import TOKEN_SIDE
from moe_engine.protocol import MAX_IMAGE_TOKENS, Generate, Pixels, PromptImage, Send, WantPixels
from moe_engine.runner.image_encoder import PURPOSE, ImageEncoder
from moe_engine.runner.positions import ImageSpan

MOST_HELD_BYTES = 64 * MIB  # of rows for one chunk: eight images of 1,024 tokens for Qwen3.6


def spans_of(images: Sequence[PromptImage]) -> tuple[ImageSpan, ...]:
    return tuple(ImageSpan(image.start, image.rows, image.columns) for image in images)


def check_images(request: Generate, encoder: ImageEncoder | None) -> None:
    """Refuses images that would take kernels outside their buffers, as the gateway does."""
    if request.images and not encoder:
        raise UserError("the model has no projector, so it reads only text; set model.mmproj")
    if request.images and request.score_prompt:
        raise UserError("a prompt with images cannot be scored; leave them out")
    free = 0
    for span in spans_of(request.images):
        sized = min(span.rows, span.columns) > 0 and span.end - span.start <= MAX_IMAGE_TOKENS
        if not sized or span.start < free or span.end >= len(request.prompt):
            raise UserError("an image has an impossible size or place in the prompt")
        free = span.end


def name_image_tokens(tokens: array[int], images: Sequence[PromptImage], encoder: bytes) -> None:
    """Replaces each image's tokens with negative ids, which spell a hash of its pixels, its shape
    and the encoder's weights. Checkpoints, which match by ids, so match by content."""
    for image, span in zip(images, spans_of(images), strict=True):
        content = encoder + struct.pack("<2I", image.rows, image.columns) + image.digest
        words = np.frombuffer(hashlib.shake_256(content).digest(4 * (span.end - span.start)), "<i4")
        tokens[span.start : span.end] = array("i", (words | np.int32(-(2**31))).tolist())


class PromptImages:
    """What one running request holds of its images, which are known by their index."""

    def __init__(self, request: Generate, ram: Arena, send: Send) -> None:
        self.spans = spans_of(request.images)
        self.end = self.spans[-1].end if self.spans else 0
        self._request_id = request.id
        self._ram = ram
        self._send = send
        self._rows: dict[int, NDArray[np.float32]] = {}
        self._blocks: dict[int, Block] = {}
        self._asked: int | None = None
        self._pixels: bytes | None = None  # of that one, once they have come
        self._is_due = False  # the prefill cannot go on without them

    @property
    def is_waiting(self) -> bool:
        return self._is_due and self._pixels is None

    @property
    def has_asked(self) -> bool:
        return self._asked is not None

    @property
    def rows(self) -> dict[int, NDArray[np.float32]]:
        """The rows that it holds, by the index of their first token."""
        return {self.spans[index].start: rows for index, rows in self._rows.items()}

    def next_unencoded(self, done: int) -> int | None:
        ahead = (index for index, span in enumerate(self.spans) if span.end > done)
        return next((index for index in ahead if index not in self._rows), None)

    def is_full(self) -> bool:
        return sum(block.nbytes for block in self._blocks.values()) >= MOST_HELD_BYTES

    def ask(self, index: int, due: bool) -> None:
        """Asks the gateway for an image's pixels, unless that is done."""
        self._is_due = due
        if index != self._asked:
            self._asked = index
            self._pixels = None
            self._send(WantPixels(id=self._request_id, index=index))

    def receive(self, pixels: Pixels) -> None:
        """Moves no memory, so it may be called in the middle of a step."""
        if pixels.index == self._asked:
            self._pixels = pixels.rgb

    def encode(self, encoder: ImageEncoder, after_tile: Callable[[], None], keep: bool) -> None:
        """Encodes the image whose pixels have come. The gateway meanwhile decodes the next."""
        index = self._asked
        assert index is not None and self._pixels is not None
        span = self.spans[index]
        rgb = np.frombuffer(self._pixels, np.uint8)
        shape = span.rows * TOKEN_SIDE, span.columns * TOKEN_SIDE, 3
        if rgb.size != np.prod(shape):
            raise UserError(f"image {index + 1} has {rgb.size:,} bytes, which is not its size")
        if index + 1 < len(self.spans):
            self.ask(index + 1, due=False)
        else:
            self._asked = self._pixels = None
            self._is_due = False
        rows = span.end - span.start, encoder.config.outputs
        block = self._ram.allocate(PURPOSE, 4 * rows[0] * rows[1])
        try:
            encoder.encode(rgb.reshape(shape), block.address, after_tile, keep)
        except BaseException:
            self._ram.free(block)
            raise
        self._blocks[index] = block
        self._rows[index] = view(block.address, np.float32, *rows)

    def release(self, done: int) -> None:
        """Frees the rows of the images that end within `done` tokens."""
        for index in [index for index in self._rows if self.spans[index].end <= done]:
            del self._rows[index]
            self._ram.free(self._blocks.pop(index))
