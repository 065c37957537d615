"""Drafts that are right a set share of the time, since random weights never are."""

import random

from moe_engine.protocol import MAX_DRAFTS
from moe_engine.scheduler.drafts.payoff import DraftPayoff, Offer


class Always(DraftPayoff):
    """Takes up to `count` drafts from one source, whatever they gain."""

    def __init__(self, source):
        super().__init__()
        self.source = source
        self.count = MAX_DRAFTS

    @property
    def most_in_use(self):
        return self.count

    def choose(self, offers):
        kinds = dict(offers)[self.source][: self.count]
        return Offer(self.source, kinds) if kinds else None

    def record_step(self, chosen, seconds):
        pass


def always_draft(rig, source):
    rig.scheduler._drafter.payoff = payoff = Always(source)
    return payoff


def script_head(rig, right, share, wrong=lambda token: token ^ 1):
    """The model's head still runs. `right(position)` is the token that will be drawn there, and
    `share()` the chance that a draft is that token, given that those before it were."""
    head, chance = rig.runner.draft, random.Random(0)

    def draft(sequence, token, count):
        head(sequence, token, count)
        first, drafts, on_track = len(sequence.tokens) + 1, [], True
        for position in range(first, first + count):
            on_track &= chance.random() < share()
            drafts.append(right(position) if on_track else wrong(right(position)))
        return drafts

    rig.runner.draft = draft


def script_drafts(rig, *script, **options):
    """Has every step take the drafts of `script_head`."""
    script_head(rig, *script, **options)
    return always_draft(rig, "head")
