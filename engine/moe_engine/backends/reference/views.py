"""Activations, F32 weights and KV pages, from their addresses."""

from __future__ import annotations

import numpy as np
import torch

from moe_engine._native import Row
from moe_engine.memory.host import view
from moe_engine.ops.tensors import Matrix, Ring


def floats(address: int, *shape: int) -> torch.Tensor:
    return torch.from_numpy(view(address, np.float32, *shape))


def weights_of(m: Matrix) -> torch.Tensor:
    """Of a matrix in F32."""
    return floats(m.address, m.rows, m.width)


def layer_page(row: Row, page: int, offset: int, ring: Ring | None = None) -> int:
    """Where a layer's part of a page starts: in its ring, or else at `offset` in the KV page."""
    if ring:
        return (ring if ring.address else ring.within(row.state)).page_address(page)
    return int(view(row.pages + 8 * page, np.int64, 1)[0]) + offset


def normalised(x: torch.Tensor, weight: Matrix, epsilon: float) -> torch.Tensor:
    """The RMS norm over the last axis. The weight's rows go along the axis before it."""
    factors = weights_of(weight).squeeze(0)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * factors
