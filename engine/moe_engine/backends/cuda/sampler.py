"""Hands draws to kernels/sample.cu."""

from __future__ import annotations

import math

import numpy as np

from moe_engine import _native
from moe_engine.arithmetic import ceil_div, round_up
from moe_engine.backends.cuda.ops import CudaOps
from moe_engine.memory.arena import Arena
from moe_engine.memory.base import Block
from moe_engine.ops.tensors import Tensor
from moe_engine.sampling.sampler import Draw

LARGEST_TEMPERATURE = 1e30


def take_workspace(ops: CudaOps, logits: Tensor) -> list[int]:
    """Takes the sampler's scratch: the adjusted logits, lists of candidates, and peaks."""
    widths = logits.width, logits.width, ceil_div(logits.width, _native.PEAK_LOGITS)
    return [ops.empty(logits.rows, width).address for width in widths]


def launch_sampler(
    ops: CudaOps, logits: Tensor, workspace: list[int], draws: int, tokens: int
) -> None:
    """Draws a token for each row. `draws` and `tokens` are addresses of one entry a row."""
    _, rows, vocab = logits
    adjusted, lists, peaks = workspace
    ops.launch(
        "adjust_logits",
        (ceil_div(vocab, _native.BLOCK_LOGITS), rows),
        256,
        adjusted,
        peaks,
        logits.address,
        vocab,
        draws,
    )
    ops.launch("draw_token", (rows,), 512, tokens, adjusted, peaks, lists, vocab, draws)


class DrawPacker:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._block = arena.allocate("scratch", 1)  # for masks and edits; it grows with them

    def pack(self, draws: list[Draw]) -> bytes:
        """Uploads the masks and edits, and gives the table that points to them."""
        arrays = [a for draw in draws for a in (draw.mask, draw.edits) if a is not None]
        address = self._room(sum(round_up(a.nbytes, 16) for a in arrays)).address
        table = b""
        for draw in draws:
            places = []
            for array in (draw.mask, draw.edits):
                places.append(0 if array is None else address)
                if array is not None:
                    self._arena.memory.write(address, array.view(np.uint8))
                    address += round_up(array.nbytes, 16)
            mask, edits = places
            sampling = draw.sampling
            table += _native.pack_draw(
                forced=-1 if draw.forced is None else draw.forced,
                top_k=min(sampling.top_k, 2**31),
                seed=draw.seed,
                mask=mask,
                edits=edits,
                edit_count=0 if draw.edits is None else len(draw.edits),
                temperature=min(sampling.temperature, LARGEST_TEMPERATURE),
                top_p=sampling.top_p,
                log_min_p=math.log(sampling.min_p) if sampling.min_p > 0 else -math.inf,
                padding=0,
            )
        return table

    def _room(self, nbytes: int) -> Block:
        if nbytes > self._block.nbytes:
            smaller = self._block
            self._block = self._arena.allocate("scratch", nbytes)
            self._arena.free(smaller)
        return self._block
