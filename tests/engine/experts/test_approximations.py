"""Skipping the experts of low rank that would have to come from the SSD."""

import numpy as np
import pytest

from moe_engine.backends.cpu.ops import CpuOps
from moe_engine.errors import UserError
from tests.support.engine.driver import feed, relative_error, running

TOKENS = [5, 900, 77, 431]


def decoded(engine):
    return feed(engine.runner, engine.runner.sequences.create(), TOKENS)


def test_only_uncached_experts_of_low_rank_are_left_out(tiny_model, tuned_backend, monkeypatch):
    path = tiny_model("granite")
    with running(path, tuned_backend, experts_required=2, kv_type="f32") as engine:
        found, skipped = decoded(engine), engine.runner.expert_stats().skipped
        assert engine.notes[0].startswith("approximate: experts past a token's best 2 are skipped")
    with running(path, kv_type="f32") as engine:
        exact = decoded(engine)

    route, cached, left_out = CpuOps.route, set(), []

    def route_with_zero_weights(ops, u, logits, layer, scoring):
        routing = route(ops, u, logits, layer, scoring)
        experts = ops.memory.read(routing.experts, np.int32, ops.experts.used)
        weights = ops.memory.read(routing.weights, np.float32, ops.experts.used)
        for rank, i in enumerate(np.argsort(-weights)):
            if rank < 2:
                cached.add((layer, experts[i]))
            elif (layer, experts[i]) not in cached:
                weights[i] = 0
                left_out.append(i)
        ops.memory.write(routing.weights, weights)
        return routing

    monkeypatch.setattr(CpuOps, "route", route_with_zero_weights)
    with running(path, kv_type="f32") as engine:
        expected = decoded(engine)
    assert skipped == len(left_out) > 0
    assert relative_error(found, expected) < relative_error(found, exact) / 5


def test_nothing_is_skipped_once_every_expert_is_cached(tiny_model):
    results = []
    for required in (None, 1):
        with running(tiny_model(), experts_required=required) as engine:
            while engine.runner.warm():
                pass
            results.append(decoded(engine))
    assert np.array_equal(*results)


def test_more_required_than_used_is_refused(tiny_model):
    message = r"model\.experts_required is 3; use 1 to the 2"
    with (
        pytest.raises(UserError, match=message),
        running(tiny_model(), experts_used=2, experts_required=3),
    ):
        pass
