"""What each op is fed, and how far the GPU's results may lie from the CPU's.

A miscompiled kernel gives garbage, while a false alarm costs a user the card. So the inputs are of
the kinds in tests/engine/backends, and each tolerance is several times what those tests allow.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from moe_engine._native import (
    CONV_TAPS,
    DELTA_DIM,
    GROUP,
    GROUP_TOKENS,
    LATENT_ROTATED,
    LATENT_WIDTH,
    MAX_ROWS,
    PAGE_TOKENS,
)
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda.self_test.bench import Bench
from moe_engine.experts.layout import Activation
from moe_engine.memory.base import Block, round_up
from moe_engine.model_file.formats import Format
from moe_engine.ops import rings
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import (
    Attention,
    Convolution,
    DeltaNet,
    DeltaRule,
    Latent,
    Matrix,
    Ring,
    Scoring,
    Selection,
    Tensor,
    Tile,
)
from moe_engine.protocol import Sampling
from moe_engine.runner.batch import Feed
from moe_engine.runner.sequences import Sequence
from moe_engine.sampling.sampler import Draw, Sampler

# Each bounds the norm of a result's error, relative to the norm of the CPU's result.
EQUAL = 0.0
F32_SUMS = 1e-4  # the tests allow each device 1e-5 at most
PROMPT_PRODUCTS = 5e-3  # the tests allow 1e-3
EXACT_EXPERTS = 2e-3  # the tests find equal bits; this allows for an activation that rounds apart
ATTENTION = 2e-2  # the tests allow each device 3e-3, and a key can round to another code
ROUNDED_ACTIVATIONS = 5e-2  # the CPU rounds an expert's activations to int8, which costs up to 1e-2

ATTENTION_KV_HEADS = 2
ATTENTION_WINDOW = 37  # in place of any window, so that these few tokens outgrow it
LATENT_HEADS = 20  # at most: more than a warp takes
LATENT_VALUE_DIM = 32
KEPT_GROUPS = 5  # of sparse attention, which these few tokens also outgrow
VOCABULARY = 5003  # several of the sampler's blocks, and a part of one


class Result(NamedTuple):
    values: ArrayLike
    tolerance: float


Results = Iterator[Result]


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
        x = _already_rounded(bench, rows, width)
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
        (out,) = bench.ops.linear(_already_rounded(bench, rows, matrix.width), matrix)
        yield Result(bench.read(out), F32_SUMS)


def tall_product(bench: Bench, format: Format, rows: int) -> Results:
    """A matrix with so many rows that it gets a kernel of its own, as the output's does."""
    width = 96 if format.is_float else 256
    bench.ops.phase = Phase.DECODE
    (out,) = bench.ops.linear(_already_rounded(bench, 1, width), bench.matrix(format, rows, width))
    yield Result(bench.read(out), F32_SUMS)


def attention(bench: Bench, layer: Attention) -> Results:
    """Two sequences are prefilled and decoded. The first grows into another page, at which
    a ring wraps."""
    ops = bench.ops
    layer = _with_random_vectors(bench, layer)
    turned = np.linspace(0, 1, layer.frequencies.width, endpoint=False)
    layer = replace(layer, frequencies=bench.floats(1e4**-turned))
    keys = layer.kv_heads * layer.dim
    queries = layer.heads * layer.dim * (2 if layer.gated else 1)
    blank = np.zeros(ops.kv.tile_bytes(layer.values_before + 2 * keys), np.uint8)
    sequences = [Sequence(pages=[bench.place(blank), bench.place(blank)]) for _ in range(2)]
    if layer.ring:
        ring = Ring(rings.ring_pages(layer.window), ops.kv.tile_bytes(2 * keys), state_offset=256)
        layer = replace(layer, ring=ring)
        state = np.zeros(ring.state_offset + ring.nbytes, np.uint8)
        sequences = [Sequence(state=Block(bench.place(state), state.nbytes)) for _ in range(2)]
        sequences[0].tokens = [0] * PAGE_TOKENS
    for phase, *counts in (
        (Phase.PREFILL, 45, 0),
        (Phase.PREFILL, 0, 3),
        (Phase.PREFILL, 17, 0),
        (Phase.DECODE, 5, 3),
    ):
        feeds = [Feed(s, [0] * count) for s, count in zip(sequences, counts, strict=True) if count]
        with ops.scratch:
            tile = bench.tile(phase, feeds)
            q, k, v = (bench.normal(tile.rows, width) for width in (queries, keys, keys))
            if layer.selection:
                layer = replace(layer, selection=_random_selection(bench, feeds))
            yield Result(bench.read(rings.attend(ops, q, k, v, layer, tile)), ATTENTION)


