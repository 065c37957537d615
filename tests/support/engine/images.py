"""Tiny projectors, and prompts with images for the scheduler's rig."""

import hashlib
from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType as Q

from moe_engine.protocol import Pixels, PromptImage
from standins import projector, qwen
from standins.writer import write_standin

TINY = qwen.SIZES["tiny"]
START, END, PAD = (
    TINY.first_special + qwen.SPECIAL_TOKENS.index(f"<|{name}|>")
    for name in ("vision_start", "vision_end", "image_pad")
)


def write_projector(path, matrices=Q.F16, outputs=TINY.hidden, seed=0, **sizes):
    size = replace(projector.SIZES["tiny"], **sizes)
    return write_standin(path, projector.blueprint(size, outputs, matrices), seed)


def picture(rows, columns, seed=0):
    """Noise of this many tokens, as [y, x, channel]."""
    return np.random.default_rng(seed).integers(256, size=(32 * rows, 32 * columns, 3), dtype="u1")


def prompt_of(*parts):
    """The tokens and `PromptImage`s for lists of tokens and pictures."""
    tokens, images = [], []
    for part in parts:
        if isinstance(part, np.ndarray):
            rows, columns = part.shape[0] // 32, part.shape[1] // 32
            digest = hashlib.sha256(part).digest()
            images.append(
                PromptImage(start=len(tokens) + 1, rows=rows, columns=columns, digest=digest)
            )
            part = [START, *[PAD] * (rows * columns), END]
        tokens += part
    return tokens, images


class Viewer:
    """Sends a rig prompts with pictures, and answers for their pixels as the gateway does."""

    def __init__(self, rig):
        self.rig = rig
        self.wanted = []  # the indices asked for
        self.held_back = None  # a list keeps the answers in it
        self._pictures = {}
        rig.on_want = self._answer

    def submit(self, *parts, max_tokens=3, **fields):
        tokens, images = prompt_of(*parts)
        reply = self.rig.submit(tokens, max_tokens, images=images, **fields)
        self._pictures[reply.request.id] = [p for p in parts if isinstance(p, np.ndarray)]
        return reply

    def ask(self, *parts, **fields):
        self.wanted.clear()
        reply = self.submit(*parts, **fields)
        self.rig.finish()
        assert reply.end.reason == "length", reply.end
        return reply

    def last_logits(self, *parts):
        reply = self.submit(*parts, max_tokens=1, cached=False)
        self.rig.run_until(lambda: reply.end)
        assert reply.end.reason == "length", reply.end
        return self.rig.runner.logits(0)

    def _answer(self, want):
        self.wanted.append(want.index)
        rgb = self._pictures[want.id][want.index].tobytes()
        pixels = Pixels(id=want.id, index=want.index, rgb=rgb)
        if self.held_back is None:
            self.rig.scheduler.handle(pixels)
        else:
            self.held_back.append(pixels)


def encoded(encoder, rgb, keep=False):
    rows = np.empty((rgb.size // (32 * 32 * 3), encoder.config.outputs), np.float32)
    encoder.encode(rgb, rows.ctypes.data, keep=keep)
    return rows
