"""Compares the image encoder's kernels with the CPU's, on a small encoder of random weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from moe_engine import _native
from moe_engine.backends.cpu.vision import CpuVisionOps
from moe_engine.backends.cuda.self_test.random_weights import RandomWeights
from moe_engine.memory.arena import Arena
from moe_engine.memory.base import MIB
from moe_engine.memory.host import HostMemory
from moe_engine.memory.scratch import Scratch
from moe_engine.model_file.formats import F32
from moe_engine.model_file.header import TensorInfo
from moe_engine.model_file.projector import TOKEN_SIDE, Projector
from moe_engine.models import vision
from moe_engine.ops.vision import VisionOps

HEADS = 4
TOKENS = 5, 7  # 140 patches: more than a tile of rows, and no whole block of keys
TOLERANCE = 5e-3  # the emulator's halves give a tenth of this


def encoder_is_right(ops: VisionOps, projector: Projector, cpu: _native.Cpu) -> bool:
    """Whether `ops` give the CPU's rows, with this projector's size of head and its formats."""
    arena = Arena(HostMemory(), 1 << 40)
    cpu_ops = CpuVisionOps(arena.memory, Scratch(arena, 32 * MIB), cpu)
    weights = RandomWeights(cpu)
    expected, found = (_rows(each, projector, weights) for each in (cpu_ops, ops))
    with np.errstate(all="ignore"):
        return bool(np.linalg.norm(found - expected) <= TOLERANCE * np.linalg.norm(expected))


def _rows(ops: VisionOps, projector: Projector, weights: RandomWeights) -> NDArray[np.float32]:
    rng = np.random.default_rng(0)
    hidden = HEADS * projector.config.head_dim
    small = replace(
        projector.config, blocks=1, hidden=hidden, heads=HEADS, feed_forward=80, table_side=4
    )
    small = replace(small, outputs=64)

    def placed(name: str, shape: tuple[int, ...]) -> tuple[TensorInfo, int]:
        format = projector.file.tensors[name].format
        format = F32 if shape[-1] % format.block_weights else format
        data = weights.matrix(rng, format, 1, math.prod(shape) + 31)
        address = ops.scratch.take(data.nbytes)
        ops.memory.write(address, data)
        return TensorInfo(name, shape, format, 0), address

    def stages() -> Iterator[vision.Weights]:
        for stage in small.stages:
            yield vision.unpack(ops, [placed(name, shape) for name, shape in stage.items()])

    rgb = rng.integers(256, size=(*np.multiply(TOKENS, TOKEN_SIDE), 3), dtype=np.uint8)
    with ops.scratch:
        rows = vision.encode(ops, small, stages(), rgb, lambda: None)
        return ops.memory.read(rows.address, np.float32, rows.rows, rows.width)
