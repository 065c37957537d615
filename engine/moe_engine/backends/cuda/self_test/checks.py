"""What all checks share: how far the GPU's results may lie from the CPU's, and common inputs.

A miscompiled kernel gives garbage, while a false alarm costs a user the card. So the inputs are of
the kinds in tests/engine/backends, and each tolerance is several times what those tests allow.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from moe_engine._native import GROUP
from moe_engine.backends.cuda.self_test.bench import Bench
from moe_engine.memory.base import Block
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import Matrix, Tensor, Tile
from moe_engine.runner.batch import Feed
from moe_engine.runner.sequences import Sequence

# Each bounds the norm of a result's error, relative to the norm of the CPU's result.
EQUAL = 0.0
F32_SUMS = 1e-4  # the tests allow each device 1e-5 at most
PROMPT_PRODUCTS = 5e-3  # the tests allow 1e-3
EXACT_EXPERTS = 2e-3  # the tests find equal bits; this allows for an activation that rounds apart
ATTENTION = 2e-2  # the tests allow each device 3e-3, and a key can round to another code
ROUNDED_ACTIVATIONS = 5e-2  # the CPU rounds an expert's activations to int8, which costs up to 1e-2


class Result(NamedTuple):
    values: ArrayLike
    tolerance: float


Results = Iterator[Result]


def already_rounded(bench: Bench, rows: int, width: int) -> Tensor:
    """Activations that int8 and f16 both hold exactly, so that neither device's rounding hides a
    fault."""
    codes = bench.rng.integers(-127, 128, (rows, width))
    codes[:, ::GROUP] = bench.rng.choice([-127, 127], (rows, width // GROUP))
    return bench.tensor(codes / 64)


def with_random_vectors(bench: Bench, layer: Any) -> Any:
    """A layer's description, with values on the bench for each vector that it names."""
    vectors = {
        field.name: bench.floats(bench.rng.uniform(0.5, 1.5, (vector.rows, vector.width)))
        for field in fields(layer)
        if isinstance(vector := getattr(layer, field.name), Matrix)
    }
    return replace(layer, **vectors)


def recurrent_steps(bench: Bench, states: Tensor) -> Iterator[Tile]:
    """A prefill and a decode step. `states` has a row for each of two sequences, and one that gets
    a snapshot."""
    first, second, snapshot = (states.slice(row, 1).address for row in range(3))
    a, b = (Sequence(state=Block(address, 4 * states.width)) for address in (first, second))
    yield bench.begin(Phase.PREFILL, [Feed(a, [0] * 21, {10: snapshot})])
    yield bench.begin(Phase.DECODE, [Feed(a, [0]), Feed(b, [0] * 2)])
