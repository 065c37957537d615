"""Rewrites a schema for llguidance, less the keywords that it cannot express.

The result allows every value that the schema does. The validator catches the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Set
from contextlib import suppress
from typing import Any

from moe_gateway.replies.schemas.keywords import REFERENCES, Schema, valid_keywords
from moe_gateway.replies.schemas.patterns import (
    MAX_PATTERN_CHARS,
    MAX_UNROLLED,
    Pattern,
    UnreadablePattern,
    read_pattern,
)
from moe_gateway.replies.schemas.references import References
from moe_gateway.replies.schemas.string_formats import FORMAT_PATTERNS

# One keyword of one part of a schema, by the part's id(). llguidance takes many keywords only with
# some values or beside some others, which only a trial shows.
Doubt = tuple[int, str]

MAX_COUNTED_CHARS = 8192  # the lexer keeps a state for each character that it counts
INEXPRESSIBLE = frozenset(
    {"contains", "dependencies", "dependentRequired", "dependentSchemas", "if", "not"}
    | {"propertyNames", "unevaluatedItems", "unevaluatedProperties", "uniqueItems"}
)
_BESIDE = "the keywords beside a recursive $ref"
_UNIONS = ("allOf", "anyOf", "oneOf")
_ORDERING = frozenset({"properties", *REFERENCES, *_UNIONS})
_COUNTS = ("minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_PART_CHARS = 30  # charged for each part, besides its texts
_MAX_ALIASES = 50
_FORMATS = {source: read_pattern(source) for source in FORMAT_PATTERNS.values()}


def regular_pattern(source: str) -> Pattern | None:
    """The pattern for llguidance, or None if no lexer can follow it."""
    with suppress(UnreadablePattern):
        pattern = _FORMATS.get(source) or read_pattern(source)
        if pattern.regular and pattern.unrolled <= MAX_UNROLLED:
            return pattern
    return None


def pattern_sources(given: Schema) -> dict[str, str]:
    """The patterns that a string must match, by the keyword that asks for each."""
    sources = {"pattern": given["pattern"]} if "pattern" in given else {}
    if given.get("format") in FORMAT_PATTERNS:
        sources["format"] = FORMAT_PATTERNS[given["format"]]
    return sources


def literal_chars(value: object) -> int:
    """About the length of the value as ASCII JSON, without the memory that writing it takes."""
    if isinstance(value, str):
        return 3 + len(value) * (1 if value.isascii() and value.isprintable() else 6)
    if isinstance(value, dict):
        return 3 + sum(map(literal_chars, value)) + sum(map(literal_chars, value.values()))
    if isinstance(value, list):
        return 3 + sum(map(literal_chars, value))
    return 1 + len(repr(value))


def is_unicode(value: object) -> bool:
    """Whether the value is valid Unicode.

    JSON can spell half of a surrogate pair, which no model can write.
    """
    return not isinstance(value, str) or value.encode(errors="ignore").decode() == value


class Relaxation:
    """A copy of a schema without the keywords that a grammar cannot express.

    `result` holds only the definitions that it uses. `spend` is told its size as it grows.
    """

    def __init__(
        self,
        schema: Schema,
        references: References,
        without: Set[Doubt],
        spend: Callable[[int], None],
    ) -> None:
        self.doubts: list[Doubt] = []  # those that the result has
        self.left_out: set[str] = set()
        self._references = references
        self._without = without
        self._spend = spend
        self._numbers: dict[int, int] = {}  # of the definitions, by id()
        self._targets: list[Schema | bool] = []
        self.result: Schema = {"allOf": [self._part(schema)]}
        # The list grows as it is read.
        definitions = {str(number): self._part(part) for number, part in enumerate(self._targets)}
        if definitions:
            self.result["$defs"] = definitions

    def _keeps(self, part: Schema, keyword: str) -> bool:
        if (id(part), keyword) in self._without:
            self.left_out.add(keyword)
            return False
        self.doubts.append((id(part), keyword))
        return True

    def _part(self, part: Any) -> Any:
        if not isinstance(part, dict):
            self._spend(_PART_CHARS // 5)
            return part is not False
        self._spend(_PART_CHARS + len(part))
        given = valid_keywords(part)
        self.left_out |= INEXPRESSIBLE.intersection(given)
        reference = self._reference(part)
        own = self._literals(part, given) | self._numeric(part, given)
        own |= self._array(given) | self._object(part, given)
        own |= self._string(part, given)
        unions = {key: [self._part(p) for p in given[key]] for key in _UNIONS if key in given}
        if "pattern" in own and "format" in own:
            unions.setdefault("allOf", []).append({"pattern": own.pop("format")})
        elif "format" in own:
            own["pattern"] = own.pop("format")
        if reference and (own or unions) and not self._keeps(part, _BESIDE):
            return reference
        # Properties are written in the order in which llguidance meets them.
        inherits_first = next((key for key in given if key in _ORDERING), "") != "properties"
        if "properties" in given and inherits_first:
            return reference | unions | own
        return own | reference | unions

    def _reference(self, part: Schema) -> Schema:
        keyword = next((keyword for keyword in REFERENCES if keyword in part), None)
        if keyword is None:
            return {}
        target = self._references.target(part, keyword)
        if target is None or self._is_endless(target):
            self.left_out.add(keyword)
            return {}
        if not self._keeps(part, "$ref"):
            return {}
        if id(target) not in self._numbers:
            self._numbers[id(target)] = len(self._targets)
            self._targets.append(target)
        return {"$ref": f"#/$defs/{self._numbers[id(target)]}"}

    def _is_endless(self, target: object) -> bool:
        for _ in range(_MAX_ALIASES):
            if not isinstance(target, dict):
                return False
            self._spend(1)
            target = self._references.target(target)
        return True

    def _literals(self, part: Schema, given: Schema) -> Schema:
        own = {"type": given["type"]} if "type" in given else {}
        for keyword in ("const", "enum"):
            if keyword in given and self._keeps(part, keyword):
                self._spend(literal_chars(given[keyword]))
                own[keyword] = given[keyword]
        if "enum" in own:
            own["enum"] = list(filter(is_unicode, own["enum"]))
        return own

    def _numeric(self, part: Schema, given: Schema) -> Schema:
        own = {keyword: int(given[keyword]) for keyword in _COUNTS if keyword in given}
        for bound, exclusive in _BOUNDS.items():
            if bound in given:
                own[exclusive if given.get(exclusive) is True else bound] = given[bound]
            if not isinstance(given.get(exclusive, False), bool):
                own[exclusive] = given[exclusive]
        if "multipleOf" in given:
            own["multipleOf"] = given["multipleOf"]
        self._spend(literal_chars(own))
        return {keyword: value for keyword, value in own.items() if self._keeps(part, keyword)}

    def _string(self, part: Schema, given: Schema) -> Schema:
        own: Schema = {}
        for keyword, source in pattern_sources(given).items():
            if (text := self._pattern(source, keyword)) is not None:
                own[keyword] = text
        if "minLength" in given:
            own["minLength"] = min(int(given["minLength"]), MAX_COUNTED_CHARS)
        if given.get("maxLength", 0) > MAX_COUNTED_CHARS:
            self.left_out.add("maxLength")
        elif "maxLength" in given:
            own["maxLength"] = int(given["maxLength"])
        return {keyword: value for keyword, value in own.items() if self._keeps(part, keyword)}

    def _pattern(self, source: str, keyword: str) -> str | None:
        pattern = regular_pattern(source)
        self._spend(len(pattern.text) if pattern else min(len(source), MAX_PATTERN_CHARS))
        if pattern is None:
            self.left_out.add(keyword)
            return None
        return pattern.text

    def _array(self, given: Schema) -> Schema:
        prefix = given.get("prefixItems")
        rest = given.get("items")
        if isinstance(rest, list):  # before draft 2020-12
            prefix = rest
            rest = given.get("additionalItems")
        own: Schema = {"prefixItems": [self._part(item) for item in prefix]} if prefix else {}
        return own if rest is None else own | {"items": self._part(rest)}

    def _object(self, part: Schema, given: Schema) -> Schema:
        own: Schema = {}
        if "properties" in given:
            self._spend(literal_chars(list(given["properties"])))
            own["properties"] = {key: self._part(p) for key, p in given["properties"].items()}
        if "required" in given:
            self._spend(literal_chars(given["required"]))
            own["required"] = given["required"]
        if "additionalProperties" in given:
            own["additionalProperties"] = self._part(given["additionalProperties"])
        if patterns := given.get("patternProperties"):
            parts = [self._part(inner) for inner in patterns.values()]
            texts = [self._pattern(source, "patternProperties") for source in patterns]
            distinct = len(set(texts) - {None}) == len(texts)
            if distinct and self._keeps(part, "patternProperties"):
                own["patternProperties"] = dict(zip(texts, parts, strict=True))
            elif "additionalProperties" in own:  # any other key may be one of the patterns'
                own["additionalProperties"] = {"anyOf": [*parts, own["additionalProperties"]]}
        return own
