"""The base of formats whose reply is one text, with tags around reasoning and calls."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from moe_engine import protocol
from moe_engine.text.tokenizer import Tokenizer
from moe_gateway.replies.calls import Calls
from moe_gateway.replies.formats.base import ReplyFormat
from moe_gateway.replies.formats.tagged.call_reader import CallReader
from moe_gateway.replies.formats.tagged.grammar import TaggedGrammar
from moe_gateway.replies.formats.tagged.parser import TaggedParser
from moe_gateway.replies.formats.tagged.tags import Tags
from moe_gateway.replies.grammars.lark import Rules
from moe_gateway.replies.scanner import Scanner
from moe_gateway.replies.schemas.tools import Tool


class TaggedFormat(ReplyFormat):
    """A subclass gives its tags, and says how a call is read, constrained and written."""

    tags = Tags()
    grammar: type[TaggedGrammar]

    @abstractmethod
    def new_call_reader(self, scanner: Scanner, calls: Calls) -> CallReader:
        """A reader for the calls of one reply."""

    def new_parser(
        self, tools: Sequence[Tool], thinking: bool, continues: str = ""
    ) -> TaggedParser:
        return TaggedParser(self.tags, self.new_call_reader, tools, thinking, continues)

    def new_grammar(
        self, special: Mapping[str, int], rules: Rules, thinking: bool, continued: bool
    ) -> TaggedGrammar:
        return self.grammar(self.tags, special, rules, thinking)

    def reasoning_delimiters(
        self, tokenizer: Tokenizer, thinking: bool, continued: bool, may_call: bool
    ) -> protocol.ReasoningSpec | None:
        tags = self.tags
        special = tokenizer.vocabulary.special
        if not thinking and (continued or tags.think_start not in special):
            return None
        return protocol.ReasoningSpec(
            open=thinking,
            start_token=special.get(tags.think_start),
            end_text=tags.think_end,
            closing=tokenizer.encode(self.answer_opening(thinking=True), special=True),
            call_starts=list(tags.markers) if may_call else [],
            call_end=tags.list_end or tags.call_end,
        )

    def call_tokens(self, special: Mapping[str, int]) -> list[int]:
        markers = self.tags.markers
        return [special[marker] for marker in markers] if special.keys() >= set(markers) else []

    def answer_opening(self, thinking: bool) -> str:
        return f"\n{self.tags.think_end}\n\n" if thinking else ""

    def around_reasoning(self, thinking: bool) -> tuple[str, str]:
        return "" if thinking else f"{self._opening}\n", self.answer_opening(thinking=True)

    @property
    def _opening(self) -> str:
        return self.tags.think_start + self.tags.think_label

    def opens_reasoning(self, prompt_end: str) -> bool:
        return prompt_end.rstrip().endswith(self._opening)

    def closes_reasoning(self, prompt_end: str) -> bool:
        return prompt_end.rstrip().endswith(self.tags.think_end)
