"""When the GPU expands latents to each head's keys and values, and the scratch that this takes."""

from __future__ import annotations

from typing import NamedTuple

from moe_engine._native import (
    EXPANDED_PLAIN_DIM,
    EXPANDED_VALUE_DIM,
    EXPANSION_TILE,
    LATENT_RANK,
    LATENT_ROTATED,
    LATENT_WIDTH,
)
from moe_engine.arithmetic import round_up
from moe_engine.memory.scratch import Scratch
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import Latent

# Keys are expanded a run at a time, and the rows' sums are stored and read again between runs.
SHORTEST_RUN = 1024
RUN_KEYS_PER_ROW = 2


class Expansion(NamedTuple):
    run_keys: int
    turned: int  # f32 [heads, rows, LATENT_ROTATED]
    carried: int  # f32 [rows, heads, 8], the softmax so far
    weights: int  # f16 [heads, plain_dim + value_dim, LATENT_RANK]
    latents: int  # f16 [run_keys, LATENT_WIDTH]
    expanded: int  # f16 [run_keys, heads, plain_dim + value_dim]


def expands(layer: Latent, phase: Phase) -> bool:
    """Expanding a key costs what it saves some 400 rows. The phase decides, and not the number of
    rows, so that a row's result does not depend on how its prompt is cut."""
    fits = layer.plain_dim <= EXPANDED_PLAIN_DIM and layer.value_dim <= EXPANDED_VALUE_DIM
    return fits and phase is Phase.PREFILL


def empty_expansion(scratch: Scratch, layer: Latent, rows: int) -> Expansion:
    run_keys = max(SHORTEST_RUN, round_up(RUN_KEYS_PER_ROW * rows, EXPANSION_TILE))
    outputs = layer.heads * (layer.plain_dim + layer.value_dim)
    return Expansion(
        run_keys,
        turned=scratch.take(4 * layer.heads * rows * LATENT_ROTATED),
        carried=scratch.take(4 * rows * layer.heads * 8),
        weights=scratch.take(2 * outputs * LATENT_RANK),
        latents=scratch.take(2 * run_keys * LATENT_WIDTH),
        expanded=scratch.take(2 * run_keys * outputs),
    )
