"""The cache's policy, on integers alone."""

import random

import numpy as np
import pytest

from moe_engine import _native
from moe_engine.experts.prefill_split import PrefillSplit

VRAM, RAM = _native.Tier.VRAM, _native.Tier.RAM
LAYERS, PER_LAYER, USED = 6, 32, 4
TOTAL = LAYERS * PER_LAYER


class Simulation:
    """Makes the cache's moves on labels, so that a slot with the wrong expert shows."""

    def __init__(self, vram, ram):
        self.cache = _native.ExpertCache([0] * LAYERS, [1], PER_LAYER, 8)
        self.held, self.moves = {}, []
        self.hits = {VRAM: 0, RAM: 0, None: 0}
        self.resize(VRAM, vram)
        self.resize(RAM, ram)

    def apply(self, moves):
        for move in moves:
            self.held[move.target, move.target_slot] = self.held[move.source, move.source_slot]

    def settle(self):
        self.apply(self.moves)
        self.moves = []
        self.cache.finish_moves()

    def resize(self, tier, slots):
        self.settle()
        self.apply(self.cache.resize(tier, 0, slots))

    def place(self, expert):
        return next((tier for tier in (VRAM, RAM) if self.cache.slot(tier, expert) >= 0), None)

    def use(self, experts, upload=True, touch=True):
        for expert in experts:
            self.cache.hold(expert)
        self.cache.touch(experts if touch else [])
        for expert in experts:
            place = self.place(expert)
            self.hits[place] += 1
            if place is None:
                slot = self.cache.admit(RAM, expert)
                assert slot >= 0
                self.held[RAM, slot] = expert
            elif place == RAM and upload and (slot := self.cache.admit(VRAM, expert)) >= 0:
                self.held[VRAM, slot] = self.held[RAM, self.cache.slot(RAM, expert)]
        for expert in experts:
            self.cache.release(expert)

    def step(self, choose, upload=True, bus=50):
        self.settle()
        self.cache.next_step()
        self.moves = self.cache.start_moves(bus, bus)
        for layer in range(LAYERS):
            self.use([layer * PER_LAYER + index for index in choose()], upload)

    def cached(self):
        return {expert for expert in range(TOTAL) if self.place(expert) is not None}


def uniformly(seed, among=PER_LAYER):
    rng = random.Random(seed)
    return lambda: rng.sample(range(among), USED)


@pytest.mark.parametrize("seed", range(8))
def test_slots_stay_consistent_under_use_and_resizing(seed):
    rng, s = random.Random(seed), Simulation(20, 40)
    for step in range(300):
        if rng.random() < 0.1:
            s.resize(*rng.choice([(VRAM, rng.randrange(120)), (RAM, rng.randrange(8, TOTAL + 1))]))
        s.step(uniformly(step, rng.choice([6, 32])), rng.random() < 0.5, rng.choice([0, 3, 100]))
        assert s.cache.consistent()
        for tier in (VRAM, RAM):
            for expert in range(TOTAL):
                slot = s.cache.slot(tier, expert)
                assert slot < 0 or s.held[tier, slot] == expert


def test_the_tiers_turn_exclusive_when_ram_is_short():
    s, choose = Simulation(64, 64), uniformly(0)
    for _ in range(200):
        s.step(choose)
    assert len(s.cached()) >= 118


def test_nothing_is_read_twice_when_ram_holds_everything():
    s, choose = Simulation(30, TOTAL), uniformly(0)
    for _ in range(200):
        s.step(choose)
    assert s.hits[None] == TOTAL


