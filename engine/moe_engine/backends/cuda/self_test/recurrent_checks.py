"""The checks of ops that carry a state from token to token."""

from __future__ import annotations

from dataclasses import replace

from moe_engine._native import CONV_TAPS, DELTA_DIM
from moe_engine.backends.cuda.self_test.bench import Bench
from moe_engine.backends.cuda.self_test.checks import (
    EQUAL,
    F32_SUMS,
    PROMPT_PRODUCTS,
    Result,
    Results,
    recurrent_steps,
    with_random_vectors,
)
from moe_engine.ops.tensors import Convolution, DeltaNet, DeltaRule


def delay(bench: Bench) -> Results:
    width = 2304
    states = bench.normal(3, width)
    for tile in recurrent_steps(bench, states):
        yield Result(bench.read(bench.ops.delay(bench.normal(tile.rows, width), 0, tile)), EQUAL)
    yield Result(bench.read(states), EQUAL)


def convolution(bench: Bench, layer: Convolution) -> Results:
    layer = with_random_vectors(bench, layer)
    channels = layer.taps.rows
    states = bench.normal(3, (CONV_TAPS - 1) * channels)
    for tile in recurrent_steps(bench, states):
        out = bench.ops.convolve(bench.normal(tile.rows, channels), layer, tile)
        yield Result(bench.read(out), F32_SUMS)
    yield Result(bench.read(states), F32_SUMS)


def delta_rule(bench: Bench, layer: DeltaRule) -> Results:
    heads = layer.value_heads
    layer = with_random_vectors(bench, layer)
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
    rule = replace(with_random_vectors(bench, rule), decay=decay, state_offset=4 * history)
    states = bench.normal(3, history + heads * DELTA_DIM**2)
    tile = next(recurrent_steps(bench, states))
    x, alpha, beta = (bench.normal(tile.rows, width) for width in (channels, heads, heads))
    out = bench.ops.delta_net(x, alpha, beta, DeltaNet(convolution, rule), tile)
    yield Result(bench.read(out), PROMPT_PRODUCTS)
    yield Result(bench.read(states), PROMPT_PRODUCTS)
