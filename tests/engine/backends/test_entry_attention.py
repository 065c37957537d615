"""Compressed attention in a step, over more entries than the self-test has, against the CPU."""

import numpy as np
import pytest

from moe_engine._native import LATENT_RANK, LATENT_ROTATED
from moe_engine.memory.base import Block
from moe_engine.ops import rings
from moe_engine.ops.entries import Entries, EntryAttention, values_for_a_token
from moe_engine.ops.tensors import Ring
from moe_engine.runner.batch import Feed
from moe_engine.runner.sequences import Sequence, pages_for
from tests.support.engine.driver import relative_error
from tests.support.engine.op_rig import rig

HEADS, WINDOW, RATIO, TOKENS = 12, 128, 2, 333


def decoded(backend):
    rng = np.random.default_rng(0)
    with rig(backend, optional=["entries"]) as r:
        ops = r.ops
        frequencies = r.floats(1e4 ** -np.linspace(0, 1, LATENT_ROTATED // 2))
        ring = Ring(rings.ring_pages(WINDOW), ops.kv.tile_bytes(LATENT_RANK), 0)
        entries = Entries(LATENT_RANK, RATIO, frequencies, values_before=0)
        poison = np.full(ops.kv.tile_bytes(values_for_a_token(LATENT_RANK, RATIO)), 0xFF, np.uint8)
        state = Block(r.place(np.zeros(ring.nbytes, np.uint8)), ring.nbytes)
        sequence = Sequence(pages=[r.place(poison) for _ in range(pages_for(TOKENS))], state=state)
        sinks = r.floats(rng.normal(2, 1, HEADS))
        q = r.tensor(rng.normal(0, 2, (2, HEADS * LATENT_RANK)))
        for decoding, count in ((False, TOKENS - 2), (True, 2)):
            tile = r.tile([Feed(sequence, [0] * count)], decoding)
            with rings.in_use(ops, ring, WINDOW, tile) as used:
                window = Entries(LATENT_RANK, 1, frequencies, ring=used)
                for place in (window, entries):
                    ops.store_entries(r.tensor(rng.normal(size=(count, LATENT_RANK))), place, tile)
                if decoding:
                    layer = EntryAttention(HEADS, sinks, WINDOW, window, entries, None)
                    ops.attend_entries(q, layer, tile)
        return r.read(q)


@pytest.mark.slow
def test_a_step_sees_its_window_and_many_entries(gpu_backend):
    assert relative_error(decoded(gpu_backend), decoded("cpu")) < 3e-3
