"""The grammar of one tool's arguments, in a format whose strings are not escaped."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

from moe_gateway.replies.grammars.lark import Rules, quoted, slashed
from moe_gateway.replies.grammars.raw_text import RawText
from moe_gateway.replies.grammars.reply import unless_strict
from moe_gateway.replies.grammars.trials import GrammarTooLarge
from moe_gateway.replies.schemas.keywords import (
    ALL_TYPES,
    Schema,
    listed,
    type_name,
    valid_keywords,
)
from moe_gateway.replies.schemas.parameters import Parameters
from moe_gateway.replies.schemas.patterns import MAX_PATTERN_CHARS
from moe_gateway.replies.schemas.references import References
from moe_gateway.replies.schemas.relaxation import (
    INEXPRESSIBLE,
    MAX_COUNTED_CHARS,
    is_unicode,
    literal_chars,
    pattern_sources,
    regular_pattern,
)
from moe_gateway.replies.schemas.tools import Tool

# One way to fit a schema: parts whose own keywords all hold, with a branch chosen in each union.
Case = list[Schema]

MAX_UNORDERED = 64  # the bits of a rule's parameter
_MAX_CASES = 1000
_MAX_DEPTH = 50
_STEP_CHARS = 20  # the work of a step here, as characters written
_ACROSS = INEXPRESSIBLE | {"minProperties", "maxProperties", "patternProperties", "const", "enum"}


class ArgumentGrammar(ABC):
    """Keys and values follow each other, and each value ends in the closer of `text`. A value that
    is no string is JSON."""

    states_types = False  # a value says whether it is a string, so no string can pass for another

    def __init__(self, rules: Rules, tool: Tool, text: RawText) -> None:
        self._text = text
        self._rules = rules
        self._tool = tool
        self._references = References(tool.parameters)

    @cached_property
    def _parameters(self) -> Parameters:
        return Parameters(self._tool.parameters)

    def call(self, name: str, enforce: bool) -> str:
        """The expression for a call, which with `enforce` fits the schema if any call can. The
        names of new rules begin with `name`."""
        if enforce and (bodies := self._bodies(name)):
            return self._call(" | ".join(bodies))
        return unless_strict(self._call(self._any_arguments()), self._tool)

    def _any_arguments(self) -> str:
        return f"({self._key(None)} {self._text.rule})*"

    @abstractmethod
    def _call(self, body: str) -> str:
        """The expression for a call with these arguments, without its tags."""

    @abstractmethod
    def _key(self, key: str | None) -> str:
        """The expression for all that comes before this key's value. None stands for any key."""

    def _cases(self, schema: object, path: tuple[int, ...] = ()) -> list[Case]:
        if not isinstance(schema, dict) or id(schema) in path or len(path) > _MAX_DEPTH:
            return [] if schema is False else [[]]
        self._rules.spend(_STEP_CHARS + len(schema))
        given = valid_keywords(schema)
        target = self._references.target(schema)
        if target is None and "$ref" in given:
            self._rules.left_out.add("$ref")
        factors = [[part] for part in (target, *given.get("allOf", ()))]
        factors += [given[keyword] for keyword in ("anyOf", "oneOf") if keyword in given]
        cases = [[given]]
        for branches in factors:
            choices = [case for part in branches for case in self._cases(part, (*path, id(schema)))]
            if len(cases) * len(choices) > _MAX_CASES:
                raise GrammarTooLarge(f"has a union of more than {_MAX_CASES:,} cases")
            self._rules.spend(sum(len(case) + len(choice) for case in cases for choice in choices))
            cases = [case + choice for case in cases for choice in choices]
        return cases

    def _bodies(self, name: str) -> list[str]:
        cases = self._cases(self._tool.parameters)
        declared = self._keys([part for case in cases for part in case], "properties")
        # A case allows the keys of the others too, unless they are too many to come in any order.
        shared = declared if len(declared) <= MAX_UNORDERED else []
        bodies = (self._body(f"{name}_{n}", case, shared) for n, case in enumerate(cases))
        return [body for body in bodies if body is not None]

    def _keys(self, case: Case, keyword: str) -> list[str]:
        self._rules.spend(sum(1 + len(part.get(keyword, ())) for part in case))
        return list(dict.fromkeys(key for part in case for key in part.get(keyword, ())))

    def _body(self, name: str, case: Case, shared: list[str]) -> str | None:
        """The grammar of a call's parameters.

        Parameters come in any order, each at most once, and the required ones all come.
        """
        for part in case:
            self._rules.left_out |= {keyword for keyword in _ACROSS if keyword in part}
        required = self._keys(case, "required")
        keys = dict.fromkeys([*required, *self._keys(case, "properties"), *shared])
        names = [self._parameter(key, case) for key in keys]
        if None in names[: len(required)]:
            return None
        other = ""
        if not keys or any(map(_invites_others, case)):
            value = self._value([_schema_of(None, part) for part in case], None)
            other = f"{self._key(None)} ({value})" if value else ""
        return self._sequence(name, list(filter(None, names)), len(required), other)

    def _sequence(self, name: str, parameters: list[str], needed: int, other: str) -> str:
        """The parameters, of which the first are needed, and then any number of `other`."""
        others = f"({other})*" if other else ""
        return f"{self._each_once(name, parameters, needed)} {others}"

    def _each_once(self, name: str, parameters: list[str], needed: int) -> str:
        if not 0 < len(parameters) <= MAX_UNORDERED:
            return " ".join([*parameters[:needed], *(f"{p}?" for p in parameters[needed:])]) or '""'
        choices = [f"{p} {name}::set_bit({n}) %if bit_clear({n})" for n, p in enumerate(parameters)]
        done = f'"" %if is_ones([0:{needed}])' if needed else '""'
        self._rules.add(f"{name}::_ : " + "\n  | ".join([done, *choices]))
        return f"{name}::0"

    def _parameter(self, key: str, case: Case) -> str | None:
        value = self._value([_schema_of(key, part) for part in case], key)
        return value and self._rules.named("parameter", f"{self._key(key)} ({value})")

    def _value(self, schemas: list[object], key: str | None) -> str | None:
        """A value that fits all of the schemas, and its closer. The parser takes its type from the
        key."""
        readable = ALL_TYPES if key is None else self._parameters.types(key)
        self._rules.spend(_STEP_CHARS + len(schemas))
        if any(schema is False for schema in schemas):
            return None
        whole: Schema = {"allOf": [part for part in schemas if isinstance(part, dict)] or [{}]}
        if "string" not in readable:
            return self._json(whole)
        choices: list[str] = []
        others: set[str] = set()
        for case in self._cases(whole):
            types = readable & self._types(case)
            if "string" in types:
                choices += self._strings(case)
            others |= types - {"string"}
        if self._text.rule in choices and not self.states_types:
            return self._text.rule
        if others == {"null"}:
            choices.append(self._null())
        elif others and (rule := self._json(whole | {"type": sorted(others)})):
            choices.append(rule)
        return " | ".join(dict.fromkeys(choices)) or None

    def _string(self, terminal: str) -> str:
        return self._text.closed(self._rules, terminal)

    def _null(self) -> str:
        return self._string('"null"')

    def _json(self, schema: Schema) -> str | None:
        rule = self._rules.json(schema, self._references)
        return rule and f"{rule} {self._text.closer}"

    def _types(self, case: Case) -> frozenset[str]:
        types = ALL_TYPES
        for part in case:
            self._rules.spend(_STEP_CHARS)
            self._rules.left_out |= INEXPRESSIBLE.intersection(part)
            if "type" in part:
                types &= _with_integers(set(listed(part["type"])))
            for options in _options(part):
                self._rules.spend(literal_chars(options))
                types &= _with_integers(set(map(type_name, options)))
        return types

    def _strings(self, case: Case) -> list[str]:
        """Rules for the strings that fit, each with its closer."""
        lists = [_texts(options) for part in case for options in _options(part)]
        count = self._count(case)
        if count is None or not all(lists):
            return []
        limits = [f"({' | '.join(map(quoted, texts))})" for texts in lists]
        wanted = [found for part in case for found in self._patterns(part)]
        if count:
            wanted.append(("maxLength", f"/(?s:.){count}/"))
        for keyword, limit in wanted:
            if limit and self._rules.compiles(" & ".join([*limits, limit, self._text.pattern])):
                limits.append(limit)
            else:
                self._rules.left_out.add(keyword)
        if not limits:
            return [self._text.rule]
        texts = [" & ".join([*limits, self._text.terminal])]
        if limits == [f"/(?s:.){count}/"]:  # some of the same, but simple enough for the slices
            texts.append(f"/[^<]{count}/")
        return list(map(self._string, texts))

    def _count(self, case: Case) -> str | None:
        """The allowed lengths as a repeat: empty for any, and None for none."""
        least = int(max(part.get("minLength", 0) for part in case))
        most = min((int(part["maxLength"]) for part in case if "maxLength" in part), default=None)
        if most is not None and most <= MAX_COUNTED_CHARS:
            return f"{{{least},{most}}}" if least <= most else None
        if most is not None:
            self._rules.left_out.add("maxLength")
        return f"{{{min(least, MAX_COUNTED_CHARS)},}}" if least else ""

    def _patterns(self, part: Schema) -> Iterator[tuple[str, str | None]]:
        """Keywords with their terminals, or with None where no lexer can follow them."""
        for keyword, source in pattern_sources(part).items():
            self._rules.spend(min(len(source), MAX_PATTERN_CHARS))
            pattern = regular_pattern(source)
            yield keyword, slashed(pattern.whole(padding="(?s:.*)")) if pattern else None


def _schema_of(key: str | None, part: Schema) -> object:
    """What one part of a tool's schema asks of a parameter. None stands for any undeclared one."""
    if key in part.get("properties", ()):
        return part["properties"][key]
    others = part.get("additionalProperties", True)
    if patterns := part.get("patternProperties"):
        return {"anyOf": [*patterns.values(), others]}
    return others


def _invites_others(part: Schema) -> bool:
    """Whether the schema asks for undeclared parameters.

    Parameters that a schema merely tolerates are left out: small models invent them.
    """
    return bool(part.get("patternProperties") or part.get("additionalProperties"))


def _options(part: Schema) -> list[list[object]]:
    """The part's `const` and its `enum`, as lists."""
    return [
        [part[key]] if key == "const" else part[key] for key in ("const", "enum") if key in part
    ]


def _texts(options: list[object]) -> list[str]:
    return [option for option in options if isinstance(option, str) and is_unicode(option)]


def _with_integers(types: set[str]) -> set[str]:
    return types | {"integer"} if "number" in types else types
