"""The grammar of DSML. A tag has a special token inside it, so the text before a tag runs up to
that token as one lexeme."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from moe_gateway.replies.formats.dsml.tags import IS_STRING, MARK, DsmlTags
from moe_gateway.replies.formats.tagged.grammar import TaggedGrammar
from moe_gateway.replies.grammars.arguments import ArgumentGrammar
from moe_gateway.replies.grammars.lark import Rules, quoted, tag
from moe_gateway.replies.grammars.raw_text import RawText, text_without
from moe_gateway.replies.markdown import SENTENCE_ENDS
from moe_gateway.replies.schemas.keywords import Schema
from moe_gateway.replies.schemas.tools import Tool

_ANY_KEY = r'/[^<>"\s][^<>"\n]{0,99}/'
_ANY_JSON = "%json {}"
_AS_STRING = quoted(f'{IS_STRING}true">')
_AS_JSON = quoted(f'{IS_STRING}false">')
_UNTAGGED = text_without(f"<{MARK}", f"</{MARK}")


def _tagged(rules: Rules, special: Mapping[str, int], text: str, after: str = "") -> str:
    """The expression for a text with one mark in it, `after` what matches that terminal."""
    before, _, rest = text.partition(MARK)
    start = f"({after}) {quoted(before)}" if after else quoted(before)
    if MARK in special:
        return f"{rules.named('BEFORE_MARK', start)} {tag(MARK, special)} {quoted(rest)}"
    return f"{rules.named('WITH_MARK', f'{start} {quoted(MARK)}')} {quoted(rest)}"


class DsmlGrammar(TaggedGrammar):
    _tags: DsmlTags

    def allow_text(self) -> None:
        start = self._tags.list_start
        unended = rf"{self._text.terminal} & /(?s:.*)[^\n{SENTENCE_ENDS}]/"
        self._rules.add(
            f"marked: {self._marked(start, self._text.terminal)}",
            r"MENTION: /[^\n<]/",  # the marker was only named
            f"PROSE: {self._text.terminal} & /(?s:.+)/",
            # Calls inside a sentence may be an example. The model shows which by going on or not.
            f"doubtful: {self._marked(start, unended)} calls (marked (MENTION | calls))* PROSE?",
        )
        self._replies = ["(marked MENTION)* (PROSE? | marked calls | doubtful)"]

    @cached_property
    def _text(self) -> RawText:
        closer = self._tags.value_end
        text = RawText("raw_text", "RAW_ANY", _UNTAGGED, self._marked(closer))
        self._rules.add(
            f"{text.terminal}: {text.pattern}",
            f"{text.rule}: {_AS_STRING} {self._marked(closer, text.terminal)}",
        )
        return text

    def _call(self, name: str, tool: Tool, enforce: bool) -> str:
        return _PairGrammar(self._rules, tool, self._text, self._tags, self._special).call(
            name, enforce
        )

    def _first_marker(self) -> str:
        return self._marked(self._tags.list_start)

    def _after_marker(self, several: bool) -> str:
        start, end, last = (
            self._marked(f"\n{text}")
            for text in (self._tags.call_start, self._tags.call_end, self._tags.list_end)
        )
        return rf'({start} call "\n"? {end}){"+" if several else ""} {last}'

    def _marked(self, text: str, after: str = "") -> str:
        return _tagged(self._rules, self._special, text, after)


class _PairGrammar(ArgumentGrammar):
    """A value's expression starts with the rest of its tag, which says whether it is a string."""

    states_types = True

    def __init__(
        self, rules: Rules, tool: Tool, text: RawText, tags: DsmlTags, special: Mapping[str, int]
    ) -> None:
        super().__init__(rules, tool, text)
        self._tags = tags
        self._special = special

    def _any_arguments(self) -> str:
        other = f"{_AS_JSON} {self._rules.named('json', _ANY_JSON)} {self._text.closer}"
        return f"({self._key(None)} ({self._text.rule} | {other}))*"

    def _call(self, body: str) -> str:
        return quoted(f'{self._tool.name}">') + f" ({body})"

    def _key(self, key: str | None) -> str:
        opener = _tagged(self._rules, self._special, f"\n{self._tags.value_start}")
        return f"{opener} {_ANY_KEY if key is None else quoted(key)}"

    def _string(self, terminal: str) -> str:
        return f"{_AS_STRING} {_tagged(self._rules, self._special, self._tags.value_end, terminal)}"

    def _null(self) -> str:
        return f'{_AS_JSON} "null" {self._text.closer}'

    def _json(self, schema: Schema) -> str | None:
        rule = super()._json(schema)
        return rule and f"{_AS_JSON} {rule}"
