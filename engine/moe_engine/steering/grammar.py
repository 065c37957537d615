"""Token masks from an llguidance grammar. Imported when the first request brings one."""

from __future__ import annotations

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from moe_engine.errors import UserError
from moe_engine.vocabulary import Vocabulary

Mask = NDArray[np.uint32]

# Groups of tokens that llguidance allows at a stroke where a lexeme takes all of a group. These are
# its own less the tokens that could be part of a tag, so they serve XML values as well as JSON
# strings. A mask that has to try each of Qwen3.6's tokens takes 3.5 ms instead of 0.1.
_SLICES = [rf'[^"\\<>=\x00-\x1F\x7F]{length}' for length in ("{1,10}", "{1,30}", "+")]


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary, n_logits: int) -> None:
        if not vocabulary.end_tokens:
            raise UserError("this model names no end token, so it cannot follow a grammar")
        self._tokenizer: LLTokenizer = LLTokenizer.from_tiktoken(  # type: ignore[attr-defined]
            encoder=dict(vocabulary.encodable()),
            special_tokens=vocabulary.special,
            pattern=vocabulary.word_pattern,
            eos_token=sorted(vocabulary.end_tokens),
            n_vocab=max(n_logits, len(vocabulary)),
            slices=_SLICES,
        )
        allowed = np.arange(n_logits + -n_logits % 32) < n_logits
        allowed[list(vocabulary.end_tokens)] = False
        self._all_but_the_end = np.packbits(allowed, bitorder="little").view(np.uint32)

    def compile(self, lark: str) -> Grammar:
        limits = LLParserLimits(verbose_errors=False)  # verbose ones quote the reply
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=limits)
        grammar = Grammar(matcher, self._all_but_the_end)
        if grammar.error:
            raise UserError(f"{grammar.error}; simplify the schema")
        return grammar


class Grammar:
    def __init__(self, matcher: LLMatcher, all_but_the_end: Mask) -> None:
        self._matcher = matcher
        self.all_but_the_end = all_but_the_end  # for reasoning, which must lead on to the answer

    @property
    def error(self) -> str:
        if not self._matcher.is_error():
            return ""
        return "the grammar failed: " + self._matcher.get_error().strip().partition("\n")[0]

    @property
    def complete(self) -> bool:
        """Nothing more can follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def mask(self) -> Mask:
        """A new array; check `error` before using it."""
        words = len(self.all_but_the_end)
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint32, words).copy()

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
