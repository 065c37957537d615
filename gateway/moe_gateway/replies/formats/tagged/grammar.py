"""The grammar of a tagged reply after its reasoning: text, and calls after a marker."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moe_gateway.replies.formats.tagged.tags import Tags
from moe_gateway.replies.grammars.lark import Rules, quoted
from moe_gateway.replies.grammars.reply import ReplyGrammar
from moe_gateway.replies.markdown import SENTENCE_ENDS
from moe_gateway.replies.schemas.tools import Tool


class Gaps(NamedTuple):
    """The expressions for the white space around a call's tags."""

    after_start: str = quoted("\n")
    before_end: str = quoted("\n")
    between_calls: str = quoted("\n")


class TaggedGrammar(ReplyGrammar):
    gaps = Gaps()
    call_initials = ""  # what a call may start with besides a tag or JSON, in a character class

    def __init__(
        self, tags: Tags, special: Mapping[str, int], rules: Rules, thinking: bool
    ) -> None:
        super().__init__(special, rules, follows_reasoning=thinking)
        self._tags = tags

    def allow_calls(self, tools: Sequence[tuple[Tool, bool]], several: bool) -> None:
        names = []
        for number, (tool, enforce) in enumerate(tools):
            name = f"tool{number}"
            self._rules.add(f"{name}: {self._call(name, tool, enforce)}")
            names.append(name)
        self._rules.add(f"call: {' | '.join(names)}")
        self._rules.add(f"calls: {self._after_marker(several)}")
        self._replies.append(f"GAP? {self._first_marker()} calls")

    def allow_text(self) -> None:
        """Allows any text, which a marker may turn into the calls of `allow_calls`."""
        markers = self._tags.markers
        tokens = [self._tag(marker) for marker in markers if marker in self._special]
        # A marker's plain spelling must start calls too, because the parser cannot tell them apart.
        spelled = " | ".join(quoted(marker) for marker in markers)
        choices = ["SPELLED", *(f"TAIL? {token}" for token in tokens)]
        in_sentence = ["SPELLED_IN_SENTENCE", *(f"UNENDED {token}" for token in tokens)]
        self._rules.add(
            f"SPELLED: /[^>]*/ ({spelled})",
            "PART: /[^>]*>/ & ~SPELLED",  # text is cut at each >, for the worker's slices
            "TAIL: /[^>]+/",
            f"marked: {' | '.join(choices)}",
            rf"MENTION: /[^\n<{{\[{self.call_initials}]/",  # the marker was only named
            rf"UNENDED: /[^>]*[^>\n{SENTENCE_ENDS}]/",
            f"SPELLED_IN_SENTENCE: UNENDED ({spelled})",
            # Calls inside a sentence may be an example. The model shows which by going on or not.
            f"doubtful: ({' | '.join(in_sentence)}) calls (PART | marked (MENTION | calls))* TAIL?",
        )
        self._replies = ["(PART | marked MENTION)* (TAIL? | marked calls | doubtful)"]

    @abstractmethod
    def _call(self, name: str, tool: Tool, enforce: bool) -> str:
        """The expression for a call of this tool, without its tags. `name` is that of its rule."""

    def _first_marker(self) -> str:
        return self._tag(self._tags.markers[0])

    def _after_marker(self, several: bool) -> str:
        """The expression for all that follows the first marker, in terms of the rule `call`."""
        gaps = self.gaps
        one = f"{gaps.after_start} call {gaps.before_end} {self._tag(self._tags.call_end)}"
        another = f"{gaps.between_calls} {self._tag(self._tags.call_start)} {one}"
        return f"{one} ({another})*" if several else one
