"""Qwen's XML calls: `<tool_call><function=NAME><parameter=KEY>value</parameter>...`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from moe_gateway.replies.calls import Calls
from moe_gateway.replies.formats.bare_values import as_text
from moe_gateway.replies.formats.base import NamedArguments
from moe_gateway.replies.formats.blocks import BlockReader
from moe_gateway.replies.formats.qwen_xml.grammar import SHARED_RULES, FunctionGrammar
from moe_gateway.replies.formats.qwen_xml.tags import (
    FUNCTION,
    FUNCTION_END,
    PARAMETER,
    PARAMETER_END,
)
from moe_gateway.replies.formats.tagged.format import TaggedFormat
from moe_gateway.replies.formats.tagged.grammar import TaggedGrammar
from moe_gateway.replies.formats.tagged.tags import CALL_END, CALL_START
from moe_gateway.replies.scanner import Scanner
from moe_gateway.replies.schemas.tools import Tool


class XmlGrammar(TaggedGrammar):
    def _call(self, name: str, tool: Tool, enforce: bool) -> str:
        return FunctionGrammar(self._rules, tool).call(name, enforce)

    def _after_marker(self, several: bool) -> str:
        self._rules.add(*SHARED_RULES)
        return super()._after_marker(several)


class QwenXml(TaggedFormat):
    name = "qwen-xml"
    precedence = 2
    grammar = XmlGrammar

    def is_taught_by(self, template_source: str) -> bool:
        return FUNCTION in template_source and PARAMETER in template_source

    def new_call_reader(self, scanner: Scanner, calls: Calls) -> BlockReader:
        return BlockReader(scanner, calls, self.tags, bare_start=FUNCTION, xml_drafts=True)

    def render_calls(self, calls: Sequence[NamedArguments]) -> str:
        return "\n".join(f"{CALL_START}\n{_function(*call)}\n{CALL_END}" for call in calls)


def _function(name: str, arguments: Mapping[str, object]) -> str:
    lines = [f"{FUNCTION}{name}>"]
    for key, value in arguments.items():
        lines += [f"{PARAMETER}{key}>", as_text(value), PARAMETER_END]
    return "\n".join([*lines, FUNCTION_END])
