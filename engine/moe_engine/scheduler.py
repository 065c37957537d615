"""Runs several requests at once, each from the longest checkpoint that its prompt begins with."""

from __future__ import annotations

import time
from collections.abc import Callable

import msgspec

from moe_engine import _native
from moe_engine.admission import MAX_RUNNING, next_in_line
from moe_engine.checkpoints.cache import PromptCache
from moe_engine.checkpoints.report import holdings, prompt_stats
from moe_engine.checkpoints.saver import Saver
from moe_engine.disk import explain_read_error
from moe_engine.errors import UserError
from moe_engine.generation import Generation, check_request
from moe_engine.loader import Engine
from moe_engine.memory.arena import OutOfMemory
from moe_engine.planner import SMALLEST_PASS, grammar_bytes, pass_scratch_bytes
from moe_engine.protocol import (
    Cancel,
    Command,
    Configure,
    Configured,
    Drop,
    Finished,
    Generate,
    GetHoldings,
    GetStats,
    Send,
    Stats,
    Trace,
)
from moe_engine.sequences import pages_for
from moe_engine.steering import SteeringFactory
from moe_engine.stepper import Running, Stepper
from moe_engine.tuner import Tuner

DECODE_SHARE = 0.5  # after a pass, others decode for this part of the time that it took
GROWTH_TOKENS = 256  # a request joins others only if all of them have room for this many more