def test_a_tier_smaller_than_one_token_still_hits():
    s = Simulation(LAYERS * USED // 2, TOTAL)
    rng = random.Random(0)
    for _ in range(100):  # under LRU, each expert would be gone by its next use
        s.step(lambda: [0, *rng.sample(range(1, PER_LAYER), USED - 1)])
    assert s.hits[VRAM] > 0.9 * 100 * LAYERS


@pytest.mark.parametrize(("bus", "promoted"), [(0, 0), (0.25, 10), (50, 24)])
def test_promotion_follows_the_bus_budget(bus, promoted):
    s = Simulation(64, TOTAL)
    for _ in range(41):
        s.step(lambda: range(USED), upload=False, bus=bus)
    s.settle()
    assert s.cache.cached_count(VRAM) == pytest.approx(promoted, abs=1)


def test_a_prompt_does_not_flush_what_decoding_uses():
    s = Simulation(0, 40)
    for _ in range(10):
        s.step(lambda: range(USED))
    before = s.cached()
    for first in range(0, TOTAL, 8):
        s.use(list(range(first, first + 8)), touch=False)
    assert before <= s.cached()


def test_ram_keeps_what_was_used_often_over_what_was_used_once_more_lately():
    s = Simulation(0, 8)
    for _ in range(8):
        s.use([0])
    for _ in range(40):  # five half-lives of its heat, and few of its worth
        s.cache.next_step()
    for expert in range(1, 20):
        s.use([expert])
    assert 0 in s.cached()


def by_topic(chance, step):
    """Every twelve steps turn to other experts."""
    return chance.sample(random.Random(step // 12).sample(range(TOTAL), 40), 16)


def by_habit(chance, step):
    """Each expert is as likely at every step."""
    return sorted(set(chance.choices(range(TOTAL), [1 / (9 + e) for e in range(TOTAL)], k=16)))


@pytest.mark.parametrize(
    ("routing", "slots", "keeps_the_old"),
    [(by_habit, 40, True), (by_topic, 40, False), (by_topic, TOTAL // 4, True)],
)
def test_a_small_ram_evicts_by_the_count_that_has_foretold_more(routing, slots, keeps_the_old):
    s = Simulation(0, slots)
    chance = random.Random(0)
    for step in range(601):
        s.cache.next_step()
        s.use(routing(chance, step) if step < 200 else [])
    for _ in range(8):
        s.use([0])
    for _ in range(40):
        s.cache.next_step()
    for expert in range(1, 2 * slots):
        s.use([expert])
    assert (0 in s.cached()) == keeps_the_old


def test_a_prompts_end_counts_as_steps_would():
    decoded, seeded = Simulation(0, 30), Simulation(0, 30)
    tokens = [uniformly(step, TOTAL)() for step in range(12)]
    for experts in tokens:
        for s in (decoded, seeded):
            s.cache.next_step()
        decoded.cache.touch(experts)
    seeded.cache.seed(tokens[::-1])
    assert len({expert for experts in tokens for expert in experts}) > 30
    assert seeded.cache.worth_loading(30) == decoded.cache.worth_loading(30)


def test_a_prompt_evicts_from_the_layers_that_it_has_passed():
    s = Simulation(0, 8)
    later = set(range(2 * PER_LAYER, 2 * PER_LAYER + 7))
    s.use(list(later), touch=False)
    s.use([0])
    s.cache.admit(RAM, PER_LAYER, passed=1)
    assert s.cached() == later | {PER_LAYER}
    s.cache.admit(RAM, 0, passed=0)  # whose layer has nothing to give
    assert len(s.cached() & later) == 6 and s.cache.consistent()


def test_shrinking_keeps_the_hottest():
    s = Simulation(60, 40)
    for step in range(60):
        s.step(uniformly(step) if step < 30 else lambda: range(USED))
    s.resize(VRAM, 10)
    s.resize(RAM, 16)
    assert {layer * PER_LAYER + i for layer in range(LAYERS) for i in range(USED)} <= s.cached()


@pytest.mark.parametrize(("bus", "cpu", "uploads"), [(48, 16, 6), (12, 12, 4), (3, 40, 0)])
def test_the_split_follows_measured_rates(bus, cpu, uploads):
    split = _native.Split(-1)
    for _ in range(300):
        split.record_bus(bus * 1e9, 1)
        split.record_cpu(cpu * 1e9, 1)
    assert split.uploads(8) == uploads
    assert sum(split.uploads(1) for _ in range(999)) not in (0, 999)  # both keep being measured


def test_a_fixed_share_holds_on_average():
    split = _native.Split(0.3)
    assert sum(split.uploads(2) for _ in range(500)) == pytest.approx(300, abs=1)


@pytest.mark.parametrize(
    ("pcie_over_cpu", "most", "expected"),
    [(9, 9, []), (1, 9, [2, 4, 5]), (1, 2, [2, 5]), (0.01, 9, [0, 2, 3, 4, 5])],
)
def test_the_cpu_takes_a_short_prompts_least_used_experts(pcie_over_cpu, most, expected):
    rows = np.array([40, 0, 1, 9, 2, 1, 900])
    assert PrefillSplit().share(rows, 0, pcie_over_cpu, most, None).on_cpu == expected


@pytest.mark.parametrize(("cpu_over_bus", "on_cpu"), [(0.5, 80), (1, 60), (3, 30)])
def test_a_short_prompts_share_follows_the_times_taken(cpu_over_bus, on_cpu):
    split = PrefillSplit()
    rows = np.ones(120, np.intp)
    for _ in range(20):
        share = split.share(rows, 0, 1.0, 999, None)
        split.record(share, cpu_over_bus * len(share.on_cpu), share.uploads)
    assert len(share.on_cpu) == pytest.approx(on_cpu, abs=1)


def test_a_stalled_cpu_still_gets_enough_to_be_timed_again():
    split = PrefillSplit()
    rows = np.ones(120, np.intp)
    for cpu_over_bus in [1000] * 50 + [1] * 20:
        share = split.share(rows, 0, 1.0, 999, None)
        split.record(share, cpu_over_bus * len(share.on_cpu), share.uploads)
    assert len(share.on_cpu) == pytest.approx(60, abs=1)
