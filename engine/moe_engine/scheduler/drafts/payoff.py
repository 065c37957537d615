"""Chooses the source and the number of a step's drafts, by how often each kind of guess has been
right and by what its steps have cost."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import Literal, NamedTuple

from moe_engine.protocol import MAX_DRAFTS
from moe_engine.scheduler.drafts.estimate import Estimate
from moe_engine.scheduler.drafts.lookup import LONGEST_MATCH

Source = Literal["head", "lookup"]

# What is assumed without evidence: a guess's chance, if those before it are right, and a draft's
# cost as a share of a plain step. Lookups go by the match's length: 1, 2-3, 4-7, 8-15, 16.
ASSUMED_CHANCES: dict[Source, tuple[float, ...]] = {
    "head": (0.75,) * MAX_DRAFTS,
    "lookup": (0.1, 0.25, 0.5, 0.7, 0.85),
}
ASSUMED_COSTS: dict[Source, float] = {"head": 0.4, "lookup": 0.2}
FIXED_COSTS: dict[Source, float] = {"head": 0.1, "lookup": 0.5}  # in drafts; a step with any pays
# The weights of those assumptions, in observations
CHANCE_WEIGHTS: dict[Source, float] = {"head": 5, "lookup": 2}
LATER_GUESS_WEIGHT = 16  # of assuming that a head's guess is as good as the one before it
COST_WEIGHT = 2
COUNT_WEIGHT = 8  # of assuming that a head's draft costs the same, however many a step has
NEIGHBOUR_TRIES = 8  # of one draft fewer, and one more, than seems best
# A source that seems not to pay is still tried while it would, were its estimates wrong by this
# many standard errors. Otherwise a few unlucky or slow first steps would silence it.
DOUBT = 2.0
CHANCE_VARIANCE = 0.2  # of one observation, as assumed at first
COST_VARIANCE = 0.02
LEAST_TRIES = 4  # of a head that is never right
LEAST_GAIN = 1.05
MOST_COST = 2.0  # for a draft; more is a stall
STALL = 3.0  # times the median of the plain steps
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


class DraftPayoff:
    def __init__(self) -> None:
        self._chances = {
            source: [Estimate(chance, CHANCE_WEIGHTS[source]) for chance in chances]
            for source, chances in ASSUMED_CHANCES.items()
        }
        self._costs = {
            source: Estimate(cost, COST_WEIGHT) for source, cost in ASSUMED_COSTS.items()
        }
        # By the step's drafts. A head's later ones are often wrong, which may bring more misses.
        self._head_costs = {
            count: Estimate(ASSUMED_COSTS["head"], COUNT_WEIGHT)
            for count in range(1, MAX_DRAFTS + 1)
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
        for offer in offers:
            for count, gain in enumerate(self._gains(offer), 1):
                if gain > best_gain:
                    best = offer, count
                    best_gain = gain
        return self._at_or_beside(*best) if best else self._trial(offers)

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
            longest = STALL * median(self._plain_seconds)
            plain = fmean([each for each in self._plain_seconds if each <= longest])
            cost = min((seconds / plain - 1) / (FIXED_COSTS[chosen.source] + count), MOST_COST)
            self._costs[chosen.source].observe(cost, self._step)
            if chosen.source == "head":
                self._head_costs[count].observe(cost, self._step)
        self._shapes_run.add((chosen.source, count))

    def _gains(self, offer: Offer) -> Iterator[float]:
        """Over a plain step, with the offer's first draft, its first two, ..."""
        source = offer.source
        cost = usual = self._costs[source].value(self._step)
        all_right = 1.0
        tokens = 1.0
        for count, chance in enumerate(self._chances_of(*offer), 1):
            all_right *= chance
            if all_right <= usual / 2:  # this draft lowers the gain, and so would later ones
                return
            tokens += all_right
            if source == "head":
                cost = self._head_costs[count].value_assuming(usual, COUNT_WEIGHT, self._step)
            yield tokens / (1 + (FIXED_COSTS[source] + count) * max(cost, 0))

    def _at_or_beside(self, offer: Offer, count: int) -> Offer:
        """This many drafts. A head takes one fewer or more while that cost is little known."""
        if offer.source == "head":
            tries = min(self._head_costs[count].observations(self._step) / 2 - 1, NEIGHBOUR_TRIES)
            beside = (other for other in (count - 1, count + 1) if 1 <= other <= len(offer.kinds))
            untried = (n for n in beside if self._head_costs[n].observations(self._step) < tries)
            count = next(untried, count)
        return Offer(offer.source, offer.kinds[:count])

    def _trial(self, offers: Sequence[Offer]) -> Offer | None:
        """One draft from a source that has yet to show that it does not pay. Trials take turns with
        plain steps, since it may be their time that is out of date."""
        if self._plain_at < self._step:
            return None
        for source, kinds in offers:
            if kinds and self._may_pay(source, kinds[0]):
                return Offer(source, kinds[:1])
        return None

    def _may_pay(self, source: Source, kind: int) -> bool:
        step = self._step
        chance = self._chances[source][kind]
        if chance.total < 0.5:  # it has not been right of late
            return source == "head" and chance.observations(step) < LEAST_TRIES
        cost = self._costs[source]
        per_cost = LEAST_GAIN * (FIXED_COSTS[source] + 1)
        lacking_tokens = LEAST_GAIN + per_cost * cost.value(step) - (1 + chance.value(step))
        cost_error = per_cost * cost.error(step, COST_VARIANCE)
        # A lookup is scored in plain steps too, so a trial would tell no more about its chance.
        chance_error = chance.error(step, CHANCE_VARIANCE) if source == "head" else 0
        return lacking_tokens < DOUBT * math.hypot(chance_error, cost_error)

    def _chances_of(self, source: Source, kinds: tuple[int, ...]) -> Iterator[float]:
        """Of each guess, if those before it are right. A head's never get better."""
        chance = 1.0
        for kind in kinds:
            estimate = self._chances[source][kind]
            if source == "head" and kind:
                later = estimate.value_assuming(chance, LATER_GUESS_WEIGHT, self._step)
                chance = min(chance, later)
            else:
                chance = estimate.value(self._step)
            yield chance
