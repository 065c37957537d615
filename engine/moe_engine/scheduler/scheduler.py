"""The engine's loop: takes commands, admits requests, and runs one step at a time."""

from __future__ import annotations

from collections.abc import Callable

from moe_engine import _native
from moe_engine.backends.loader import Engine
from moe_engine.checkpoints.cache import PromptCache
from moe_engine.checkpoints.report import holdings
from moe_engine.checkpoints.saver import Saver
from moe_engine.errors import UserError
from moe_engine.memory.arena import REFUSAL_BYTES, OutOfMemory, Refused
from moe_engine.memory.room import Room
from moe_engine.model_file.reader import explain_read_error
from moe_engine.model_file.watch import ModelChanged, ModelWatch
from moe_engine.protocol import (
    Cancel,
    Command,
    Configure,
    Configured,
    Drop,
    ExpectImage,
    Generate,
    GetHoldings,
    GetStats,
    Pixels,
    Send,
    SetAside,
    Trace,
)
from moe_engine.sampling.constraints import ConstraintsFactory
from moe_engine.scheduler import policy
from moe_engine.scheduler.admission import Admission
from moe_engine.scheduler.drafts.drafter import Drafter
from moe_engine.scheduler.head_start import HeadStart
from moe_engine.scheduler.reconfigure import EngineReconfigurer
from moe_engine.scheduler.states import Running
from moe_engine.scheduler.stats import engine_stats
from moe_engine.scheduler.stepper import Stepper
from moe_engine.scheduler.vram_watch import VramWatch


