"""The checks of ops that take each row by itself: norms, products, experts and sampling."""

from __future__ import annotations

from typing import Any

import numpy as np

from moe_engine._native import MAX_ROWS
from moe_engine.arithmetic import ceil_div, round_up
from moe_engine.backends.cuda.self_test.bench import Bench
from moe_engine.backends.cuda.self_test.checks import (
    EQUAL,
    EXACT_EXPERTS,
    F32_SUMS,
    PROMPT_PRODUCTS,
    ROUNDED_ACTIVATIONS,
    Result,
    Results,
    already_rounded,
    with_random_vectors,
)
from moe_engine.experts.layout import Activation
from moe_engine.model_file.formats import Format
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import Scoring
from moe_engine.protocol import Sampling
from moe_engine.sampling.sampler import Draw, Sampler

VOCABULARY = 5003  # several of the sampler's blocks, and a part of one


def norm(bench: Bench, width: int, gated: bool) -> Results:
    weight = bench.floats(bench.rng.normal(size=width))
    gate = bench.normal(3, 2 * width, 4) if gated else None
    out = bench.ops.norm(bench.normal(3, 2 * width, 50), weight, 1e-6, gate)
    yield Result(bench.read(out), F32_SUMS)


def norm_for_product(
    bench: Bench, format: Format, width: int, runs: int, gated: bool, sigmoid_gate: bool
) -> Results:
    """A prefill's norm, whose floats a GPU does not keep."""
    ops = bench.ops
    ops.phase = Phase.PREFILL
    weight = bench.floats(bench.rng.normal(size=width))
    matrix = bench.matrix(format, 9, runs * width)
    gate = bench.normal(3, matrix.width, 4) if gated else None
    x = ops.norm_for([matrix], bench.normal(3, matrix.width, 50), weight, 1e-6, gate, sigmoid_gate)
    yield Result(bench.read(ops.linear(x, matrix)[0]), ROUNDED_ACTIVATIONS)


def activate(bench: Bench, activation: Activation) -> Results:
    gate = bench.normal(3, 2304, 4)
    out = bench.ops.activate(gate, bench.normal(3, 2304), activation)
    yield Result(bench.read(out), F32_SUMS)


def add(bench: Bench) -> Results:
    total = bench.normal(3, 2304)
    bench.ops.add(total, bench.normal(3, 2304))
    yield Result(bench.read(total), F32_SUMS)


def add_norm(bench: Bench, width: int, has_factor: bool) -> Results:
    total = bench.normal(3, width)
    weight = bench.floats(bench.rng.normal(size=width))
    factor = bench.floats(np.array([0.3])) if has_factor else None
    bench.ops.add_norm(total, bench.normal(3, width, 50), weight, 1e-6, factor)
    yield Result(bench.read(total), F32_SUMS)


def soft_cap(bench: Bench) -> Results:
    logits = bench.normal(3, VOCABULARY, 40)
    bench.ops.soft_cap(logits, 30)
    yield Result(bench.read(logits), F32_SUMS)


def join(bench: Bench) -> Results:
    yield Result(bench.read(bench.ops.join(bench.normal(3, 2304), bench.normal(3, 2304))), EQUAL)


def products(bench: Bench, format: Format) -> Results:
    """The rows end inside a span, where the format allows it."""
    ops = bench.ops
    width = round_up(544, format.block_weights) if format.block_weights > 32 else 608
    matrices = [bench.matrix(format, rows, width) for rows in (131, 9)]
    matrices[0].bias = bench.floats(bench.rng.normal(size=131))
    for phase, rows in ((Phase.DECODE, 1), (Phase.DECODE, MAX_ROWS), (Phase.PREFILL, 133)):
        ops.phase = phase
        tolerance = F32_SUMS if phase is Phase.DECODE else PROMPT_PRODUCTS
        x = already_rounded(bench, rows, width)
        first, second = ops.linear(x, *matrices)
        yield Result(np.hstack([bench.read(first), bench.read(second)]), tolerance)
        total = bench.normal(rows, 131, 0.25)
        ops.add_linear(total, x, matrices[0], 0.75, bench.normal(rows, 1))
        yield Result(bench.read(total), tolerance)


def few_rows(bench: Bench, format: Format) -> Results:
    """Steps of up to 2 and up to 4 rows have kernels of their own."""
    bench.ops.phase = Phase.DECODE
    matrix = bench.matrix(format, 35, 512)
    for rows in (2, 3, 5):
        (out,) = bench.ops.linear(already_rounded(bench, rows, matrix.width), matrix)
        yield Result(bench.read(out), F32_SUMS)


def tall_product(bench: Bench, format: Format, rows: int) -> Results:
    """A matrix with so many rows that it gets a kernel of its own, as the output's does."""
    width = 96 if format.is_float else 256
    bench.ops.phase = Phase.DECODE
    (out,) = bench.ops.linear(already_rounded(bench, 1, width), bench.matrix(format, rows, width))
    yield Result(bench.read(out), F32_SUMS)


def routing(bench: Bench, count: int, scoring: Scoring) -> Results:
    ops = bench.ops
    ops.phase = Phase.PREFILL
    logits = bench.normal(9, count, 3)
    _, chosen, weights = ops.route(logits, logits, 0, with_random_vectors(bench, scoring))
    yield Result(ops.memory.read(chosen, np.int32, logits.rows, ops.experts.used), EQUAL)
    yield Result(ops.memory.read(weights, np.float32, logits.rows, ops.experts.used), F32_SUMS)


def experts(bench: Bench, layer: int, is_dense: bool) -> Results:
    """The first steps find the experts in RAM. The later ones find some in VRAM."""
    layout = bench.ops.experts
    hidden = layout.layers[layer].up.width
    for phase, rows, tolerance in (
        (Phase.SHORT_PREFILL, 9, EXACT_EXPERTS),
        (Phase.PREFILL, 9, ROUNDED_ACTIVATIONS),
        (Phase.DECODE, 1, EXACT_EXPERTS),
        (Phase.DECODE, 3, EXACT_EXPERTS),
    ):
        if is_dense and phase is Phase.SHORT_PREFILL:  # such a model's are like any prefill
            continue
        bench.ops.phase = phase
        with bench.ops.scratch:
            total = bench.normal(rows, hidden, 0.1)
            u = already_rounded(bench, rows, hidden)
            bench.add_experts(total, u, bench.normal(rows, layout.per_layer), layer)
            yield Result(bench.read(total), tolerance)


def sampling(bench: Bench) -> Results:
    """Draws tokens greedily, and through each filter, penalty and mask."""
    rng = bench.rng
    logits = rng.normal(0, 2, (MAX_ROWS, VOCABULARY)).astype(np.float32)
    draws = [Draw(), Draw(forced=12)]
    filters: list[dict[str, Any]] = [
        {"temperature": 0},
        {"temperature": 1},
        {"temperature": 5, "top_k": 20},
        {"temperature": 5, "top_p": 0.3},
        {"temperature": 5, "min_p": 0.1},
        {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    ]
    for row, settings in enumerate(filters, len(draws)):
        penalties = Sampling(presence_penalty=1.5, repeat_penalty=1.3, seed=row, **settings)
        sampler = Sampler(penalties, [])
        for token in logits[row].argsort()[:-40:-2].tolist():
            sampler.accept(token)
        mask = rng.integers(2**32, size=ceil_div(VOCABULARY, 32), dtype=np.uint32)
        draws.append(sampler.draw(mask if row % 2 else None))
    yield Result(bench.sample(logits, draws), EQUAL)
