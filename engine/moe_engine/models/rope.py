"""Rotary position embeddings, plain or stretched by YaRN (arXiv:2309.00071)."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from moe_engine.models.base import Model


def read_rope(model: Model) -> tuple[NDArray[np.float64], float]:
    """The angle for each position and pair of dimensions, and the factor on what it turns."""
    file, rotated = model.file, model.size("rope.dimension_count", model.head_dim)
    model.require(rotated % 2 == 0 and rotated <= model.head_dim, f"RoPE over {rotated} dimensions")
    base, pairs = model.number("rope.freq_base", 1e4), np.arange(rotated // 2)
    frequencies = base ** (-2 * pairs / rotated)
    scaling = file.value(f"{file.architecture}.rope.scaling.type", str, "none")
    if scaling == "none":
        return frequencies, 1.0
    model.require(scaling == "yarn" and base > 1, f"{scaling!r} RoPE scaling with base {base:g}")
    factor = model.number("rope.scaling.factor")
    context = model.size("rope.scaling.original_context_length", model.trained_context)

    def pair_with(turns: float) -> float:
        """The one that makes this many in the original context."""
        return rotated / 2 * math.log(context / (2 * math.pi * turns), base)

    fast = pair_with(model.number("rope.scaling.yarn_beta_fast", 32.0))
    slow = pair_with(model.number("rope.scaling.yarn_beta_slow", 1.0))
    if file.value(f"{file.architecture}.rope.scaling.yarn_truncate", bool, model.whole_yarn_bounds):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, rotated - 1)
    stretched = np.clip((pairs - fast) / max(slow - fast, 1e-3), 0, 1)
    magnitude = 1 + 0.1 * math.log(max(factor, 1))
    return frequencies * (1 - stretched + stretched / factor), magnitude