class Scheduler:
    """`poll` passes waiting commands to `handle`, so that a long pass still answers them. For
    that reason `handle` leaves sequences and checkpoints to `work`."""

    def __init__(
        self,
        engine: Engine,
        cache: PromptCache,
        steering: SteeringFactory,
        send: Send,
        poll: Callable[[], None],
    ) -> None:
        self._engine, self._runner, self._cache = engine, engine.runner, cache
        self._steering, self._send = steering, send
        self._stepper, self._saver = Stepper(engine.runner, cache, poll), Saver(cache)
        self._room = engine.runner.arena.available_bytes  # for sequences and prompt scratch
        self._queue: list[Generate] = []
        self._parked: list[Generation] = []  # they go on before the queue does
        self._running: list[Running] = []  # the oldest first
        self._drops: list[Drop] = []
        self._tuner, self._changes = Tuner(engine, cache), list[Configure]()
        self._full = False  # nobody else fits until something changes
        self._decode_credit = 0.0  # seconds of steps before the next pass
        self._warming = True
        self._parkings = 0
        self.read_failure = ""  # the model's file has failed a request

    def seconds_until_work(self) -> float:
        busy = self._running or self._parked or self._queue or self._drops or self._warming
        return 0 if busy or self._changes else self._saver.seconds_until_work()

    def handle(self, command: Command) -> None:
        if isinstance(command, Generate):
            self._queue.append(command)
            self._full = False
        elif isinstance(command, Cancel):
            self._cancel(lambda request: request.id == command.id)
        elif isinstance(command, Drop):
            self._drop_requests(command.session)
            self._drops.append(command)
        elif isinstance(command, Configure):
            self._changes.append(command)
        elif isinstance(command, Trace):
            self._send(self._runner.experts.tracer.collect(command))
        elif isinstance(command, GetStats):
            self._send(self._stats())
        elif isinstance(command, GetHoldings):
            self._send(holdings(self._cache, command.id))

    def work(self) -> None:
        """Does one pass, one step, or a little saving and warming."""
        self._retire()
        while self._drops:
            self._cache.drop((drop := self._drops.pop(0)).session)
            self._send(holdings(self._cache, drop.id))
            self._warming = True
        while self._changes:
            self._configure(self._changes.pop(0))
        while self._admit():
            pass
        self._saver.work(idle=not self._running)
        if self._running:
            self._advance()
            self._retire()
        elif self._warming:
            self._warm()

    def warm_again(self) -> None:
        self._warming = True

    def close(self) -> None:
        """Keeps what the requests in flight have read, and saves it."""
        for running in list(self._running):
            self._release(running)
        for drop in self._drops:
            self._cache.drop(drop.session)
        self._runner.experts.save_learned(stopping=True)
        self._saver.close()

    def _configure(self, change: Configure) -> None:
        self._stepper.drafter.rest()
        active, arena = [running.generation for running in self._running], self._runner.arena
        accepted = self._queue + [generation.request for generation in active + self._parked]
        before, notes, refusal = arena.limit, [], ""
        try:
            notes = self._tuner.apply(change, accepted, [len(g.tokens) for g in active])
        except UserError as error:
            refusal = str(error)
        self._room += arena.limit - before
        self._full, self._warming = False, True
        context = self._engine.context
        self._send(Configured(id=change.id, context=context, notes=notes, refusal=refusal))

    def _admit(self) -> bool:
        """A newcomer waits for the last one's first pass, which may hold their system prompt."""
        waiting = self._parked or self._queue
        if not waiting or self._full or len(self._running) >= MAX_RUNNING:
            return False
        newest = self._running[-1] if self._running else None
        if newest and not newest.read_at and self._stepper.needs_pass(newest):
            return False
        if not self._parked:
            owners = [running.lease.owner for running in self._running]
            index = next_in_line([request.owner for request in self._queue], owners)
            if not self._fits(len(self._queue[index].prompt)):
                return False
            self._prepare(self._queue.pop(index))
        elif not self._fits(len(self._parked[0].tokens)):
            return False
        return not self._parked or self._start(self._parked[0])

    def _fits(self, tokens: int) -> bool:
        runner = self._runner
        lengths = [tokens, *(len(running.generation.tokens) for running in self._running)]
        need = sum(runner.sequences.bytes_for(pages_for(n + GROWTH_TOKENS)) for n in lengths)
        need += pass_scratch_bytes(runner.model, runner.pacing, SMALLEST_PASS)
        self._full = bool(self._running) and need > self._room
        return not self._full

    def _prepare(self, request: Generate) -> None:
        engine, residents = self._engine, self._cache.residents
        try:
            check_request(request, self._runner.model.vocab, engine.context)
            if request.grammar and "grammars" not in engine.ram.use:
                nbytes = grammar_bytes(self._runner.model)
                self._stepper.drafter.rest()
                self._runner.ops.scratch.trim()
                residents.reclaim(residents.ram, nbytes)
                engine.ram.reserve("grammars", nbytes)
                self._room -= 0 if engine.vram else nbytes
            steering = self._steering.create(request)
        except OutOfMemory as error:
            if not self._running:
                return self._send(Finished(id=request.id, reason="error", detail=str(error)))
            self._queue.insert(0, request)
            self._full = True
        except UserError as error:
            self._send(Finished(id=request.id, reason="error", detail=str(error)))
        else:
            self._parked.append(Generation(request, steering, engine.context, self._send))

    def _start(self, generation: Generation) -> bool:
        start = time.perf_counter()
        self._stepper.drafter.rest()
        self._runner.ops.scratch.trim()
        try:
            lease = self._cache.open(generation.request.owner, generation.reusable)
        except OutOfMemory as error:
            self._full = bool(self._running)
            if not self._running:
                self._parked.remove(generation)
                self._starve(generation, error)
            return False
        self._parked.remove(generation)
        self._running.append(running := Running.of(generation, lease))
        generation.begin(running.done, start)
        return True

    def _advance(self) -> None:
        stepper = self._stepper
        readers = [running for running in self._running if stepper.needs_pass(running)]
        batch = [running for running in self._running if running not in readers]
        start = time.perf_counter()
        try:
            if batch and (not readers or self._decode_credit > 0):
                stepper.step(batch, alone=len(self._running) == 1)
                self._decode_credit -= time.perf_counter() - start
            else:
                batch = [min(readers, key=lambda running: running.read_at)]
                stepper.read(batch[0], alone=len(self._running) == 1 and not self._queue)
                batch[0].read_at = time.perf_counter()
                self._decode_credit = DECODE_SHARE * (batch[0].read_at - start)
        except OutOfMemory as error:
            self._make_way(error)
        except (UserError, _native.ReadError) as error:
            why = str(error)
            if isinstance(error, _native.ReadError):
                why = self.read_failure = explain_read_error(self._runner.model.file.path, error)
            for running in batch:
                running.generation.finish("error", why)

    def _make_way(self, error: OutOfMemory) -> None:
        """The youngest request is parked: its checkpoint can leave the device, and it goes on from
        there. So does any request whose state was left undefined, from an earlier checkpoint."""
        alone, youngest = len(self._running) == 1, self._running[-1]
        for running in [r for r in self._running if r is youngest or not r.sound][::-1]:
            self._release(running)
            if alone:
                self._starve(running.generation, error)
            elif not running.generation.finished:
                self._parked.insert(0, running.generation)
                self._parkings += 1
        self._full = bool(self._running)
        if not alone and not self._running and len(self._parked) > 1:
            self._starve(self._parked.pop(0), error)

    def _starve(self, generation: Generation, error: OutOfMemory) -> None:
        """It gets one more try, in emptied memory, since pages may only have been scattered."""
        if generation.starved or generation.finished:
            remedy = "shorten the prompt, or raise the limit or free that memory"
            return generation.finish("error", f"{error}; {remedy}")
        generation.starved = True
        self._runner.ops.scratch.trim()
        self._cache.residents.reclaim(self._cache.residents.device, self._runner.arena.limit)
        self._parked.insert(0, generation)

    def _retire(self) -> None:
        for running in [running for running in self._running if running.generation.finished]:
            self._release(running)

    def _release(self, running: Running) -> None:
        self._running.remove(running)
        self._stepper.drafter.rest()
        self._cache.close(running.lease, keep=running.sound and not running.forget)
        self._full, self._warming = False, True

    def _warm(self) -> None:
        try:
            self._cache.prepare()
            self._engine.ram.refill()
            self._warming = self._runner.warm()
            if not self._warming:
                self._runner.experts.save_learned()
        except _native.ReadError:  # the next request will report it
            self._warming = False

    def _cancel(self, chosen: Callable[[Generate], bool]) -> None:
        for generation in [running.generation for running in self._running] + self._parked:
            if chosen(generation.request):
                generation.finish("cancelled")
        for request in filter(chosen, self._queue):
            self._send(Finished(id=request.id, reason="cancelled"))
        self._queue = [request for request in self._queue if not chosen(request)]
        self._parked = [generation for generation in self._parked if not generation.finished]
        self._full = False

    def _drop_requests(self, session: str | None) -> None:
        self._cancel(lambda request: session in (None, request.owner.session))
        for running in self._running:
            running.forget |= session in (None, running.lease.owner.session)

    def _stats(self) -> Stats:
        ram, vram = self._engine.ram, self._engine.vram
        return Stats(
            running=sum(not running.generation.finished for running in self._running),
            queued=len(self._queue) + len(self._parked),
            warming=self._warming,
            decode_steps=self._stepper.steps,
            decode_rows=self._stepper.step_rows,
            decode_seconds=self._stepper.step_seconds,
            decode_disk_seconds=self._stepper.step_disk_seconds,
            expert_map=self._runner.experts.places(),
            experts=self._runner.expert_stats(),
            prompts=msgspec.structs.replace(prompt_stats(self._cache), parkings=self._parkings),
            drafts=self._stepper.drafter.stats(),
            ram_limit=ram.limit,
            ram_use=ram.use,
            given_back=ram.given_back,
            vram_limit=vram.limit if vram else 0,
            vram_use=vram.use if vram else {},
        )
