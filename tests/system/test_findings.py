"""Replays the fuzzer's seeds, damaged copies of them, and the inputs in fuzzing/findings."""

import functools
import random

import pytest

from moe_engine.models import ARCHITECTURES
from tests.support.fuzzing.target import JsonTarget
from tests.support.fuzzing.targets import TARGETS
from tests.support.paths import SUPPORT

pytestmark = pytest.mark.slow

FINDINGS = sorted(SUPPORT.glob("fuzzing/findings/*"))


@pytest.fixture(scope="module")
def target_named(tmp_path_factory):
    return functools.cache(lambda name: TARGETS[name](tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize("name", TARGETS)
def test_every_seed_is_accepted_and_an_empty_input_is_not(name, target_named):
    target = target_named(name)
    assert target.seeds
    assert [seed for seed in target.seeds if not target.accepts(seed)] == []
    assert not target.accepts(b"")


def test_every_architecture_has_a_seed(target_named):
    assert {seed["architecture"] for seed in target_named("model").examples} >= set(ARCHITECTURES)


@pytest.mark.parametrize("name", TARGETS)
def test_a_damaged_seed_is_parsed_or_refused(name, target_named):
    """Any other outcome raises."""
    target = target_named(name)
    seeds = target.seeds
    rng = random.Random(0)
    if isinstance(target, JsonTarget):
        mutated = target.mutator()
        for _ in range(20):
            target.accepts(mutated(rng.choice(seeds), rng))
        return
    for _ in range(50):
        data = bytearray(rng.choice(seeds))
        at = rng.randrange(len(data))
        target.accepts(bytes(data[:at]))
        data[at] ^= rng.randrange(1, 256)
        target.accepts(bytes(data))


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: path.name)
def test_a_finding_is_parsed_or_refused(path, target_named):
    """A name begins with the target and the kind. `refused` and `made-up` are not the fuzzer's."""
    name, kind, *_ = path.name.split("-")
    accepted = target_named(name).accepts(path.read_bytes())
    if kind == "refused":
        assert not accepted
