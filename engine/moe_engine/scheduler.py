"""Serves requests in turn. Each continues from the previous one's state where it can."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

from moe_engine import _native
from moe_engine.batch import Feed
from moe_engine.errors import UserError
from moe_engine.generation import Generation, Send, check_request
from moe_engine.loader import Engine
from moe_engine.memory.arena import OutOfMemory
from moe_engine.ops.tensors import MAX_ROWS
from moe_engine.planner import grammar_bytes
from moe_engine.protocol import Cancel, Command, Finished, Generate, GetStats, Stats
from moe_engine.sampling import Draw
from moe_engine.steering import SteeringFactory


class Scheduler:
    """`poll` passes waiting commands to `handle`, so that a long pass still answers them."""

    def __init__(
        self, engine: Engine, steering: SteeringFactory, send: Send, poll: Callable[[], None]
    ) -> None:
        self._engine, self._runner = engine, engine.runner
        self._steering, self._send, self._poll = steering, send, poll
        self._sequence = engine.runner.sequences.create()
        self._queue: deque[Generate] = deque()
        self._running: Generation | None = None
        self._warming = True
        self._steps, self._step_seconds = 0, 0.0

    @property
    def busy(self) -> bool:
        return bool(self._running or self._queue or self._warming)

    def handle(self, command: Command) -> None:
        if isinstance(command, Generate):
            self._queue.append(command)
        elif isinstance(command, Cancel):
            self._cancel(command.id)
        elif isinstance(command, GetStats):
            self._send(self._stats())

    def work(self) -> None:
        """Does one pass, one step, or a little warming."""
        try:
            if self._running is None and self._queue:
                self._start(self._queue.popleft())
            if self._running is None:
                self._warming = self._runner.warm()
            elif not self._running.finished:
                self._advance(self._running)
        except UserError as error:
            self._fail(str(error))
        except OutOfMemory as error:
            self._fail(f"{error}; shorten the prompt, or raise the limit or free that memory")
        except _native.ReadError as error:
            self._warming = False
            self._fail(
                f"{self._runner.model.file.path} could not be read ({error}); check the file and its disk"
            )
            self._running = None
        if self._running and self._running.finished:
            self._running, self._warming = None, True

    def _start(self, request: Generate) -> None:
        try:
            check_request(request, self._runner.model.vocab, self._engine.context)
            if request.grammar and "grammars" not in self._engine.ram.use:
                self._engine.ram.reserve("grammars", grammar_bytes(self._runner.model))
            steering = self._steering.create(request)
        except (UserError, OutOfMemory) as error:
            return self._send(Finished(id=request.id, reason="error", detail=str(error)))
        self._runner.sequences.rewind(self._sequence, self._reusable(request))
        self._running = Generation(
            request, self._sequence, steering, self._engine.context, self._send
        )
        self._running.report_progress(len(self._sequence.tokens))

    def _reusable(self, request: Generate) -> int:
        held = self._sequence.tokens
        pairs = zip(held, request.prompt[:-1], strict=False)
        shared = next(
            (i for i, (a, b) in enumerate(pairs) if a != b), min(len(held), len(request.prompt) - 1)
        )
        return (
            0 if request.score_prompt or (self._sequence.state and shared < len(held)) else shared
        )

    def _advance(self, generation: Generation) -> None:
        runner, sequence, unread = self._runner, generation.sequence, generation.unread
        scoring = generation.request.score_prompt
        if len(unread) > max(1, 0 if scoring else runner.short_prompt):
            return self._read(generation, unread[:-1])
        if len(unread) > MAX_ROWS:
            runner.step([Feed(sequence, unread[:MAX_ROWS])], [Draw()])
            return
        start = time.perf_counter()
        (token,) = runner.step([Feed(sequence, unread)], [generation.draw()])
        generation.accept(token, lambda: runner.logits(len(unread) - 1))
        self._steps += 1
        self._step_seconds += time.perf_counter() - start

    def _read(self, generation: Generation, tokens: list[int]) -> None:
        runner, sequence = self._runner, generation.sequence
        done, count = len(sequence.tokens), runner.next_pass(sequence, len(tokens))
        scoring = generation.request.score_prompt

        def after_layer(index: int) -> None:
            self._poll()
            if not generation.finished and not scoring:
                generation.report_progress(done + count * (index + 1) // len(runner.model.layers))

        runner.read(
            Feed(sequence, tokens[:count]), after_layer, generation.score if scoring else None
        )

    def _cancel(self, id: int) -> None:
        if self._running and self._running.request.id == id and not self._running.finished:
            self._running.finish("cancelled")
        for request in [request for request in self._queue if request.id == id]:
            self._queue.remove(request)
            self._send(Finished(id=id, reason="cancelled"))

    def _fail(self, message: str) -> None:
        self._runner.sequences.destroy(self._sequence)
        self._sequence = self._runner.sequences.create()
        if self._running and not self._running.finished:
            self._running.finish("error", message)

    def _stats(self) -> Stats:
        ram, vram = self._engine.ram, self._engine.vram
        return Stats(
            running=int(self._running is not None and not self._running.finished),
            queued=len(self._queue),
            warming=self._warming,
            decode_steps=self._steps,
            decode_seconds=self._step_seconds,
            experts=self._runner.expert_stats(),
            ram_limit=ram.limit,
            ram_use=ram.use,
            vram_limit=vram.limit if vram else 0,
            vram_use=vram.use if vram else {},
        )
