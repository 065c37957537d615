"""The grammar of Gemma 4's calls."""

from __future__ import annotations

from functools import cached_property
from itertools import count

from moe_gateway.replies.formats.gemma.tags import CALL, QUOTE, spell_key
from moe_gateway.replies.formats.tagged.grammar import Gaps, TaggedGrammar
from moe_gateway.replies.formats.tagged.raw_reader import NAME_CHARS
from moe_gateway.replies.grammars.arguments import MAX_UNORDERED, ArgumentGrammar, Case
from moe_gateway.replies.grammars.lark import Rules, quoted
from moe_gateway.replies.grammars.raw_text import RawText
from moe_gateway.replies.schemas.keywords import Schema
from moe_gateway.replies.schemas.tools import Tool

_ANY_KEY = r"/[A-Za-z0-9_$@.\/-]{1,100}:/"
_NUMBER = r"/-?(0|[1-9][0-9]{0,40})(\.[0-9]{1,40})?([eE][-+]?[0-9]{1,2})?/"
_MAX_DEPTH = 20
# A container with one of these is written as JSON, for llguidance to constrain.
_NEED_JSON = frozenset(
    {"const", "enum", "minProperties", "maxProperties", "patternProperties", "prefixItems"}
)


class GemmaGrammar(TaggedGrammar):
    call_initials = NAME_CHARS + ":"
    gaps = Gaps("", "", "")

    @cached_property
    def _text(self) -> RawText:
        text = RawText.add(self._rules, self._special, QUOTE)
        self._rules.add(
            f'any_value: {text.closer} {text.rule} | {_NUMBER} | "true" | "false" | "null"'
            ' | "[" (any_value ("," any_value)*)? "]" | "{" any_members "}"',
            f'any_members: ({_ANY_KEY} any_value ("," {_ANY_KEY} any_value)*)?',
        )
        return text

    def _call(self, name: str, tool: Tool, enforce: bool) -> str:
        return _ValueGrammar(self._rules, tool, self._text, name).call(name, enforce)


class _ValueGrammar(ArgumentGrammar):
    """Here each value shows its own type, and objects and arrays have the format's own syntax."""

    def __init__(self, rules: Rules, tool: Tool, text: RawText, name: str) -> None:
        super().__init__(rules, tool, text)
        self._names = (f"{name}_part{number}" for number in count())
        self._depth = 0
        self._reused: set[str | None] = set()
        # By the id() of the schemas, which are kept so that it stays theirs.
        self._values: dict[tuple[int, ...], tuple[str | None, list[Schema]]] = {}

    def _any_arguments(self) -> str:
        return "any_members"

    def _call(self, body: str) -> str:
        start = quoted(f"{CALL}{self._tool.name}{{")
        return f'{start} ({body}) "}}"'

    def _key(self, key: str | None) -> str:
        return _ANY_KEY if key is None else quoted(f"{spell_key(key)}:")

    def _sequence(self, name: str, parameters: list[str], needed: int, other: str) -> str:
        """As in the base, with commas between."""
        others = f'("," {other})*' if other else ""
        if len(parameters) > MAX_UNORDERED:
            starts = self._in_order(name, parameters, needed)
        elif parameters:
            self._each_once(name, [f'"," {parameter}' for parameter in parameters], needed)
            starts = [f"{parameter} {name}::{1 << n:#x}" for n, parameter in enumerate(parameters)]
        else:
            starts = []
        if other and not needed:
            starts.append(other)
        if not starts:
            return '""'
        return f"(({' | '.join(starts)}) {others}){'' if needed else '?'}"

    def _in_order(self, name: str, parameters: list[str], needed: int) -> list[str]:
        """The ways in which parameters that keep their order can start."""
        self._rules.add(f'{name}_from{len(parameters)}: ""')
        for n, parameter in enumerate(parameters):
            optional = "" if n < needed else "?"
            self._rules.add(f'{name}_from{n}: ("," {parameter}){optional} {name}_from{n + 1}')
        firsts = parameters[:1] if needed else parameters
        return [f"{parameter} {name}_from{n + 1}" for n, parameter in enumerate(firsts)]

    def _value(self, schemas: list[object], key: str | None) -> str | None:
        if any(schema is False for schema in schemas):
            return None
        parts = [part for part in schemas if isinstance(part, dict) and part]
        if not parts:
            return "any_value"
        ids = tuple(map(id, parts))
        if ids in self._values:
            rule, _ = self._values[ids]
            self._reused.add(rule)
            return rule
        name = next(self._names)
        self._values[ids] = name, parts  # for a reference that comes back here
        self._depth += 1
        expression = self._choices({"allOf": parts})
        self._depth -= 1
        rule = self._rules.named("value", expression) if expression else None  # tools share these
        if name in self._reused:
            self._rules.add(f"{name}: {rule or quoted('null')}")
        self._values[ids] = rule, parts
        return rule

    def _choices(self, whole: Schema) -> str | None:
        if self._depth > _MAX_DEPTH:
            return self._rules.json(whole, self._references)
        choices: list[str | None] = []
        in_json: set[str] = set()
        for case in self._cases(whole):
            for kind in sorted(self._types(case)):
                if kind == "string":
                    choices += (f"{self._text.closer} {text}" for text in self._strings(case))
                elif kind not in ("array", "object") or any(map(_needs_json, case)):
                    in_json.add(kind)
                else:
                    choices.append(self._array(case) if kind == "array" else self._object(case))
        if in_json:
            choices.append(self._rules.json(whole | {"type": sorted(in_json)}, self._references))
        return " | ".join(dict.fromkeys(filter(None, choices)))

    def _array(self, case: Case) -> str | None:
        least = int(max(part.get("minItems", 0) for part in case))
        most = min((int(part["maxItems"]) for part in case if "maxItems" in part), default=None)
        item = self._value([part.get("items", True) for part in case], None)
        if not item or most == 0 or (most is not None and most < least):
            return None if least else '"[" "]"'
        repeat = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f'{item} ("," {item}){repeat}'
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _object(self, case: Case) -> str | None:
        body = self._body(next(self._names), case, shared=[])
        return body and f'"{{" {body} "}}"'


def _needs_json(part: Schema) -> bool:
    return isinstance(part.get("items"), list) or not _NEED_JSON.isdisjoint(part)
