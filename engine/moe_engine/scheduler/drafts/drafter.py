"""A decode step that takes guessed tokens too, and keeps those that it would have drawn."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from moe_engine.memory.arena import Arena, OutOfMemory
from moe_engine.memory.base import Block
from moe_engine.memory.room import Room
from moe_engine.protocol import DraftStats
from moe_engine.runner.batch import Feed
from moe_engine.runner.draft_memory import most_drafts
from moe_engine.runner.runner import Runner
from moe_engine.runner.sequences import Sequence
from moe_engine.sampling.sampler import NO_DRAW, NO_TOKEN, Draw
from moe_engine.scheduler.drafts.lookup import look_up
from moe_engine.scheduler.drafts.payoff import DraftPayoff, Offer, head_offer, lookup_offer
from moe_engine.scheduler.request import ActiveRequest


class DraftPlan(NamedTuple):
    chosen: Offer | None  # None for a plain step
    lookup: Offer  # which is scored in either case, since that costs nothing
    looked_up: list[int]


RESTING = DraftPlan(None, lookup_offer(0, 0), [])


class Drafter:
    """Drafts tokens from the conversation or with the model's head, and verifies them in one
    decode step.

    Each token is drawn from its own row as it would be without drafts, so they change no reply.
    Recurrent state cannot be rewound: the step leaves a copy of it ahead of each draft."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._copy_bytes = runner.arena.memory.rounded(runner.model.draft_state_bytes)
        self.payoff = DraftPayoff()
        self._copies: list[Block] = []
        self._drafted = 0
        self._accepted = 0
        self._fits = True

    @property
    def most(self) -> int:
        """How many tokens a step may draft."""
        spare = self._runner.arena.available_bytes + len(self._copies) * self._copy_bytes
        return most_drafts(self._runner.model, spare, self._copy_bytes)

    def plan(self, sequence: Sequence, active: ActiveRequest, room: Room) -> DraftPlan | None:
        """Chooses the next step's drafts, and takes their memory. None if it may have none."""
        if self.payoff.is_resting:
            return RESTING
        count = min(self.most, active.tokens_left - 1)
        if count < 1:
            return None
        match = look_up(active.tokens, count)
        lookup = lookup_offer(match.length, len(match.following))
        offers = [lookup, head_offer(count)] if self._runner.model.draft_head else [lookup]
        chosen = self.payoff.choose(offers)
        if chosen:
            self._fits = self._take_memory(sequence, len(chosen.kinds), room)
        elif self._copies:
            self.release_memory(keep=min(self.payoff.most_in_use, count))
        return DraftPlan(chosen if self._fits else None, lookup, match.following)

    def decode_with_drafts(
        self, sequence: Sequence, token: int, plan: DraftPlan, draw: Draw
    ) -> list[int]:
        """Decodes the token and the plan's drafts, which it returns for `verify`. `draw` is for
        the token after this one."""
        assert plan.chosen
        runner = self._runner
        start = len(sequence.tokens)
        count = len(plan.chosen.kinds)
        if plan.chosen.source == "head":
            drafts = runner.draft(sequence, token, count)
        else:
            drafts = plan.looked_up[:count]
        copies = self._copies[: len(drafts)]
        snapshots = {start + 1 + row: copy.address for row, copy in enumerate(copies)}
        likely = draw.with_likely_next(len(drafts))
        runner.decode([Feed(sequence, [token, *drafts], snapshots, likely_draws=likely)], [NO_DRAW])
        return drafts

    def verify(
        self, sequence: Sequence, active: ActiveRequest, drafts: list[int], draw: Draw
    ) -> None:
        """Draws tokens while they are the drafts. The sequence forgets the other drafts, even if
        this raises."""
        runner = self._runner
        row = 0
        try:
            for row in range(len(drafts) + 1):
                token = runner.draw(row, active.draw() if row else draw)
                active.accept(token, partial(runner.logits, row))
                if active.finished or [active.tokens[-1]] != drafts[row : row + 1]:
                    break
        finally:
            if row < len(drafts):
                del sequence.tokens[row - len(drafts) :]
                self._restore_state(sequence, row)
        self._drafted += len(drafts)
        self._accepted += row

    def learn(self, plan: DraftPlan, drafts: list[int], drawn: list[int], seconds: float) -> None:
        """Tells the payoff how a planned step went."""
        self.payoff.record_guesses(plan.lookup, plan.looked_up, drawn)
        if plan.chosen and plan.chosen.source == "head":
            guesses = [*drafts, NO_TOKEN]  # one that it failed to make is wrong
            self.payoff.record_guesses(plan.chosen, guesses, drawn)
        self.payoff.record_step(plan.chosen, seconds)

    def reclaim(self, device: Arena, nbytes: int) -> None:
        if device is self._runner.arena:
            self.release_memory()

    def release_memory(self, keep: int = 0) -> None:
        """Frees the copies of the state, which the next step with drafts takes again."""
        while len(self._copies) > keep:
            self._runner.arena.free(self._copies.pop())

    def stats(self) -> DraftStats | None:
        if self._runner.model.draft_tokens == 0:
            return None
        return DraftStats(
            tokens=self.most,
            paying=self._fits and self.most > 0 and self.payoff.most_in_use > 0,
            drafted=self._drafted,
            accepted=self._accepted,
        )

    def _take_memory(self, sequence: Sequence, count: int, room: Room) -> bool:
        """Takes the pages and the copies for this many drafts. False if there is no room."""
        runner = self._runner
        arena = runner.arena
        copies = max(count - len(self._copies), 0) if self._copy_bytes else 0
        lacking = runner.sequences.lacking_bytes(sequence, 1 + count) + copies * self._copy_bytes
        if lacking:
            room.make_room(arena, lacking, sparing=self)
        if lacking > max(arena.available_bytes, 0) and arena.withheld_bytes:
            return False  # other programs need the card more
        try:
            runner.sequences.grow(sequence, 1 + count)
            for _ in range(copies):
                self._copies.append(arena.allocate("drafts", self._copy_bytes))
        except OutOfMemory:
            return False
        return True

    def _restore_state(self, sequence: Sequence, row: int) -> None:
        """Swaps the sequence's state with the copy from after this row."""
        if self._copy_bytes:
            assert sequence.state
            arena = self._runner.arena
            right = arena.reassign(self._copies[row], "state")
            self._copies[row] = arena.reassign(sequence.state, "drafts")
            sequence.state = right
