"""A request's two states in the scheduler: waiting in line, and running with memory of its own."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass

from moe_engine.checkpoints.cache import Lease
from moe_engine.protocol import Generate
from moe_engine.runner.runner import Runner
from moe_engine.scheduler import policy
from moe_engine.scheduler.prompt_images import PromptImages
from moe_engine.scheduler.request import ActiveRequest


@dataclass(eq=False)
class Waiting:
    request: Generate
    since: float
    active: ActiveRequest | None = None  # from its first attempt to start

    @property
    def length(self) -> int:
        """Its tokens: the prompt, and the reply so far if it was preempted."""
        return len(self.active.tokens if self.active else self.request.prompt)

    def standing(self, now: float) -> policy.Waiter:
        preempted = self.active is not None and self.active.started
        return policy.Waiter(self.request.owner, now - self.since, preempted)


@dataclass(eq=False)
class PausedChunk:
    """A prefill chunk that has stopped between two of its parts, and holds its memory."""

    rest: Generator[None, None, None]  # runs to its next pause; closing it gives the chunk up
    end: int  # the length that it brings the sequence to
    is_urgent: bool = False  # others need its memory, so it runs to its end


@dataclass(eq=False)
class Running:
    active: ActiveRequest
    lease: Lease
    images: PromptImages
    snapshot_positions: list[int]  # those that it has yet to reach, ascending
    state_valid: bool = True  # False while a step is under way, and if that failed
    paused: PausedChunk | None = None
    awaits_scratch: bool = False  # its next chunk does not fit beside the paused ones
    prefilled_at: float = 0  # when its last prefill chunk ended or paused
    decoded_at: float = 0  # when its last decode step began
    decoding_since: float | None = None  # its first decode step in this lease
    resumed_at: float | None = None  # when it got its memory back, if it had been preempted
    dropped: bool = False  # its session is, so it leaves no checkpoint

    @classmethod
    def of(
        cls, active: ActiveRequest, lease: Lease, images: PromptImages, runner: Runner
    ) -> Running:
        request = active.request
        asked = request.snapshots if request.cached else ()
        running = cls(active, lease, images, [])
        cut = runner.cut_tokens if running.needs_prefill(runner) else 1
        positions = policy.snapshot_positions(asked, running.done, len(request.prompt), cut)
        running.snapshot_positions = positions
        return running

    def needs_prefill(self, runner: Runner) -> bool:
        if self.done < self.images.end:  # decode steps take only tokens
            return True
        return policy.needs_prefill(self.left, runner.prefill_by_decode_tokens, self.active.scoring)

    def standing(self, now: float) -> policy.Resident:
        since = now if self.decoding_since is None else self.decoding_since
        resume_seconds = 0 if self.resumed_at is None else since - self.resumed_at
        return policy.Resident(self.lease.owner, now - since, resume_seconds)

    def is_about_to_serve(self, request: Generate) -> bool:
        """Whether its paused chunk will leave a checkpoint that this request can start from, and
        that is worth the wait."""
        own = self.active.request
        if not self.paused or own.owner.scope != request.owner.scope:
            return False
        lengths = [*self.lease.snapshots, *([self.paused.end] if self.active.finished else [])]
        least = self.done + policy.AWAITED_SHARE * (self.paused.end - self.done)
        shared = min((length for length in lengths if length >= least), default=0)
        return 0 < shared < len(request.prompt) and request.prompt[:shared] == own.prompt[:shared]

    @property
    def is_over(self) -> bool:
        """Whether it has finished, and has no chunk under way that a retry could use."""
        return self.active.finished and (not self.paused or self.is_in_vain)

    @property
    def is_in_vain(self) -> bool:
        """Whether it has finished, and more prefill would leave no checkpoint."""
        return self.active.finished and (self.dropped or not self.is_worth_keeping)

    @property
    def is_worth_keeping(self) -> bool:
        """Whether its end should become a checkpoint. The next keystroke changes the prompt soon
        after the last snapshot, and recurrent state cannot go back there."""
        request = self.active.request
        is_past_cursor = self.lease.has_state and not self.snapshot_positions
        return request.cached and not (request.owner.disposable and is_past_cursor)

    @property
    def length(self) -> int:
        """Its tokens: the prompt, and the reply so far."""
        return len(self.active.tokens)

    @property
    def done(self) -> int:
        """Those of its tokens that are in the KV cache."""
        return len(self.lease.sequence.tokens)

    @property
    def left(self) -> int:
        return self.length - self.done
