"""Moves running requests forward: one by a slice of prefill, or several by a decode step."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from moe_engine._native import MAX_ROWS, reading_seconds
from moe_engine.backends.loader import Engine
from moe_engine.checkpoints.cache import GentleReclaimer, PromptCache
from moe_engine.memory.arena import Refused
from moe_engine.memory.room import Room
from moe_engine.model_file.watch import ModelWatch
from moe_engine.protocol import MAX_RUNNING
from moe_engine.runner.batch import Feed
from moe_engine.runner.memory_plan import SMALLEST_CHUNK, chunk_scratch_bytes, even_chunk
from moe_engine.sampling.sampler import NO_DRAW, Logits
from moe_engine.scheduler import policy
from moe_engine.scheduler.drafts.drafter import Drafter, DraftPlan
from moe_engine.scheduler.states import PausedChunk, Running
from moe_engine.scheduler.vram_watch import LOOK_SECONDS, VramWatch

SMALL_CHUNK = 256  # tokens; it has too little scratch to be worth giving up


class _Ended(Exception):
    """A request has been cancelled while its image was being encoded."""


class Step(NamedTuple):
    batch: list[Running]  # of one request, for a prefill
    is_prefill: bool
    alone: bool  # no other request is running
    beside_chunk: bool = False  # a paused chunk holds scratch


@dataclass
class DecodeTotals:
    steps: int = 0  # an accepted draft counts as one
    rows: int = 0
    seconds: float = 0.0
    disk_seconds: float = 0.0
    reading_seconds: float = 0.0


class Stepper:
    """`poll` answers waiting commands, and is called between the layers of a prefill. That pauses
    now and then while `has_company`."""

    def __init__(
        self,
        engine: Engine,
        cache: PromptCache,
        room: Room,
        drafter: Drafter,
        poll: Callable[[], None],
        has_company: Callable[[], bool],
        watch: ModelWatch,
        vram_watch: VramWatch,
    ) -> None:
        self.totals = DecodeTotals()
        self._engine = engine
        self._runner = engine.runner
        self._cache = cache
        self._room = room
        self._gentle_room = Room([drafter, engine.runner, GentleReclaimer(cache)])
        self._drafter = drafter
        self._poll = poll
        self._has_company = has_company
        self._watch = watch
        self._vram_watch = vram_watch
        self._slow_layers = False  # a card has taken too long for one to go unwatched
        self._layer_start = 0.0
        self._decode_credit = 0.0  # seconds of decoding before the next slice of prefill

    def plan(self, running: list[Running], may_begin_chunk: bool) -> Step:
        """Chooses the next step. Without `may_begin_chunk`, the paused chunks only end."""
        alone = len(running) == 1
        paused = [each for each in running if each.paused]
        if urgent := [each for each in paused if each.paused and each.paused.is_urgent]:
            return Step(urgent[:1], is_prefill=True, alone=alone)
        ready = [each for each in running if not each.images.is_waiting]
        prefilling = [each for each in ready if each.needs_prefill(self._runner)]
        decoding = [each for each in ready if each not in prefilling]
        for each in running:
            each.awaits_scratch &= bool(paused)
        if paused and not may_begin_chunk:
            prefilling = paused
        prefilling = [each for each in prefilling if not each.awaits_scratch]
        starting = sum(each.length == len(each.active.request.prompt) for each in decoding)
        if policy.prefill_is_next(len(prefilling), len(decoding), starting, self._decode_credit):
            longest_unserved = min(prefilling, key=lambda each: each.prefilled_at)
            return Step([longest_unserved], True, alone, beside_chunk=bool(paused))
        if len(decoding) > MAX_RUNNING:
            line = sorted(decoding, key=lambda each: each.decoded_at)
            decoding = [line[i] for i in policy.take_turns([each.lease.owner for each in line])]
        return Step(decoding, is_prefill=False, alone=alone)

    def run(self, step: Step) -> None:
        """Runs the step, and notes the times by which `plan` chooses the next."""
        start = time.perf_counter()
        if step.is_prefill:
            (running,) = step.batch
            left_over = self._decode_credit if running.paused else 0.0
            self.prefill(running, step.beside_chunk)
            running.prefilled_at = time.perf_counter()
            self._decode_credit = policy.decode_credit(running.prefilled_at - start, left_over)
        else:
            try:
                self.decode(step.batch, step.alone)
            except Refused:  # no kernel has run, so they can go on with the same bits
                for running in step.batch:
                    running.state_valid = True
                raise
            self._decode_credit -= time.perf_counter() - start
            for running in step.batch:
                running.decoded_at = start
                running.decoding_since = running.decoding_since or start

    def prefill(self, running: Running, beside_chunk: bool) -> None:
        """Prefills until its chunk pauses or ends, or first encodes one of its images."""
        chunk = running.paused or self._next_chunk(running, beside_chunk)
        if chunk:
            running.paused = chunk
            try:
                next(chunk.rest)
            except BaseException as end:
                running.paused = None
                if not isinstance(end, StopIteration):
                    raise

    def decode(self, batch: list[Running], alone: bool) -> None:
        """Runs one decode step, with drafts if the request is alone. Several requests already
        share a step's cost, and another's prefill may need the drafts' memory."""
        first = batch[0]
        drafter = self._drafter
        disk = self._runner.experts.disk.reader
        may_draft = alone and first.left == 1 and not first.snapshot_positions
        room = self._room_for(first)
        plan = drafter.plan(first.lease.sequence, first.active, room) if may_draft else None
        if not plan:
            drafter.release_memory()
        start = time.perf_counter()
        disk_seconds = disk.busy_seconds
        reading = reading_seconds()
        known = len(first.active.tokens)
        drafts: list[int] = []
        if plan and plan.chosen:
            drafts = self._decode_with_drafts(first, plan)
        else:
            self._decode_together(batch)
        seconds = time.perf_counter() - start
        drawn = first.active.tokens[known:].tolist()
        if plan:
            drafter.learn(plan, drafts, drawn, seconds)
        tokens = max(len(drawn), 1)
        self.totals.steps += tokens
        self.totals.rows += len(batch) * tokens
        self.totals.seconds += seconds
        self.totals.disk_seconds += disk.busy_seconds - disk_seconds
        self.totals.reading_seconds += reading_seconds() - reading

    def _next_chunk(self, running: Running, beside_chunk: bool) -> PausedChunk | None:
        """Makes room for its next chunk, and returns that unbegun. None if it has encoded an image
        instead, or must wait for memory. The prompt's last token is left for a decode step."""
        runner = self._runner
        active = running.active
        sequence = running.lease.sequence
        scratch_for = partial(chunk_scratch_bytes, runner.model, runner.pacing)
        done = running.done
        left = running.left - 1
        cut = runner.cut_tokens
        largest = active.largest_chunk or runner.largest_chunk()
        wanted = even_chunk(left, largest, cut)
        images = running.images
        index = images.next_unencoded(done)
        if index is not None and images.spans[index].start < done + wanted:
            before = (images.spans[index].start - done) // cut * cut
            if not images.is_full() or before <= 0:
                self._encode_image(running, index, done + wanted)
                return None
            wanted = before
        if encoder := self._engine.image_encoder:
            encoder.give_way()
        in_company = self._has_company()  # whose steps would replace the n-grams read ahead
        ngrams = None if in_company else runner.ngrams
        if ngrams:
            ngrams.anticipate(Feed(sequence, active.tokens[done : done + wanted].tolist()))
        page_bytes = runner.sequences.lacking_bytes(sequence, wanted)
        self._room_for(running).make_room(runner.arena, page_bytes + scratch_for(wanted))
        least = min(wanted, runner.pacing.largest_chunk // policy.SECOND_CHUNK_DIVISOR)
        if beside_chunk and page_bytes + scratch_for(least) > runner.arena.available_bytes:
            running.awaits_scratch = True
            return None
        count = runner.next_chunk(sequence, wanted)
        if in_company or count > runner.pacing.largest_chunk:  # leave room for a short request
            spare = runner.sequences.bytes_for(1) + scratch_for(SMALLEST_CHUNK)
            shorter = runner.next_chunk(sequence, wanted, spare)
            count = shorter if shorter >= least else count
        feed = replace(self._feed(running, count, scratch_for(count)), image_rows=images.rows)
        if ngrams:
            following = count if count < wanted else even_chunk(left - count, largest, cut)
            upcoming = active.tokens[done + count : done + min(count + following, left)]
            feed = replace(feed, upcoming=upcoming.tolist())
        return PausedChunk(self._run_chunk(running, feed), done + count)

    def _run_chunk(self, running: Running, feed: Feed) -> Generator[None, None, None]:
        """Prefills a chunk, and yields wherever it pauses for others."""
        runner = self._runner
        active = running.active
        count = len(feed.tokens)
        scratch_bytes = chunk_scratch_bytes(runner.model, runner.pacing, count)
        scored = running.done

        def score(rows: Logits) -> None:
            nonlocal scored
            self._watch.check()
            active.score(scored, rows)
            scored += len(rows)

        uncached_tokens = max(
            len(active.request.prompt) - active.cached_tokens,
            running.length - 1 - running.lease.cached_tokens,  # more, if it was preempted
        )
        parts = runner.prefill_in_parts(feed, score if active.scoring else None, uncached_tokens)
        is_long = count > SMALLEST_CHUNK
        scratch = runner.pauses.own_scratch() if is_long else nullcontext()
        may_pause = False
        with self._undoable(running, scratch_bytes), scratch, closing(parts):
            running.state_valid = False
            slice_start = self._layer_start = time.perf_counter()
            for layer in parts:
                self._after_part(running, count, layer)
                may_pause |= is_long and not runner.awaits_ngrams
                if may_pause and self._pause_is_due(running, slice_start):
                    with runner.pauses.paused(scratch_bytes):
                        yield
                    slice_start = self._layer_start = time.perf_counter()
        running.images.release(running.done)
        self._advanced(running)

    def _after_part(self, running: Running, count: int, layer: int | None) -> None:
        """Looks around after a layer of a chunk, or with None after a tile. Raises Refused if the
        card needs the chunk's scratch."""
        runner = self._runner
        active = running.active
        if layer is not None:
            now = time.perf_counter()
            self._slow_layers |= runner.pacing.on_gpu and now - self._layer_start > LOOK_SECONDS
            self._layer_start = now
        elif self._slow_layers:
            runner.arena.memory.copy([])  # VRAM can be freed only once the queue has run
        else:
            if runner.awaits_ngrams:  # no layer ends while tiles run ahead
                self._poll()
            return
        if self._vram_watch.in_prefill() and count > SMALL_CHUNK:
            active.largest_chunk = max(count // 2, SMALL_CHUNK)
            raise Refused("other programs need the GPU's memory")
        self._poll()
        if layer is not None and not active.finished and not active.scoring:
            active.report_progress(running.done + count * (layer + 1) // len(runner.model.layers))

    def _pause_is_due(self, running: Running, slice_start: float) -> bool:
        assert running.paused
        if running.is_in_vain:  # the pause gives it up
            return True
        if running.paused.is_urgent or not self._has_company():
            return False
        self._runner.arena.memory.copy([])  # the clock must see the work that a GPU has queued
        return time.perf_counter() - slice_start >= policy.SLICE_SECONDS

    def _room_for(self, running: Running) -> Room:
        return self._gentle_room if running.lease.owner.disposable else self._room

    def _encode_image(self, running: Running, index: int, chunk_end: int) -> None:
        """Asks for the image's pixels, and encodes it if they have come."""
        images = running.images
        encoder = self._engine.image_encoder
        assert encoder
        images.ask(index, due=True)
        span = images.spans[index]
        tokens = span.end - span.start
        self._room.make_room(self._runner.arena)
        on_device = encoder.scratch_bytes(tokens)  # which sets it up while the gateway decodes
        if images.is_waiting:
            return
        in_ram = encoder.lacking_bytes + 4 * tokens * encoder.config.outputs
        if self._engine.vram:
            self._room.make_room(self._engine.vram, on_device)
        else:
            in_ram += on_device
        ram = self._engine.ram
        self._room.make_room(ram, in_ram, sparing=encoder)
        if in_ram > ram.available_bytes:
            encoder.free_weights()
        following = sum(later.start < chunk_end for later in images.spans[index + 1 :])
        keep = encoder.is_worth_keeping(following, in_ram)

        def after_tile() -> None:
            if self._vram_watch.in_prefill():
                raise Refused("other programs need the GPU's memory")
            self._poll()
            if running.active.finished:
                raise _Ended
            running.active.report_progress(running.done)

        with suppress(_Ended):
            images.encode(encoder, after_tile, keep)

    @contextmanager
    def _undoable(self, running: Running, spare: int) -> Iterator[None]:
        """Lets a chunk that is refused memory, or given up, cost no earlier chunk. That takes a
        copy of the recurrent state, which is made if the card keeps `spare` bytes beside it."""
        arena = self._runner.arena
        lease = running.lease
        state = lease.sequence.state if lease.has_state else None  # a head's only steers guesses
        copy = None
        worth_it = self._runner.pacing.on_gpu and running.done > running.active.cached_tokens
        if state and worth_it and arena.available_bytes >= state.nbytes + spare:
            copy = arena.allocate("state", state.nbytes)
        try:
            if state and copy:
                arena.memory.copy([(copy.address, state.address, state.nbytes)])
            yield
        except (Refused, GeneratorExit):
            if state and copy:
                arena.memory.copy([(state.address, copy.address, state.nbytes)])
            running.state_valid = bool(copy) or not state
            raise
        finally:
            if copy:
                arena.free(copy)

    def _decode_with_drafts(self, running: Running, plan: DraftPlan) -> list[int]:
        sequence = running.lease.sequence
        active = running.active
        draw = active.draw()
        running.state_valid = False
        drafts = self._drafter.decode_with_drafts(sequence, active.tokens[-1], plan, draw)
        self._watch.check()
        running.state_valid = True
        self._drafter.verify(sequence, active, drafts, draw)
        return drafts

    def _decode_together(self, batch: list[Running]) -> None:
        """Decodes a row or more of each request. Those that reach their last token sample one."""
        runner = self._runner
        counts = policy.share_rows([running.left for running in batch], MAX_ROWS)
        shares = list(zip(batch, counts, strict=True))
        for running, count in shares:
            if lacking := runner.sequences.lacking_bytes(running.lease.sequence, count):
                self._room_for(running).make_room(runner.arena, lacking)
            runner.sequences.grow(running.lease.sequence, count)
        feeds = [self._feed(running, count, 0) for running, count in shares]
        draws = [
            running.active.draw() if count == running.left else NO_DRAW for running, count in shares
        ]
        for running in batch:
            running.state_valid = False
        tokens = runner.decode(feeds, draws)
        for running in batch:
            self._advanced(running)
        row = -1
        for (running, count), token in zip(shares, tokens, strict=True):
            row += count
            if not running.left:
                running.active.accept(token, partial(runner.logits, row))

    def _feed(self, running: Running, count: int, spare: int) -> Feed:
        """Its next `count` tokens, with the snapshots that leave the device `spare` bytes."""
        lease = running.lease
        end = running.done + count
        tokens = running.active.tokens[running.done : end].tolist()
        if not running.snapshot_positions or running.snapshot_positions[0] > end:
            return Feed(lease.sequence, tokens)
        positions = [position for position in running.snapshot_positions if position <= end]
        preamble = running.active.request.preamble
        # Where the budget allows only some: the system prompt's end, then the latest.
        at_preamble = range(preamble - self._runner.cut_tokens + 1, preamble + 1)
        positions.sort(key=lambda position: (position not in at_preamble, -position))
        return Feed(lease.sequence, tokens, self._cache.plan_snapshots(lease, positions, spare))

    def _advanced(self, running: Running) -> None:
        """Accepts a step's result, and makes checkpoints of the snapshots that it took."""
        self._watch.check()
        running.state_valid = True
        positions = running.snapshot_positions
        if positions and positions[0] <= running.done:
            running.snapshot_positions = [each for each in positions if each > running.done]
            self._room.make_room(self._runner.arena)  # a checkpoint may need a page of its own
            self._cache.keep_snapshots(running.lease, running.active.request.preamble)
