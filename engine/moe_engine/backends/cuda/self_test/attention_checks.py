"""The checks of attention over keys and values, and over latents."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from moe_engine._native import GROUP_TOKENS, LATENT_ROTATED, LATENT_WIDTH, PAGE_TOKENS
from moe_engine.backends.cuda.self_test.bench import Bench
from moe_engine.backends.cuda.self_test.checks import (
    ATTENTION,
    ROUNDED_ACTIVATIONS,
    Result,
    Results,
    already_rounded,
    with_random_vectors,
)
from moe_engine.memory.base import Block
from moe_engine.ops import rings
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import Attention, Latent, Ring, Selection
from moe_engine.runner.batch import Feed
from moe_engine.runner.sequences import Sequence

KV_HEADS = 2
WINDOW = 37  # in place of any window, so that these few tokens outgrow it
LATENT_HEADS = 20  # at most: more than a warp takes
LATENT_VALUE_DIM = 32
KEPT_GROUPS = 5  # of sparse attention, which these few tokens also outgrow


def attention(bench: Bench, layer: Attention) -> Results:
    """Two sequences are prefilled and decoded. The first grows into another page, at which
    a ring wraps."""
    ops = bench.ops
    layer = with_random_vectors(bench, layer)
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
            tile = bench.begin(phase, feeds)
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
            tile = bench.begin(phase, feeds)
            q = already_rounded(bench, tile.rows, heads * (layer.plain_dim + LATENT_ROTATED))
            kv = bench.normal(tile.rows, LATENT_WIDTH)
            out = ops.latent_attention(q, kv, replace(layer, heads=heads), tile)
            if heads:
                yield Result(bench.read(out), ROUNDED_ACTIVATIONS)


def _random_selection(bench: Bench, feeds: list[Feed]) -> Selection:
    """For feeds that their sequences already hold."""
    lists = []
    for feed in feeds:
        end = len(feed.sequence.tokens)
        for length in range(end - len(feed.tokens) + 1, end + 1):
            groups = max(length // GROUP_TOKENS, KEPT_GROUPS)
            lists.append(np.sort(bench.rng.choice(groups, KEPT_GROUPS, replace=False)))
    return Selection(bench.place(np.array(lists, np.int32)), KEPT_GROUPS)