class Scheduler:
    """The worker calls `handle` with each command, and `work` over and over.

    `poll` passes waiting commands to `handle` from inside a prefill, so that a long one still
    answers them. So `handle` must move no memory: it leaves sequences and checkpoints to `work`.
    """

    def __init__(
        self,
        engine: Engine,
        cache: PromptCache,
        constraints: ConstraintsFactory,
        send: Send,
        poll: Callable[[], None],
        watch: ModelWatch | None = None,
    ) -> None:
        runner = engine.runner
        self.failure = ""  # why only a new worker can serve
        self._engine = engine
        self._runner = runner
        self._cache = cache
        self._send = send
        self._watch = watch or ModelWatch([])
        self._drafter = Drafter(runner)
        encoders = [engine.image_encoder] if engine.image_encoder else []
        room = Room([self._drafter, runner, *encoders, cache])
        self._admission = Admission(engine, cache, room, constraints, send, self._on_release)
        self._vram_watch = VramWatch(engine, room)
        self._stepper = Stepper(
            engine,
            cache,
            room,
            self._drafter,
            poll,
            self._has_company,
            self._watch,
            self._vram_watch,
        )
        self._reconfigurer = EngineReconfigurer(engine, cache, room)
        self._saver = Saver(cache)
        self._head_start = HeadStart(engine)
        self._drops: list[Drop] = []
        self._changes: list[Configure | SetAside] = []
        self._warming = True  # idle time may have expert slots to fill

    def work(self) -> None:
        """Does a prefill chunk or a slice of one, a decode step, or a little saving and warming."""
        admission = self._admission
        admission.retire()
        admission.release_unused_grammars()
        while self._drops:
            self._drop(self._drops.pop(0))
        while self._changes and not admission.paused_chunks:
            self._configure(self._changes.pop(0))
        try:
            self._watch.check()
        except ModelChanged as error:  # waiting requests have not begun, so the next worker can
            self.failure = str(error)
            return
        self._warming |= self._head_start.work(admission.running, admission.waiting)
        self._warming |= self._vram_watch.between_steps(busy=bool(admission.running))
        admission.admit()
        self._saver.work(idle=not admission.running)
        if self._can_step():
            self._step()
            admission.retire()
        elif self._warming and not admission.running:
            self._warm()
        if admission.refusals.have_lasted:  # a new worker plans for what is left, or for the CPU
            self.failure = "other programs have left the engine too little of the GPU's memory"

    def handle(self, command: Command) -> None:
        if isinstance(command, Generate):
            self._admission.add(command)
        elif isinstance(command, ExpectImage):
            self._head_start.announce()
        elif isinstance(command, Pixels):
            self._admission.add_pixels(command)
        elif isinstance(command, Cancel):
            self._admission.cancel(lambda request: request.id == command.id)
        elif isinstance(command, Drop):
            self._admission.drop(command.session)
            self._drops.append(command)
        elif isinstance(command, Configure | SetAside):
            self._changes.append(command)
        elif isinstance(command, Trace):
            self._send(self._runner.collect_trace(command))
        elif isinstance(command, GetHoldings):
            self._send(holdings(self._cache, command.id))
        elif isinstance(command, GetStats):
            self._send(
                engine_stats(
                    self._engine,
                    self._cache,
                    self._admission,
                    self._stepper.totals,
                    self._drafter.stats(),
                    self._warming,
                )
            )

    def seconds_until_work(self) -> float:
        if self._can_step() or self._drops or self._changes:
            return 0
        if self._admission.running:  # until pixels come
            return policy.REVIEW_SECONDS
        if self._warming:
            return 0
        if self._admission.waiting:
            return self._admission.seconds_until_retry()
        return min(self._saver.seconds_until_work(), self._vram_watch.period)

    def warm_again(self) -> None:
        self._warming = True

    def close(self) -> None:
        """Makes checkpoints of the requests in flight, and saves what is worth saving."""
        self._admission.close()
        if encoder := self._engine.image_encoder:
            encoder.free_weights()
        for drop in self._drops:
            self._cache.drop(drop.session)
        self._runner.save_learned(stopping=True)
        self._saver.close()

    def _has_company(self) -> bool:
        """Whether anything waits for the prefill that is running."""
        admission = self._admission
        return len(admission.running) > 1 or bool(admission.waiting or self._drops)

    def _can_step(self) -> bool:
        running = self._admission.running
        return any(each.active.finished or not each.images.is_waiting for each in running)

    def _step(self) -> None:
        step = self._stepper.plan(self._admission.running, may_begin_chunk=not self._changes)
        try:
            self._stepper.run(step)
            self._admission.refusals.forget()
        except OutOfMemory as error:
            if isinstance(error, Refused):  # a launch holds experts, and so cannot shrink them
                self._runner.arena.withhold(REFUSAL_BYTES)
            self._admission.preempt_after(error)
        except _native.ReadError as error:
            self.failure = explain_read_error(self._runner.model.file.path, error)
            _fail(step.batch, self.failure)
        except ModelChanged as error:
            self.failure = str(error)
            _fail(step.batch, self.failure)
        except UserError as error:
            _fail(step.batch, str(error))

    def _drop(self, drop: Drop) -> None:
        self._cache.drop(drop.session)
        self._send(holdings(self._cache, drop.id))
        self._warming = True

    def _configure(self, change: Configure | SetAside) -> None:
        running = self._admission.running
        accepted = [each.request for each in self._admission.waiting]
        accepted += [each.active.request for each in running]
        notes = []
        refusal = ""
        try:
            if isinstance(change, SetAside):
                self._reconfigurer.set_aside(change.nbytes)
            else:
                lengths = [each.length for each in running]
                notes = self._reconfigurer.apply(change, accepted, lengths)
        except UserError as error:
            refusal = str(error)
        self._warming = True
        context = self._engine.context
        self._send(Configured(id=change.id, context=context, notes=notes, refusal=refusal))

    def _warm(self) -> None:
        try:
            self._cache.prepare()
            self._engine.ram.refill()
            self._warming = self._runner.warm()
            if not self._warming:
                self._runner.save_learned()
        except _native.ReadError:  # the next request will report it
            self._warming = False

    def _on_release(self) -> None:
        """The drafts' memory was that request's, and experts may have what it leaves."""
        self._drafter.release_memory()
        self._head_start.end()  # the announced image may have been that request's
        self._warming = True


def _fail(batch: list[Running], why: str) -> None:
    for running in batch:
        running.active.finish("error", why)
