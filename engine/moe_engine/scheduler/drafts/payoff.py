"""Chooses the source and the number of a step's drafts, by how often each kind of guess has been
right and by what its steps have cost."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from moe_engine.protocol import MAX_DRAFTS
from moe_engine.scheduler.drafts.lookup import LONGEST_MATCH

Source = Literal["head", "lookup"]

# What is assumed without evidence: a guess's chance, if those before it are right, and a draft's
# cost as a share of a plain step. Lookups go by the match's length: 1, 2-3, 4-7, 8-15, 16.
ASSUMED_CHANCES: dict[Source, tuple[float, ...]] = {
    "head": (0.75,) * MAX_DRAFTS,
    "lookup": (0.1, 0.25, 0.5, 0.7, 0.85),
}
ASSUMED_COSTS: dict[Source, float] = {"head": 0.3, "lookup": 0.2}
FIXED_COST = 0.5  # in drafts; a step with any pays it, as measured on a card
# The weights of those assumptions, in observations
CHANCE_WEIGHTS: dict[Source, float] = {"head": 5, "lookup": 2}
COST_WEIGHT = 2
OBSERVATIONS_KEPT = 48
# Evidence halves in this many steps, so a source that lost is tried again now and then.
HALF_LIFE_STEPS = 512
LEAST_GAIN = 1.05
MOST_COST = 2.0  # for a draft; more is a stall
PLAIN_STEP_EVERY = 32  # steps, since drafts are costed against those
PLAIN_STEPS_KEPT = 8
PAUSE_STEPS = 64  # without use, after which a draft's memory goes back to the experts
# Weighing the offers costs a step about 1%, so after a dry spell only some steps do.
DRY_STEPS = 24
DRY_LOOK_EVERY = 4


class Offer(NamedTuple):
    """Drafts that a source could give. A guess's kind indexes its source's chances."""

    source: Source
    kinds: tuple[int, ...]


def head_offer(count: int) -> Offer:
    return Offer("head", tuple(range(count)))


def lookup_offer(match_length: int, count: int) -> Offer:
    """Each right guess makes the match one longer."""
    lengths = (min(match_length + right, LONGEST_MATCH) for right in range(count))
    return Offer("lookup", tuple(length.bit_length() - 1 for length in lengths))


@dataclass
class _Estimate:
    """A mean of recent observations, which returns to `assumed` while there are none."""

    assumed: float
    assumed_weight: float
    total: float = 0.0
    weight: float = 0.0
    observed_at: int = 0

    def value(self, step: int) -> float:
        kept = self._kept(step)
        total = kept * self.total + self.assumed_weight * self.assumed
        return total / (kept * self.weight + self.assumed_weight)

    def hopeful(self, step: int) -> float:
        """A chance, and its standard error on top."""
        chance = self.value(step)
        weight = self._kept(step) * self.weight + self.assumed_weight
        return min(chance + math.sqrt(chance * (1 - chance) / weight), 1)

    def observe(self, value: float, step: int) -> None:
        kept = self._kept(step) * (1 - 1 / OBSERVATIONS_KEPT)
        self.total = kept * self.total + value
        self.weight = kept * self.weight + 1
        self.observed_at = step

    def _kept(self, step: int) -> float:
        return float(0.5 ** ((step - self.observed_at) / HALF_LIFE_STEPS))


class DraftPayoff:
    def __init__(self) -> None:
        self._chances = {
            source: [_Estimate(chance, CHANCE_WEIGHTS[source]) for chance in chances]
            for source, chances in ASSUMED_CHANCES.items()
        }
        self._costs = {
            source: _Estimate(cost, COST_WEIGHT) for source, cost in ASSUMED_COSTS.items()
        }
        self._plain_seconds: deque[float] = deque(maxlen=PLAIN_STEPS_KEPT)
        self._step = 0
        self._plain_at = 0
        self._drafted_at = [0] * MAX_DRAFTS  # when a step last had a first draft, a second, ...
        self._shapes_run: set[tuple[Source, int]] = set()

    @property
    def most_in_use(self) -> int:
        """The most drafts that a recent step has taken."""
        return sum(self._step - step <= PAUSE_STEPS for step in self._drafted_at)

    @property
    def is_resting(self) -> bool:
        """Whether the next step should be a plain one, without a look at any offer."""
        dry = self._step - self._drafted_at[0]
        return dry > DRY_STEPS and dry % DRY_LOOK_EVERY > 0

    def choose(self, offers: Sequence[Offer]) -> Offer | None:
        """The start of an offer that gives the most tokens a second, or None for a plain step."""
        if self._step < PLAIN_STEPS_KEPT or self._step - self._plain_at >= PLAIN_STEP_EVERY:
            return None
        best = None
        best_gain = LEAST_GAIN
        for source, kinds in offers:
            cost = max(self._costs[source].value(self._step), 0)
            all_right = 1.0
            tokens = 1.0
            gain = 1.0
            for count, kind in enumerate(kinds, 1):
                all_right *= self._chance(source, kind)
                tokens += all_right
                if all_right <= cost * gain:  # this draft lowers the gain, and so would later ones
                    break
                gain = tokens / (1 + (FIXED_COST + count) * cost)
                if gain > best_gain:
                    best = Offer(source, kinds[:count])
                    best_gain = gain
        return best

    def record_guesses(self, offer: Offer, guesses: Sequence[int], drawn: Sequence[int]) -> None:
        """Compares an offer's guesses with the step's tokens, whether it was chosen or not."""
        for kind, guess, token in zip(offer.kinds, guesses, drawn, strict=False):
            self._chances[offer.source][kind].observe(guess == token, self._step)
            if guess != token:
                break

    def record_step(self, chosen: Offer | None, seconds: float) -> None:
        self._step += 1
        if chosen is None:
            self._plain_seconds.append(seconds)
            self._plain_at = self._step
            return
        count = len(chosen.kinds)
        self._drafted_at[:count] = [self._step] * count
        if (chosen.source, count) in self._shapes_run:  # the first captures a graph
            plain = fmean(sorted(self._plain_seconds)[:-1])  # the slowest may have been a stall
            cost = (seconds / plain - 1) / (FIXED_COST + count)
            self._costs[chosen.source].observe(min(cost, MOST_COST), self._step)
        self._shapes_run.add((chosen.source, count))

    def _chance(self, source: Source, kind: int) -> float:
        """A head is scored only while it drafts, so it gets the benefit of the doubt if it has
        more often been right than wrong. No later guess beats its first."""
        chance = self._chances[source][kind].value(self._step)
        if source == "lookup":
            return chance
        first = self._chances[source][0]
        if kind:
            return min(chance, first.value(self._step))
        return first.hopeful(self._step) if first.total > first.weight / 2 else chance
