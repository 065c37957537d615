"""Which drafts a step takes, without a model."""

import random
from array import array
from collections import Counter
from operator import truediv
from statistics import fmean
from typing import NamedTuple

import pytest

from moe_engine.scheduler.drafts.lookup import LONGEST_MATCH, look_up
from moe_engine.scheduler.drafts.payoff import PAUSE_STEPS, DraftPayoff, head_offer, lookup_offer

STEPS = 4000


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([5], (0, [])),
        ([1, 2, 3], (0, [])),
        ([1, 2, 3, 4, 5, 1], (1, [2, 3, 4])),
        ([1, 2, 7, 7, 9, 2, 8, 8, 1, 2], (2, [7, 7, 9])),  # the longer match, not the later
        ([1, 2, 7, 1, 2, 8, 6, 1, 2], (2, [8, 6, 1])),  # of equal ones, the later
        ([2, 9, 3, 2, 2], (1, [2])),  # nothing matches before the first token
        ([1, 4, -77, -77, 1], (1, [4])),
        ([3] * 100_000, (LONGEST_MATCH, [3])),
    ],
)
def test_the_lookup_continues_the_longest_match(tokens, expected):
    history = array("i", tokens)
    assert look_up(history, 3) == expected
    history.append(0)  # which a view that outlived the call would forbid


def simulate(payoff, chances, costs, stall=0):
    """Returns the speed over that of plain steps, and how often each source was chosen."""
    chance = random.Random(0)
    offers = {"head": head_offer(7), "lookup": lookup_offer(LONGEST_MATCH, 7)}
    tokens, seconds, chosen_sources = 0, 0, Counter()
    for step in range(STEPS):
        guesses = {
            source: [int(chance.random() < chances[source]) for _ in range(7)] for source in offers
        }
        looks = not payoff.is_resting
        chosen = payoff.choose(list(offers.values())) if looks else None
        drafts = guesses[chosen.source][: len(chosen.kinds)] if chosen else []
        drawn = [1] * (1 + [*drafts, 0].index(0))
        took = (1 + len(drafts) * costs[chosen.source] if chosen else 1) * chance.uniform(0.8, 1.2)
        if looks:
            payoff.record_guesses(offers["lookup"], guesses["lookup"], drawn)
        if chosen and chosen.source == "head":
            payoff.record_guesses(chosen, drafts, drawn)
        payoff.record_step(chosen, took + (stall if step == 0 else 0))
        tokens += len(drawn)
        seconds += took
        chosen_sources[chosen and chosen.source] += 1
    return tokens / seconds, chosen_sources


def best_gain(chance, cost):
    return max(sum(chance**i for i in range(n + 1)) / (1 + n * cost) for n in range(8))


@pytest.mark.parametrize("stall", [0, 100])
@pytest.mark.parametrize("cost", [0.1, 0.5, 1])
def test_drafts_that_are_never_right_are_hardly_tried(cost, stall):
    payoff = DraftPayoff()
    speed, _ = simulate(payoff, {"head": 0, "lookup": 0}, {"head": cost, "lookup": cost}, stall)
    assert speed > 0.98


def plain_steps(payoff, count):
    for _ in range(count):
        payoff.record_step(None, 1)


def test_a_graphs_capture_and_a_few_first_misses_do_not_silence_a_head():
    payoff = DraftPayoff()
    plain_steps(payoff, 8)
    for seconds in (20, 1.4, 1.4):
        chosen = payoff.choose([head_offer(1)])
        assert chosen
        payoff.record_guesses(chosen, [0], [1])
        payoff.record_step(chosen, seconds)


class Costs(NamedTuple):
    """What drafts add to a plain step: for any, for each, and for each wrong one."""

    fixed: float = 0.1
    each: float = 0.36
    wrong: float = 0

    def of_step(self, drafts, accepted):
        return 1 + bool(drafts) * self.fixed + drafts * self.each + (drafts - accepted) * self.wrong

    def expected(self, right, drafts):
        """The tokens and the time to expect of a step."""
        accepted = sum(right**count for count in range(1, 1 + drafts))
        return 1 + accepted, self.of_step(drafts, accepted)