def latent_attention(bench: Bench, layer: Latent) -> Results:
    """Two sequences are prefilled and decoded. The first grows into a second page."""
    ops = bench.ops
    to_latent, from_latent = (
        bench.matrix(m.format, m.rows, m.width) for m in (layer.to_latent, layer.from_latent)
    )
    layer = replace(
        layer,
        to_latent=to_latent,
        from_latent=from_latent,
        norm=bench.floats(bench.rng.uniform(0.5, 1.5, layer.norm.width)),
        frequencies=bench.floats(1e4 ** -np.linspace(0, 1, layer.frequencies.width)),
    )
    blank = np.zeros(ops.kv.tile_bytes(layer.values_before + LATENT_WIDTH), np.uint8)
    sequences = [Sequence(pages=[bench.place(blank), bench.place(blank)]) for _ in range(2)]
    for phase, heads, *counts in (
        (Phase.PREFILL, 0, 54, 0),
        (Phase.PREFILL, layer.heads, 5, 0),
        (Phase.SHORT_PREFILL, layer.heads, 4, 0),
        (Phase.DECODE, layer.heads, 1, 0),
        (Phase.DECODE, layer.heads, 2, 2),
    ):
        feeds = [Feed(s, [0] * count) for s, count in zip(sequences, counts, strict=True) if count]
        with ops.scratch:
            tile = bench.tile(phase, feeds)
            q = _already_rounded(bench, tile.rows, heads * (layer.plain_dim + LATENT_ROTATED))
            kv = bench.normal(tile.rows, LATENT_WIDTH)
            out = ops.latent_attention(q, kv, replace(layer, heads=heads), tile)
            if heads:
                yield Result(bench.read(out), ROUNDED_ACTIVATIONS)


def delay(bench: Bench) -> Results:
    width = 2304
    states = bench.normal(3, width)
    for tile in recurrent_steps(bench, states):
        yield Result(bench.read(bench.ops.delay(bench.normal(tile.rows, width), 0, tile)), EQUAL)
    yield Result(bench.read(states), EQUAL)


def convolution(bench: Bench, layer: Convolution) -> Results:
    layer = _with_random_vectors(bench, layer)
    channels = layer.taps.rows
    states = bench.normal(3, (CONV_TAPS - 1) * channels)
    for tile in recurrent_steps(bench, states):
        out = bench.ops.convolve(bench.normal(tile.rows, channels), layer, tile)
        yield Result(bench.read(out), F32_SUMS)
    yield Result(bench.read(states), F32_SUMS)


def delta_rule(bench: Bench, layer: DeltaRule) -> Results:
    heads = layer.value_heads
    layer = _with_random_vectors(bench, layer)
    layer = replace(layer, decay=bench.floats(-bench.rng.uniform(0.01, 1, heads)))
    states = bench.normal(3, heads * DELTA_DIM**2)
    for tile in recurrent_steps(bench, states):
        widths = (2 * layer.key_heads + heads) * DELTA_DIM, heads, heads
        qkv, alpha, beta = (bench.normal(tile.rows, width) for width in widths)
        yield Result(bench.read(bench.ops.delta_rule(qkv, alpha, beta, layer, tile)), F32_SUMS)
    yield Result(bench.read(states), F32_SUMS)


def delta_chunks(bench: Bench, rule: DeltaRule) -> Results:
    heads = rule.value_heads
    channels = (2 * rule.key_heads + heads) * DELTA_DIM
    history = (CONV_TAPS - 1) * channels
    convolution = Convolution(bench.floats(bench.rng.normal(size=(channels, CONV_TAPS))), 0)
    decay = bench.floats(-bench.rng.uniform(0.01, 0.2, heads))
    rule = replace(_with_random_vectors(bench, rule), decay=decay, state_offset=4 * history)
    states = bench.normal(3, history + heads * DELTA_DIM**2)
    tile = next(recurrent_steps(bench, states))
    x, alpha, beta = (bench.normal(tile.rows, width) for width in (channels, heads, heads))
    out = bench.ops.delta_net(x, alpha, beta, DeltaNet(convolution, rule), tile)
    yield Result(bench.read(out), PROMPT_PRODUCTS)
    yield Result(bench.read(states), PROMPT_PRODUCTS)


def routing(bench: Bench, count: int, scoring: Scoring) -> Results:
    ops = bench.ops
    ops.phase = Phase.PREFILL
    logits = bench.normal(9, count, 3)
    _, chosen, weights = ops.route(logits, logits, 0, _with_random_vectors(bench, scoring))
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
            u = _already_rounded(bench, rows, hidden)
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


def _random_selection(bench: Bench, feeds: list[Feed]) -> Selection:
    """For feeds that their sequences already hold."""
    lists = []
    for feed in feeds:
        end = len(feed.sequence.tokens)
        for length in range(end - len(feed.tokens) + 1, end + 1):
            groups = max(length // GROUP_TOKENS, KEPT_GROUPS)
            lists.append(np.sort(bench.rng.choice(groups, KEPT_GROUPS, replace=False)))
    return Selection(bench.place(np.array(lists, np.int32)), KEPT_GROUPS)


def _already_rounded(bench: Bench, rows: int, width: int) -> Tensor:
    """Activations that int8 and f16 both hold exactly, so that neither device's rounding hides a
    fault."""
    codes = bench.rng.integers(-127, 128, (rows, width))
    codes[:, ::GROUP] = bench.rng.choice([-127, 127], (rows, width // GROUP))
    return bench.tensor(codes / 64)


def _with_random_vectors(bench: Bench, layer: Any) -> Any:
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
    yield bench.tile(Phase.PREFILL, [Feed(a, [0] * 21, {10: snapshot})])
    yield bench.tile(Phase.DECODE, [Feed(a, [0]), Feed(b, [0] * 2)])
