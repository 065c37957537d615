"""Moves requests between the waiting line and the running set, as `policy` decides."""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable

import msgspec

from moe_engine.backends.loader import Engine
from moe_engine.checkpoints.cache import PromptCache
from moe_engine.errors import UserError
from moe_engine.memory.arena import OutOfMemory, Refused
from moe_engine.memory.room import Room
from moe_engine.protocol import MAX_RUNNING, Finished, FinishReason, Generate, Pixels, Send
from moe_engine.runner.memory_plan import SMALLEST_CHUNK, chunk_scratch_bytes, grammar_bytes
from moe_engine.runner.sequences import pages_for
from moe_engine.sampling.constraints import ConstraintsFactory
from moe_engine.scheduler import policy
from moe_engine.scheduler.grammar_ram import GrammarRam
from moe_engine.scheduler.prompt_images import PromptImages, check_images, name_image_tokens
from moe_engine.scheduler.refusals import Refusals
from moe_engine.scheduler.request import ActiveRequest, check_request
from moe_engine.scheduler.states import PausedChunk, Running, Waiting


class Admission:
    """Owns every request from its arrival to its end. `on_release` is called when one stops
    running, before its memory is given up.

    `add`, `add_pixels`, `cancel` and `drop` move no memory, so they may be called inside a step.
    """

    def __init__(
        self,
        engine: Engine,
        cache: PromptCache,
        room: Room,
        constraints: ConstraintsFactory,
        send: Send,
        on_release: Callable[[], None],
    ) -> None:
        self.waiting: list[Waiting] = []  # the preempted first, then by arrival
        self.running: list[Running] = []  # the oldest first
        self.preemptions = 0
        self.refusals = Refusals()
        self._engine = engine
        self._runner = engine.runner
        self._cache = cache
        self._room = room
        self._constraints = constraints
        self._send = send
        self._on_release = on_release
        self._grammar_ram = GrammarRam(engine.ram, room, grammar_bytes(engine.runner.model))
        self._review_at = 0.0
        self._no_room_in: object = None  # the last `_situation` in which nobody else fitted

    @property
    def paused_chunks(self) -> list[PausedChunk]:
        return [running.paused for running in self.running if running.paused]

    def add(self, request: Generate) -> None:
        request = msgspec.structs.replace(request, prompt=array("i", request.prompt))
        self.waiting.append(Waiting(request, time.perf_counter()))

    def add_pixels(self, pixels: Pixels) -> None:
        for running in self.running:
            if running.active.request.id == pixels.id:
                running.images.receive(pixels)

    def cancel(self, chosen: Callable[[Generate], bool]) -> None:
        for running in self.running:
            if chosen(running.active.request):
                running.active.finish("cancelled")
        for waiting in [waiting for waiting in self.waiting if chosen(waiting.request)]:
            self._end_waiting(waiting, "cancelled")

    def drop(self, session: str | None) -> None:
        """Cancels a session's requests, or with None all, and keeps no checkpoint of them."""
        self.cancel(lambda request: session in (None, request.owner.session))
        for running in self.running:
            if session in (None, running.lease.owner.session):
                running.dropped = True

    def admit(self) -> None:
        """Starts the waiting requests that fit, and then one that has waited too long."""
        if self.seconds_until_retry():
            return
        while self._admit_next():
            pass
        self._admit_overdue()

    def seconds_until_retry(self) -> float:
        """How long the line stands still, because other programs have filled the card."""
        return 0 if self.running else self.refusals.seconds_until_retry(time.perf_counter())

    def retire(self) -> None:
        """Gives up the memory of the requests that have finished."""
        for running in [running for running in self.running if running.is_over]:
            self._release(running)

    def release_unused_grammars(self) -> None:
        if self._grammar_ram.can_shrink:
            self._grammar_ram.shrink_to(self._live_grammars())

    def preempt_after(self, error: OutOfMemory) -> None:
        """Preempts the youngest request, and any whose state the failed step left undefined.
        Paused chunks end first instead, since their scratch will then be free."""
        if paused := self.paused_chunks:
            for chunk in paused:
                chunk.is_urgent = True
            for running in [r for r in self.running if not r.paused and not r.state_valid]:
                self._preempt(running)
            return
        alone = len(self.running) == 1
        youngest = self.running[-1]
        leaving = [r for r in reversed(self.running) if r is youngest or not r.state_valid]
        preempted = [waiting for running in leaving if (waiting := self._preempt(running))]
        if self.running:
            self._no_room_in = self._situation()
        elif preempted and (alone or len(preempted) > 1):
            self._retry_or_refuse(preempted[-1], error)

    def close(self) -> None:
        """Makes checkpoints of the requests in flight."""
        for running in list(self.running):
            self._release(running)
        for waiting in self.waiting:
            self._cache.abandon(waiting.request.id)

    def _admit_next(self) -> bool:
        """Starts the next in line if a place is free. Preempted requests go before new ones."""
        if not self.waiting or len(self.running) >= MAX_RUNNING:
            return False
        if self._situation() == self._no_room_in or self._awaits_first_chunk():
            return False
        ready = [waiting for waiting in self.waiting if not self._gains_by_waiting(waiting)]
        if not ready:
            return False
        line = [waiting for waiting in ready if waiting.active] or ready
        owners = [running.lease.owner for running in self.running]
        chosen = line[policy.next_in_line([waiting.request.owner for waiting in line], owners)]
        if policy.fits(self._bytes_for(chosen.length), self._held_bytes(), self._sequence_room()):
            return self._start(chosen)
        self._no_room_in = self._situation()
        return False

    def _admit_overdue(self) -> None:
        """Starts one request that has waited too long, beside the others or in place of some."""
        now = time.perf_counter()
        if not self.waiting or now < self._review_at or self._awaits_first_chunk():
            return
        self._review_at = now + policy.REVIEW_SECONDS
        waiters = [waiting.standing(now) for waiting in self.waiting]
        residents = [running.standing(now) for running in self.running]
        preempted = sum(1 for waiter in waiters if waiter.preempted)
        held = self._held_bytes()
        room = self._sequence_room()
        for index in policy.overdue(waiters, [resident.owner for resident in residents]):
            waiting = self.waiting[index]
            if self._gains_by_waiting(waiting):
                continue
            victims = list(policy.victims(waiters[index], residents, preempted))
            victims = [victim for victim in victims if not self.running[victim].paused]
            leaving = policy.enough_to_fit(self._bytes_for(waiting.length), held, victims, room)
            if leaving is not None:
                for running in [self.running[victim] for victim in leaving]:
                    self._preempt(running)
                self._start(waiting)
                return

    def _situation(self) -> object:
        """Who runs, who waits, and within what limits. While that stays the same, a request that
        found no room would find none again, and one just preempted would only be so again."""
        return (
            [running.active.request.id for running in self.running],
            [waiting.request.id for waiting in self.waiting],
            len(self.paused_chunks),
            self._runner.arena.usable_bytes,
            self._engine.ram.limit,
        )

    def _awaits_first_chunk(self) -> bool:
        """Whether the newest request has yet to begin its prefill. Others wait to see whether its
        first chunk holds their system prompt too."""
        if not self.running:
            return False
        newest = self.running[-1]
        return not newest.prefilled_at and newest.needs_prefill(self._runner)

    def _gains_by_waiting(self, waiting: Waiting) -> bool:
        return any(running.is_about_to_serve(waiting.request) for running in self.running)

    def _bytes_for(self, length: int) -> int:
        """What a request of this many tokens is counted as taking, with room to grow."""
        return self._runner.sequences.bytes_for(pages_for(length + policy.GROWTH_TOKENS))

    def _held_bytes(self) -> list[int]:
        return [self._bytes_for(running.length) for running in self.running]

    def _sequence_room(self) -> int:
        """What all sequences together may take, leaving scratch for the smallest chunk."""
        runner = self._runner
        return runner.capacity_bytes - chunk_scratch_bytes(
            runner.model, runner.pacing, SMALLEST_CHUNK
        )

    def _start(self, waiting: Waiting) -> bool:
        """Makes it run from its longest checkpoint, or refuses it. False if memory ran out."""
        start = time.perf_counter()
        self._room.make_room(self._runner.arena)
        try:
            active = waiting.active = waiting.active or self._activate(waiting.request)
            lease = self._cache.open(active.request.owner, active.reusable, active.request.id)
        except UserError as error:
            self._end_waiting(waiting, "error", str(error))
            return True
        except OutOfMemory as error:
            if self.running:
                self._no_room_in = self._situation()
            else:
                self._retry_or_refuse(waiting, error)
            return False
        images = PromptImages(active.request, self._engine.ram, self._send)
        lease.sequence.images = images.spans
        running = Running.of(active, lease, images, self._engine.runner)
        self.waiting.remove(waiting)
        self.running.append(running)
        if active.started:
            running.resumed_at = start
        active.begin(running.done, start)
        return True

    def _activate(self, request: Generate) -> ActiveRequest:
        context = self._engine.context
        check_request(request, self._runner.model.vocab, context)
        encoder = self._engine.image_encoder
        check_images(request, encoder)
        if request.grammar:
            self._grammar_ram.reserve(self._live_grammars() + 1)
        active = ActiveRequest(request, self._constraints.create(request), context, self._send)
        if encoder:
            name_image_tokens(active.tokens, request.images, encoder.identity)
        return active

    def _live_grammars(self) -> int:
        requests = [waiting.active for waiting in self.waiting]
        requests += [running.active for running in self.running]
        return sum(1 for active in requests if active and active.request.grammar)

    def _preempt(self, running: Running) -> Waiting | None:
        """Puts it at the head of the line, unless it has finished. It will go on from a
        checkpoint, which can leave the device meanwhile."""
        active = running.active
        self._release(running, goes_on=not active.finished)
        if active.finished:
            return None
        self.waiting.insert(0, Waiting(active.request, time.perf_counter(), active))
        self.preemptions += 1
        return self.waiting[0]

    def _retry_or_refuse(self, waiting: Waiting, error: OutOfMemory) -> None:
        """Handles a request that ran out of memory alone. It gets one more try, in emptied memory,
        since pages may only have been scattered. For other programs' memory it waits a while."""
        active = waiting.active
        if isinstance(error, Refused):
            self._room.make_room(self._runner.arena)
            if not self.refusals.note(time.perf_counter()):
                detail = f"{error}; close other programs that use the card, and try again"
                self._end_waiting(waiting, "error", detail, our_fault=True)
        elif waiting.request.owner.disposable:
            remedy = "a completion takes none from conversations, so send less or raise the limit"
            self._end_waiting(waiting, "error", f"{error}; {remedy}")
        elif active and not active.starved:
            active.starved = True
            device = self._runner.arena
            self._room.make_room(device, device.limit)
        else:
            remedy = "shorten the prompt, or raise the limit or free that memory"
            self._end_waiting(waiting, "error", f"{error}; {remedy}")

    def _end_waiting(
        self, waiting: Waiting, reason: FinishReason, detail: str = "", our_fault: bool = False
    ) -> None:
        self.waiting.remove(waiting)
        self._cache.abandon(waiting.request.id)
        refused = reason == "error" and not our_fault
        if waiting.active:
            waiting.active.finish(reason, detail, refused)
        else:
            self._send(
                Finished(id=waiting.request.id, reason=reason, detail=detail, refused=refused)
            )

    def _release(self, running: Running, goes_on: bool = False) -> None:
        self.running.remove(running)
        if running.paused:
            running.paused.rest.close()
        running.images.release(running.images.end)
        self._on_release()
        keep = running.state_valid and not running.dropped
        if keep and goes_on:
            self._cache.suspend(running.lease, running.active.request.id)
        else:
            self._cache.close(running.lease, keep and running.is_worth_keeping)
