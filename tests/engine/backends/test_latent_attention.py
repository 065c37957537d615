"""Latent attention against its torch reference, which expands keys and values instead."""

import numpy as np
import pytest

from moe_engine._native import LATENT_RANK, LATENT_ROTATED, LATENT_WIDTH
from moe_engine.ops import expansion
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import KV_FORMATS, Latent
from moe_engine.runner.batch import Feed
from moe_engine.runner.sequences import Sequence, pages_for
from tests.support.engine.driver import relative_error
from tests.support.engine.op_rig import rig

DECODE, SHORT, LONG = Phase.DECODE, Phase.SHORT_PREFILL, Phase.PREFILL
F16_PRODUCTS, F32_SUMS = 3e-3, 1e-5


def results(backend, kv, heads, steps, plain_dim=64, value_dim=32):
    """Each step is (phase, rows of the first sequence, rows of the second, whether they only
    store their latents). A row's inputs depend on its sequence and position alone."""
    rng = np.random.default_rng(0)
    with rig(backend, kv=kv, latent=True) as r:
        fields = {
            "to_latent": r.floats(rng.normal(size=(heads * LATENT_RANK, plain_dim)) / 16),
            "from_latent": r.floats(rng.normal(size=(heads * value_dim, LATENT_RANK)) / 16),
            "norm": r.floats(rng.uniform(0.5, 1.5, LATENT_RANK)),
            "frequencies": r.floats(1e4 ** -np.linspace(0, 1, LATENT_ROTATED // 2)),
            "values_before": 96,
            "scale": 0.1,
            "epsilon": 1e-5,
        }
        poison = np.full(r.ops.kv.tile_bytes(96 + LATENT_WIDTH), 0xFF, np.uint8)
        longest = max(sum(step[i] for step in steps) for i in (1, 2))
        pages = [r.place(poison) for _ in range(2 * pages_for(longest))]
        sequences = Sequence(pages=pages[::-2]), Sequence(pages=pages[::2])

        def inputs(width, counts):
            rows = [
                np.random.default_rng([width, i, len(s.tokens) + at]).normal(size=width)
                for i, (s, count) in enumerate(zip(sequences, counts, strict=True))
                for at in range(count)
            ]
            return r.tensor(np.array(rows))

        outs = []
        for phase, *counts, only_stores in steps:
            layer = Latent(heads=0 if only_stores else heads, **fields)
            feeds = [Feed(s, [0] * n) for s, n in zip(sequences, counts, strict=True) if n]
            with r.ops.scratch:
                q = inputs(layer.heads * (plain_dim + LATENT_ROTATED), counts)
                latents = inputs(LATENT_WIDTH, counts)
                tile = r.tile(feeds, phase is DECODE)
                r.ops.phase = phase
                out = r.ops.latent_attention(q, latents, layer, tile)
                outs += [] if only_stores else list(r.read(out))
    return np.array(outs)


def worst_error(backend, *arguments):
    pairs = zip(results(backend, *arguments), results("reference", *arguments), strict=True)
    return np.max([relative_error(*pair) for pair in pairs])


@pytest.mark.parametrize("kv", KV_FORMATS)
def test_each_kv_type(kernel_backend, kv):
    if kernel_backend == "emulated" and kv not in ("f32", "q8_0", "q4_0"):
        pytest.skip("the other KV types take the same paths, and each costs a build")
    steps = [
        (DECODE, 1, 0, False),
        (LONG, 58, 0, True),
        (SHORT, 9, 0, False),
        (LONG, 2, 0, False),
        (SHORT, 0, 3, False),
        (DECODE, 2, 1, False),
    ]
    assert worst_error(kernel_backend, kv, 20, steps) < F16_PRODUCTS


def test_decoding_is_f32_throughout_with_an_f32_cache(tuned_backend):
    steps = [(LONG, 270, 0, True), (DECODE, 2, 1, False)]
    assert worst_error(tuned_backend, "f32", 12, steps) < F32_SUMS


@pytest.mark.slow
def test_a_split_takes_several_pages_and_heads_fill_several_blocks(kernel_backend):
    far = {"emulated": 270, "cpu": 1100}.get(kernel_backend, 4200)
    steps = [(LONG, far, 0, True), (DECODE, 1, 1, False), (SHORT, 2, 0, False)]
    assert worst_error(kernel_backend, "q8_0", 36, steps) < F16_PRODUCTS


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "dims"), [(70, (192, 256)), (3, (32, 288))])
def test_the_widest_heads_that_are_expanded_and_wider_ones(kernel_backend, rows, dims):
    assert worst_error(kernel_backend, "q8_0", 4, [(LONG, rows, 0, False)], *dims) < F16_PRODUCTS


@pytest.mark.slow
def test_runs_of_expanded_keys_change_no_bit(gpu_backend, monkeypatch):
    """The first block of rows ends in the first run, and the second begins there."""
    steps = [(LONG, 50, 0, True), (LONG, 90, 0, False)]
    whole = results(gpu_backend, "q8_0", 4, steps)
    monkeypatch.setattr(expansion, "SHORTEST_RUN", 128)
    monkeypatch.setattr(expansion, "RUN_KEYS_PER_ROW", 1)
    assert np.array_equal(results(gpu_backend, "q8_0", 4, steps), whole)


@pytest.mark.parametrize("phase", Phase)
def test_a_row_has_the_same_bits_in_any_company(tuned_backend, phase):
    def rows(*counts):
        steps = [(LONG, 60, 0, True), *((phase, count, 0, False) for count in counts)]
        return results(tuned_backend, "q8_0", 4 if phase is LONG else 20, steps)

    assert np.array_equal(rows(7), rows(1, 4, 2))
