"""Attention on the GPU gives a row the same bits however rows are grouped, and bears outliers."""

from dataclasses import replace

import numpy as np
import pytest

from moe_engine._native import PAGE_TOKENS
from moe_engine.ops.tensors import NO_WINDOW, Attention, Tensor
from moe_engine.runner.batch import Feed
from moe_engine.runner.sequences import Sequence, pages_for
from tests.support.engine.driver import relative_error
from tests.support.engine.op_rig import rig

pytestmark = pytest.mark.slow

# KV type, head size, heads for each KV head, window
SHAPES = [
    ("q8_0", 256, 8, NO_WINDOW),
    ("q8_0", 512, 8, 70),
    ("q4_0", 128, 12, 130),
    ("f16", 64, 2, 5),
]


class Text:
    """A sequence's queries, keys and values for a layer with one KV head and sinks."""

    def __init__(self, r, dim, group, window, length, seed=0):
        rng = np.random.default_rng(seed)
        self.r = r
        self.q = rng.normal(size=(length, group * dim)) * rng.uniform(0.5, 4, (length, 1))
        self.k, self.v = rng.normal(size=(2, length, dim))
        still = r.floats(np.zeros(1))  # so that every back end stores the same keys
        sinks = r.floats(np.linspace(-3, 3, group))
        self.layer = Attention(group, 1, dim, 0, dim**-0.5, still, True, window=window, sinks=sinks)
        self.poison = np.full(2 * r.ops.kv.tile_bytes(dim), 0xFF, np.uint8)
        self.sequence = Sequence(pages=[r.place(self.poison) for _ in range(pages_for(length))])

    def restart(self, length):
        """Leaves only the first keys and values in the pages."""
        r = self.r
        self.sequence.tokens = []
        for page in self.sequence.pages:
            r.ops.memory.write(page, self.poison)
        with r.ops.scratch:
            k, v = r.tensor(self.k[:length]), r.tensor(self.v[:length])
            tile = r.tile([Feed(self.sequence, [0] * length)], False)
            r.ops.attention(Tensor(0, length, 0), k, v, replace(self.layer, heads=0), tile)


def attend(decoding, *parts):
    """Each part is a text and the number of its next rows."""
    r, layer = parts[0][0].r, parts[0][0].layer
    inputs = [[x[len(t.sequence.tokens) :][:rows] for x in (t.q, t.k, t.v)] for t, rows in parts]
    with r.ops.scratch:
        q, k, v = (r.tensor(np.concatenate(each)) for each in zip(*inputs, strict=True))
        tile = r.tile([Feed(t.sequence, [0] * rows) for t, rows in parts], decoding)
        return r.read(r.ops.attention(q, k, v, layer, tile)).copy()


def in_steps(text, start, decoding, steps):
    text.restart(start)
    return np.concatenate([attend(decoding, (text, rows)) for rows in steps])


@pytest.mark.parametrize(("kv", "dim", "group", "window"), SHAPES)
def test_a_decoded_row_has_the_same_bits_in_any_company(gpu_backend, kv, dim, group, window):
    """The rows cross into a new page, and each window leaves one. A split has several pages."""
    start = (2 if gpu_backend == "emulated" else 150) * PAGE_TOKENS - 1
    with rig(gpu_backend, kv=kv, dim=dim, group=group) as r:
        text = Text(r, dim, group, window, start + 8)
        alone = in_steps(text, start, True, [1] * 8)
        assert np.isfinite(alone).all()
        assert np.array_equal(in_steps(text, start, True, [8]), alone)
        other = Text(r, dim, group, window, 20, seed=1)
        other.restart(17)
        text.restart(start)
        assert np.array_equal(attend(True, (other, 3), (text, 5))[3:], alone[:5])


@pytest.mark.parametrize(("kv", "dim", "group", "window"), SHAPES)
def test_a_prefilled_row_has_the_same_bits_in_any_chunk(gpu_backend, kv, dim, group, window):
    start, steps = (55, [1, 11, 7]) if gpu_backend == "emulated" else (900, [1, 40, 300, 7, 1500])
    with rig(gpu_backend, kv=kv, dim=dim, group=group) as r:
        text = Text(r, dim, group, window, start + sum(steps))
        whole = in_steps(text, start, False, [sum(steps)])
        assert np.array_equal(in_steps(text, start, False, steps), whole)


@pytest.mark.parametrize("decoding", [True, False])
def test_outliers_in_queries_and_keys(gpu_backend, decoding):
    """A few channels are far larger than the rest, and scores keep passing the best so far.
    The kernels' rounding must stay small beside that of the KV type."""
    results = []
    for backend, kv in ((gpu_backend, "q8_0"), ("reference", "q8_0"), ("reference", "f32")):
        with rig(backend, kv=kv, dim=256, group=8) as r:
            text = Text(r, 256, 8, NO_WINDOW, 200)
            text.q[:, 7::256] = 60
            text.k[:, 7] = np.linspace(0, 8, 200)
            text.k[:, 100] *= 20
            results.append(in_steps(text, 196, decoding, [4]))
    found, expected, unrounded = results
    assert relative_error(found, expected) < relative_error(expected, unrounded) / 5
