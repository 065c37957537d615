"""The grammar of GLM's calls. GLM-4.5 ends a line after each part, and GLM-4.7 does not."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from moe_gateway.replies.formats.glm.tags import KEY, KEY_END, VALUE, VALUE_END
from moe_gateway.replies.formats.tagged.grammar import Gaps, TaggedGrammar
from moe_gateway.replies.formats.tagged.raw_reader import NAME_CHARS
from moe_gateway.replies.grammars.arguments import ArgumentGrammar
from moe_gateway.replies.grammars.lark import Rules, quoted, tag
from moe_gateway.replies.grammars.raw_text import RawText
from moe_gateway.replies.schemas.tools import Tool

_BREAK = r'"\n"?'
_ANY_KEY = r"/[^<>\s][^<>\n]{0,99}/"


class GlmGrammar(TaggedGrammar):
    call_initials = NAME_CHARS
    gaps = Gaps("", _BREAK, _BREAK)

    @cached_property
    def _text(self) -> RawText:
        return RawText.add(self._rules, self._special, VALUE_END, VALUE)

    def _call(self, name: str, tool: Tool, enforce: bool) -> str:
        return _PairGrammar(self._rules, tool, self._text, self._special).call(name, enforce)


class _PairGrammar(ArgumentGrammar):
    def __init__(self, rules: Rules, tool: Tool, text: RawText, special: Mapping[str, int]) -> None:
        super().__init__(rules, tool, text)
        self._before_key = f"{_BREAK} {tag(KEY, special)}"
        self._after_key = f"{tag(KEY_END, special)} {_BREAK} {tag(VALUE, special)}"

    def _call(self, body: str) -> str:
        return f"{quoted(self._tool.name)} ({body})"

    def _key(self, key: str | None) -> str:
        return f"{self._before_key} {_ANY_KEY if key is None else quoted(key)} {self._after_key}"