SMALL_CARD = Costs()


def first_reply(seed, right, costs=SMALL_CARD, noise=0.05, cold=0, stalls=0, slower=1):
    """The expected speed of an engine's first 300 tokens, over that of plain steps. The arguments
    after `costs` only spoil the timings that the payoff sees: `cold` is added to the first steps
    with drafts, and after 60 tokens all steps are `slower`."""
    payoff, chance = DraftPayoff(), random.Random(seed)
    tokens = 0
    expected = []
    while tokens < 300:
        chosen = None if payoff.is_resting else payoff.choose([head_offer(7)])
        drafts = [int(chance.random() < right) for _ in chosen.kinds] if chosen else []
        drawn = [1] * (1 + [*drafts, 0].index(0))
        cost = costs.of_step(len(drafts), len(drawn) - 1)
        took = cost * chance.lognormvariate(0, noise) * (slower if tokens > 60 else 1)
        took += 10 * (chance.random() < stalls)
        if chosen:
            payoff.record_guesses(chosen, drafts, drawn)
            took += cold
            cold *= 0.6
        payoff.record_step(chosen, took)
        tokens += len(drawn)
        expected.append(costs.expected(right, len(drafts)))
    return truediv(*map(sum, zip(*expected, strict=True)))


TIMINGS = [{}, {"noise": 0.3}, {"cold": 2}, {"stalls": 0.02}, {"slower": 1.4}]


@pytest.mark.parametrize("timings", TIMINGS, ids=str)
def test_bad_luck_and_bad_timings_do_not_silence_a_good_head(timings):
    speeds = [first_reply(seed, 0.72, **timings) for seed in range(20)]
    assert fmean(speeds) > 1.16  # two drafts in every step would give 1.23
    assert min(speeds) > 1.05


@pytest.mark.parametrize("timings", TIMINGS, ids=str)
def test_a_head_that_is_never_right_costs_even_the_first_reply_little(timings):
    assert fmean(first_reply(seed, 0, **timings) for seed in range(10)) > 0.98


@pytest.mark.parametrize(
    "costs", [Costs(0, 0.37), Costs(0, 0.37, 0.38), Costs(0.175, 0.35), Costs(0.3, 0.2)], ids=str
)
def test_a_first_reply_finds_about_the_best_number_of_a_heads_drafts(costs):
    """The first two are a small card's, where wrong drafts choose cached and unrelated experts."""
    best = max(truediv(*costs.expected(0.72, drafts)) for drafts in range(8))
    assert fmean(first_reply(seed, 0.72, costs) for seed in range(10)) > 0.96 * best


def test_each_drafts_memory_goes_back_on_its_own():
    payoff = DraftPayoff()
    plain_steps(payoff, 8)
    payoff.record_step(head_offer(5), 2)
    plain_steps(payoff, PAUSE_STEPS - 1)
    payoff.record_step(head_offer(2), 2)
    in_use = [payoff.most_in_use]
    for steps in (1, PAUSE_STEPS):
        plain_steps(payoff, steps)
        in_use.append(payoff.most_in_use)
    assert in_use == [5, 2, 0]


@pytest.mark.parametrize(
    ("chances", "costs", "winner"),
    [
        ({"head": 0.72, "lookup": 0.1}, {"head": 0.25, "lookup": 0.1}, "head"),
        ({"head": 0.72, "lookup": 0.95}, {"head": 0.25, "lookup": 0.1}, "lookup"),
        ({"head": 0.9, "lookup": 0.9}, {"head": 1.1, "lookup": 1.0}, None),
    ],
)
def test_the_choice_comes_near_the_best_fixed_one_and_follows_a_change(chances, costs, winner):
    payoff = DraftPayoff()
    simulate(payoff, {"head": 0, "lookup": 0}, {"head": 1.5, "lookup": 1.5})
    simulate(payoff, chances, costs)
    speed, chosen = simulate(payoff, chances, costs)
    assert chosen[winner] > 0.9 * STEPS
    assert speed > 0.94 * max(best_gain(chances[source], costs[source]) for source in chances)
