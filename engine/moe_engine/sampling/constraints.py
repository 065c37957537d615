"""What one request may sample next, and when it is finished."""

from __future__ import annotations

from collections import deque
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from moe_engine.errors import UserError
from moe_engine.protocol import FinishReason, Generate
from moe_engine.text.reasoning import ReasoningTracker
from moe_engine.text.stop_strings import AnswerStops
from moe_engine.text.tokenizer import StreamDecoder
from moe_engine.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from moe_engine.sampling.grammar import Grammar, GrammarCompiler, Mask


class Constraint(NamedTuple):
    """What the next token must be: a forced one, one of a mask, or any.

    At most one is set. Bit t % 32 of the mask's word t // 32 allows token t; do not write it.
    """

    forced: int | None = None
    mask: Mask | None = None


class ConstraintsFactory:
    def __init__(self, vocabulary: Vocabulary, n_logits: int) -> None:
        self._vocabulary = vocabulary
        self._n_logits = n_logits

    def create(self, request: Generate) -> Constraints:
        closing = request.reasoning.closing if request.reasoning else []
        for token in (*request.forced, *closing):
            if not 0 <= token < self._n_logits:
                raise UserError(f"there is no token {token}; use ids below {self._n_logits}")
        grammar = None if request.grammar is None else self._compiler.compile(request.grammar)
        return Constraints(request, self._vocabulary, grammar)

    @cached_property
    def _compiler(self) -> GrammarCompiler:
        from moe_engine.sampling.grammar import GrammarCompiler

        return GrammarCompiler(self._vocabulary, self._n_logits)


class Constraints:
    """Constrained decoding and the stop conditions of one request.

    Call `constraint` before sampling each token, and `accept` with what `in_place_of` makes of it.
    """

    def __init__(self, request: Generate, vocabulary: Vocabulary, grammar: Grammar | None) -> None:
        self._vocabulary = vocabulary
        self._end_tokens = vocabulary.end_tokens
        # A grammar decides for itself where the reply ends, and may allow nothing else there.
        self.banned = tuple(sorted(self._end_tokens)) if request.ignore_eos and not grammar else ()
        self._stop_tokens = frozenset(request.stop_tokens)
        self._left = request.max_tokens
        self._forced = deque(request.forced)
        self._closing: deque[int] = deque()
        self._decoder = StreamDecoder(vocabulary)
        self._stops = AnswerStops(request.stop_strings, request.reasoning)
        self._grammar = grammar
        self._reasoning = request.reasoning and ReasoningTracker(request.reasoning)

    def constraint(self) -> Constraint:
        reasoning = self._reasoning
        if self._forced:
            return Constraint(forced=self._forced[0])
        if reasoning and reasoning.spent and not self._closing:
            self._closing.extend(reasoning.settings.closing)
        if self._closing:
            return Constraint(forced=self._closing[0])
        if not self._grammar:
            return Constraint()
        if reasoning and reasoning.inside:
            return Constraint(mask=None if reasoning.after_call else self._grammar.all_but_the_end)
        mask = self._grammar.mask()
        if self._grammar.error:  # `accept` reports it
            return Constraint(forced=min(self._end_tokens))
        if reasoning and (opener := reasoning.opener) is not None:
            mask[opener // 32] |= np.uint32(1 << opener % 32)
        return Constraint(mask=mask)

    def in_place_of(self, token: int) -> int:
        """The token that the reply goes on with. An end token inside the reasoning would leave it
        without an answer, so the reasoning is closed instead."""
        reasoning = self._reasoning
        if token not in self._end_tokens or self._forced or self._closing or not reasoning:
            return token
        if reasoning.is_cut_short_by(self._vocabulary.piece(token).decode(errors="replace")):
            self._closing.extend(reasoning.settings.closing)
        return self._closing[0] if self._closing else token

    def accept(self, token: int) -> tuple[FinishReason, str] | None:
        """Returns the reason and the detail for `Finished` if this token is the last."""
        self._left -= 1
        forced = bool(self._forced)
        closes = bool(self._closing)
        if queue := self._forced or self._closing:
            queue.popleft()
        grammar = self._grammar
        if grammar and grammar.error:
            return "error", f"{grammar.error}; simplify the schema"
        if token in self._end_tokens and not self.banned:
            return "eos", ""
        text = self._decoder.feed(token)
        if token in self._stop_tokens:
            return "stop_string", text
        self._stops.feed(token, text)
        if self._stops.found is not None:
            return "stop_string", self._stops.found
        reasons = self._reasoning and self._reasoning.accept(token, text)
        if grammar and not reasons and not closes:
            grammar.accept(token)
            if grammar.complete:
                return "eos", ""
            if grammar.error and forced:
                return "error", f"the forced token {token} does not fit the grammar"
            if grammar.error:
                return "error", f"{grammar.error}; simplify the schema"
        return ("length", "") if self._left <= 0 else None
