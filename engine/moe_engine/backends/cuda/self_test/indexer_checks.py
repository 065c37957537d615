"""The checks of the indexer, which chooses the keys of sparse attention."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from moe_engine._native import (
    GROUP_TOKENS,
    INDEX_DIM,
    INDEX_HEADS,
    OPEN_GROUP_FLOATS,
    PAGE_GROUPS,
    PAGE_TOKENS,
)
from moe_engine.backends.cuda.self_test.bench import Bench
from moe_engine.backends.cuda.self_test.checks import EQUAL, F32_SUMS, Result, Results
from moe_engine.memory.base import Block
from moe_engine.ops.indexer import INDEX_VALUES, Indexer
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import index_dtype
from moe_engine.runner.batch import Feed
from moe_engine.runner.sequences import Sequence

STORED_KEYS = 5e-3  # a value of a group's key can round to the next f16


def _small_indexer(
    bench: Bench, norm: NDArray[np.float64], frequencies: NDArray[np.float64]
) -> Indexer:
    return Indexer(
        kept=9,
        context=1 << 16,
        values_before=0,
        index_before=0,
        state_offset=0,
        q_norm=bench.floats(norm),
        k_norm=bench.floats(norm),
        frequencies=bench.floats(frequencies),
        epsilon=1e-6,
        magnitude=1.0,
    )


def group_keys(bench: Bench) -> Results:
    """Chunks and a snapshot end inside groups."""
    ops = bench.ops
    turned = np.linspace(0, 1, 32, endpoint=False)
    layer = _small_indexer(bench, bench.rng.uniform(0.5, 1.5, INDEX_DIM), 1e4**-turned)
    dtype = index_dtype(ops.kv)
    page = bench.place(np.zeros(PAGE_TOKENS * INDEX_VALUES, dtype))
    states = bench.normal(2, OPEN_GROUP_FLOATS)
    sequence = Sequence(pages=[page], state=Block(states.address, 4 * states.width))
    for phase, count in ((Phase.PREFILL, 21), (Phase.PREFILL, 9), (Phase.DECODE, 3)):
        tile = bench.begin(phase, [Feed(sequence, [0] * count, {23: states.slice(1, 1).address})])
        queries = bench.normal(count, INDEX_HEADS * INDEX_DIM)
        ops.select_groups(queries, bench.normal(count, INDEX_DIM), layer, tile)
        yield Result(bench.read(queries), F32_SUMS)
    yield Result(bench.read(states), F32_SUMS)
    yield Result(ops.memory.read(page, dtype, PAGE_TOKENS * INDEX_VALUES), STORED_KEYS)


def choice_of_groups(bench: Bench) -> Results:
    """Normalised queries and keys are whole numbers here, so both devices get the very same scores,
    with many ties."""
    ops = bench.ops
    rng = bench.rng
    layer = _small_indexer(bench, np.ones(INDEX_DIM), np.zeros(32))
    layer = replace(layer, epsilon=0.0)
    stored = rng.integers(-1, 2, (70, PAGE_GROUPS, INDEX_DIM)).astype(index_dtype(ops.kv))
    sequence = Sequence(
        tokens=[0] * (69 * PAGE_TOKENS - 2 * GROUP_TOKENS),
        pages=[bench.place(page) for page in stored],
        state=Block(bench.normal(1, OPEN_GROUP_FLOATS).address, 4 * OPEN_GROUP_FLOATS),
    )
    for phase, count in ((Phase.PREFILL, 18), (Phase.DECODE, 3)):
        tile = bench.begin(phase, [Feed(sequence, [0] * count)])
        queries = bench.tensor(rng.choice([-1, 1], (count, INDEX_HEADS * INDEX_DIM)))
        keys = bench.tensor(np.ones((count, INDEX_DIM)))
        chosen = ops.select_groups(queries, keys, layer, tile).groups
        yield Result(ops.memory.read(chosen, np.int32, count, layer.kept), EQUAL)
