"""Runs the model on sequences: prefill chunks and decode steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moe_engine._native import MAX_ROWS
from moe_engine.arithmetic import pieces
from moe_engine.experts.host import HostExperts
from moe_engine.memory.arena import Arena
from moe_engine.models.base import Model, Pass
from moe_engine.ops.base import Ops
from moe_engine.ops.phase import Phase, prefill_phase
from moe_engine.ops.tensors import Tensor, Tile
from moe_engine.protocol import EngineSettings, ExpertStats, RoutingTrace, Trace
from moe_engine.runner.batch import Feed, write_tables
from moe_engine.runner.draft_vocabulary import scored_tokens
from moe_engine.runner.embedding import Embeddings
from moe_engine.runner.memory_plan import CPU_PACING, cut_tokens, fitting_chunk
from moe_engine.runner.ngram_rows import NgramRows
from moe_engine.runner.pauses import Pauses
from moe_engine.runner.sequences import Sequence, Sequences
from moe_engine.runner.wavefront import wavefront
from moe_engine.sampling.sampler import NO_TOKEN, Draw, Logits, sample

Rows = NDArray[np.float32]


class Program(NamedTuple):
    """What a decode step runs. Its first result is the logits."""

    run: Callable[[Ops, Tensor, list[Tile]], tuple[Tensor, ...]]
    expert_layers: int


class Runner:
    """Runs the model on the CPU. The GPU's runner is a subclass.

    If a prefill or a decode raises anything but OutOfMemory from `sequences.grow`, the state of
    its sequences is undefined: destroy them. Refused from a decode is the exception, since it comes
    before the step's first kernel."""

    # Decode steps prefill up to this many tokens sooner than a chunk does.
    prefill_by_decode_tokens = 0
    pacing = CPU_PACING

    def __init__(
        self,
        model: Model,
        ops: Ops,
        arena: Arena,
        experts: HostExperts,
        embeddings: Embeddings,
        ngrams: NgramRows | None,
    ) -> None:
        self.model = model
        self.ops = ops
        self.arena = arena
        self.experts = experts
        self.embeddings = embeddings
        self.ngrams = ngrams
        self.sequences = Sequences(arena, model.page_bytes(ops.kv), model.state_bytes)
        self.pauses = Pauses(ops, arena, self._settle_moves)
        self._step = Program(model.step, model.expert_layers)
        self._drafts: dict[int, Program] = {}  # by the tokens that they score
        self._results: tuple[Tensor, ...] = ()

    @property
    def capacity_bytes(self) -> int:
        """What the device has for sequences and prefill scratch, once all else has made room."""
        return self.arena.capacity_bytes + self.pauses.scratch_bytes

    @property
    def cut_tokens(self) -> int:
        return cut_tokens(self.model, self.pacing)

    def reclaim(self, device: Arena, nbytes: int) -> None:
        """Frees the scratch that the last prefill borrowed."""
        if device is self.arena:
            self.ops.scratch.trim()

    def largest_chunk(self) -> int:
        """In tokens. It is longer while each chunk would sweep the disk."""
        pacing = self.pacing
        return pacing.largest_disk_chunk if self.experts.some_on_disk else pacing.largest_chunk

    def next_chunk(self, sequence: Sequence, left: int, spare: int = 0) -> int:
        """Takes the pages for `left` more tokens. Returns how many of those the next prefill
        chunk has scratch for, if it leaves `spare` bytes."""
        self.ops.scratch.trim()
        self.sequences.grow(sequence, left)
        room = self.arena.available_bytes - spare
        return fitting_chunk(self.model, self.pacing, room, left, self.largest_chunk())

    def prefill(
        self,
        feed: Feed,
        on_logits: Callable[[Logits], None] | None = None,
        whole: int | None = None,
    ) -> None:
        """Prefills a chunk. `on_logits` gets the logits of all its rows, a few at a time. `whole`
        counts the tokens of all the request's chunks, which decides how the GPU rounds."""
        for _ in self.prefill_in_parts(feed, on_logits, whole):
            pass

    def prefill_in_parts(
        self, feed: Feed, on_logits: Callable[[Logits], None] | None, whole: int | None
    ) -> Generator[int | None, None, None]:
        """`prefill`, which yields as `Model.forward_in_parts` does. Close it, if it is given up."""
        ops = self.ops
        self.sequences.grow(feed.sequence, len(feed.tokens))
        ops.phase = prefill_phase(whole)
        self._fetch_ngrams([feed], decoding=False)
        self._settle_moves()
        try:
            with ops.scratch:
                x, tiles = self._embed(feed)
                self._begin_reading_ahead(x.rows)
                x = yield from self.model.forward_in_parts(ops, x, tiles, self._passes(tiles))
                if on_logits:
                    self._score(x, on_logits)
        finally:
            self.experts.sees_chunk_end = True
            self.experts.stop_reading_ahead()
        feed.sequence.tokens.extend(feed.tokens)

    @property
    def awaits_ngrams(self) -> bool:
        """Whether the chunk that has begun has yet to take its n-grams. It must not pause before
        that, since another step's would replace them."""
        return self.ngrams is not None and not self.ngrams.is_spent

    def decode(self, feeds: list[Feed], draws: list[Draw]) -> list[int]:
        """Decodes at most MAX_ROWS tokens in all, and draws the one that follows each feed."""
        last_rows = [end - 1 for end in accumulate(len(feed.tokens) for feed in feeds)]
        assert last_rows[-1] < MAX_ROWS
        for feed in feeds:
            self.sequences.grow(feed.sequence, len(feed.tokens))
        self._fetch_ngrams(feeds, decoding=True)
        self._return_scratch()
        self.experts.next_step()
        inputs = self.embeddings.look_up([token for feed in feeds for token in feed.tokens])
        tokens = self._decode(self._step, inputs, feeds, dict(zip(last_rows, draws, strict=True)))
        if self.ngrams:
            self.ngrams.wait()  # a GPU's step runs to its end even if their read has failed
        for feed in feeds:
            feed.sequence.tokens.extend(feed.tokens)
            if feed.snapshots:
                self._snapshot_rings(feed)
        return tokens

    def draft(self, sequence: Sequence, token: int, count: int) -> list[int]:
        """Guesses at most `count` tokens that follow this one, which the sequence still lacks.
        Its pages must have room for them."""
        head = self.model.draft_head
        hidden = self.model.hidden
        length = len(sequence.tokens)
        assert head and sequence.state
        summary = sequence.state.address + head.summary_offset
        memory = self.ops.memory
        # The head's block takes these positions again when they are verified.
        own = sequence.state.address + head.own_state.start
        kept = memory.read(own, np.uint8, len(head.own_state)) if head.own_state else None
        vocab = scored_tokens(sequence.tokens, self.model.vocab)
        program = self._drafts.setdefault(vocab, Program(partial(head.draft, vocab), 1))
        guessed = [token]
        try:
            while len(guessed) <= count:
                rows = self.embeddings.look_up(guessed[-1:])
                rows = np.vstack(
                    [rows, memory.read(summary, np.float32, head.summary_rows, hidden)]
                )
                feed = Feed(sequence, guessed[-1:])
                (guess,) = self._decode(program, rows, [feed], {0: Draw()})
                if guess == NO_TOKEN:
                    break
                sequence.tokens.append(guessed[-1])
                guessed.append(guess)
                summary = self._results[1].address
        finally:
            del sequence.tokens[length:]
            if kept is not None:
                memory.write(own, kept)
        return guessed[1:]

    def draw(self, row: int, draw: Draw) -> int:
        """Samples a token from a row of the step that has just ended."""
        return sample(self.logits(row), draw)

    def logits(self, row: int) -> Logits:
        """The logits of a row of the step that has just ended."""
        logits = self._results[0].slice(row, 1)
        return self.ops.memory.read(logits.address, np.float32, logits.width)

    def warm(self) -> bool:
        """Uses a moment of idle time to fill the expert tiers. False when they are full."""
        self._return_scratch()
        return self.experts.warm()

    def tune(self, settings: EngineSettings) -> None:
        """Takes the settings that change how it computes, none of which changes a result."""
        self.experts.tune(settings)

    def device_limit(self, asked: int | None) -> int:
        """What the device can give now, of what is asked."""
        return self.arena.limit

    def choose_headroom(self, asked: int | None) -> None:
        """Decides what a card keeps free for other programs, under this `limits.vram`."""

    def expert_stats(self) -> ExpertStats:
        return self.experts.stats()

    def collect_trace(self, command: Trace) -> RoutingTrace:
        return self.experts.tracer.collect(command)

    def save_learned(self, stopping: bool = False) -> None:
        """Saves which experts are used most, for the next start."""
        self.experts.save_learned(stopping=stopping)

    def close(self) -> None:
        """Frees what the process's exit would."""
        self.experts.stop_reading_ahead()

    def _settle_moves(self) -> None:
        """Waits for the experts that are moving between tiers. A prefill needs their RAM slots."""

    def _begin_reading_ahead(self, rows: int) -> None:
        """Reads experts during a chunk's first mixer. Not on the CPU, whose scratch is about to
        take slots of RAM."""

    def _decode(
        self, program: Program, inputs: Rows, feeds: list[Feed], draws: dict[int, Draw]
    ) -> list[int]:
        ops = self.ops
        ops.phase = Phase.DECODE
        with ops.scratch:
            x = ops.empty(*inputs.shape)
            ops.memory.write(x.address, inputs)
            self._results = program.run(ops, x, write_tables(ops, feeds, self.pacing.tile_rows))
        return [self.draw(row, draw) for row, draw in draws.items()]

    def _snapshot_rings(self, feed: Feed) -> None:
        """Completes a decode step's snapshots. A ring as the step left it serves every row."""
        if rings := self.model.rings:
            assert feed.sequence.state
            state = feed.sequence.state.address
            self.ops.memory.copy(
                (snapshot + ring.state_offset, state + ring.state_offset, ring.nbytes)
                for snapshot in feed.snapshots.values()
                for ring in rings
            )

    def _fetch_ngrams(self, feeds: list[Feed], decoding: bool) -> None:
        if self.ngrams:
            self.ops.table = self.ngrams
            self.ngrams.fetch(feeds, decoding)

    def _passes(self, tiles: list[Tile]) -> Iterator[Pass]:
        """No tile runs ahead if its experts would take the disk from the others' n-grams."""
        ngrams = None if self.experts.some_on_disk else self.ngrams

        def ready_tokens() -> float:
            return ngrams.arrived_tokens if ngrams else math.inf

        for each in wavefront(len(self.model.layers), self.model.ngram_layer, tiles, ready_tokens):
            self.experts.sees_chunk_end = each.tiles[-1] is tiles[-1]
            yield each

    def _embed(self, feed: Feed) -> tuple[Tensor, list[Tile]]:
        ops = self.ops
        tiles = write_tables(ops, [feed], self.pacing.tile_rows)
        x = ops.empty(len(feed.tokens), self.model.hidden)
        for first, rows, *_ in tiles:
            ops.memory.write(x.slice(first, rows).address, self._inputs_of(feed, first, rows))
        return x, tiles

    def _inputs_of(self, feed: Feed, first: int, count: int) -> Rows:
        """The embeddings of some of a feed's tokens, with images' rows in their places."""
        tokens = feed.tokens[first : first + count]
        if not feed.image_rows:
            return self.embeddings.look_up(tokens)
        inputs = self.embeddings.look_up([max(token, 0) for token in tokens])
        start = len(feed.sequence.tokens) + first
        for index, rows in feed.image_rows.items():
            inside = rows[max(start - index, 0) : max(start + count - index, 0)]
            inputs[max(index - start, 0) :][: len(inside)] = inside
        return inputs

    def _score(self, x: Tensor, on_logits: Callable[[Logits], None]) -> None:
        self.ops.phase = Phase.DECODE
        for rows in pieces(x.rows, MAX_ROWS):
            with self.ops.scratch:
                logits = self.model.logits(self.ops, x.slice(*rows))
                on_logits(
                    self.ops.memory.read(logits.address, np.float32, logits.rows, logits.width)
                )

    def _return_scratch(self) -> None:
        self.ops.scratch.trim()
        self.arena.refill()
