"""The grammar of a reply after its reasoning: calls in the model's own syntax, JSON, or text."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from moe_gateway.replies.formats import CALL_END, ReplyFormat
from moe_gateway.replies.lark import json_rule, quoted
from moe_gateway.replies.schemas import Schema, Tool
from moe_gateway.replies.xml_grammar import SHARED_RULES, FunctionGrammar

_OBJECT: Schema = {"type": "object"}
_OPEN_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties")


class ReplyGrammar:
    """Each `allow_` adds one kind of reply."""

    def __init__(self, format: ReplyFormat, special: Mapping[str, int]) -> None:
        self._format = format
        self._special = special
        self._replies: list[str] = []
        self._rules = [r"GAP: /[ \n]{1,4}/"]
        self.notes: list[str] = []

    def lark(self) -> str:
        return "\n".join([f"start: {' | '.join(self._replies)}", *self._rules]) + "\n"

    def allow_json(self, schema: Schema) -> None:
        self._replies.append(self._json_answer(schema))

    def allow_calls(self, tools: Sequence[tuple[Tool, bool]], several: bool) -> None:
        """Each tool comes with whether its schema is to be enforced."""
        names = [self._tool(f"tool{n}", *item) for n, item in enumerate(tools)]
        self._rules.append(f"call: {' | '.join(names)}")
        start = self._tag(self._format.markers[0])
        if self._format.body == "list":
            rest = '"[" call' + ' (", " call)*' * several + ' "]"'
        else:
            one = f'"\\n" call "\\n" {self._tag(CALL_END)}'
            rest = one + f' ("\\n" {start} {one})*' * several
        if self._format.body == "xml":
            self._rules += SHARED_RULES
        self._rules.append(f"calls: {rest}")  # all that follows the first marker
        self._replies.append(f"GAP? {start} calls")

    def allow_text(self) -> None:
        """Any text, which a marker may turn into the calls of `allow_calls`."""
        markers = self._format.markers
        tokens = [self._tag(marker) for marker in markers if marker in self._special]
        # A marker's plain spelling must start calls too, because the parser cannot tell them apart.
        spelled = " | ".join(quoted(marker) for marker in markers)
        choices = ["SPELLED", *(f"TAIL? {token}" for token in tokens)]
        self._rules += [
            f"SPELLED: /[^>]*/ ({spelled})",
            "PART: /[^>]*>/ & ~SPELLED",  # text is cut at each >, for the worker's slices
            "TAIL: /[^>]+/",
            f"marked: {' | '.join(choices)}",
            r"MENTION: /[^\n<{\[]/",
        ]
        self._replies = ["(PART | marked MENTION)* (TAIL? | marked calls)"]

    def _tool(self, name: str, tool: Tool, enforce: bool) -> str:
        if self._format.body == "xml":
            function = FunctionGrammar(name, tool, enforce)
            self._rules += function.rules
            self._note(f"the tool {tool.name!r}", function.gaps)
        else:
            head = quoted(f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "arguments": ')
            self._rules.append(f'{name}: {head} {self._json_arguments(tool, enforce)} "}}"')
        return name

    def _json_answer(self, schema: Schema) -> str:
        rule, why = json_rule(schema, schema, _OBJECT if schema.get("type") == "object" else {})
        self._note("the response format", [why])
        return f"GAP? {rule}"

    def _json_arguments(self, tool: Tool, enforce: bool) -> str:
        schema = _arguments(tool.parameters) if enforce else _OBJECT
        rule, why = json_rule(schema, tool.parameters, _OBJECT)
        self._note(f"the tool {tool.name!r}", [why])
        return rule

    def _tag(self, text: str) -> str:
        return f"<[{self._special[text]}]>" if text in self._special else quoted(text)

    def _note(self, subject: str, gaps: list[str]) -> None:
        if why := next(filter(None, gaps), ""):
            self.notes.append(f"the grammar enforces only part of the schema of {subject}: {why!r}")


def _arguments(schema: Schema) -> Schema:
    """Parameters that the schema merely tolerates are left out: small models invent them."""
    declared, required = schema.get("properties"), schema.get("required")
    listed = isinstance(declared, dict) and all(
        key in declared for key in (required if isinstance(required, list) else ())
    )
    if listed and not any(word in schema for word in _OPEN_KEYWORDS):
        schema = {"additionalProperties": False} | schema
    return schema | _OBJECT
