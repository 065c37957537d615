"""The keywords of JSON Schema, and what each takes. Clients mix the drafts, so all count."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

Schema = dict[str, Any]

ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})

# These take one schema, a list of them, or an object whose members are schemas.
SINGLES = frozenset(
    {"additionalItems", "additionalProperties", "contains", "else", "if", "items", "not"}
    | {"propertyNames", "then", "unevaluatedItems", "unevaluatedProperties"}
)
LISTS = frozenset({"allOf", "anyOf", "oneOf", "items", "prefixItems"})
MAPS = frozenset(
    {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
)
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")

_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_TYPE_NAMES |= {type(None): "null", list: "array", dict: "object"}


def type_name(value: object) -> str:
    return _TYPE_NAMES[type(value)]


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def subschemas(schema: Schema) -> Iterator[tuple[str, str | int | None, Schema]]:
    """The objects that `schema` holds as schemas, each with its keyword and its place in that."""
    for keyword, value in schema.items():
        if isinstance(value, dict) and keyword in SINGLES:
            yield keyword, None, value
        elif isinstance(value, dict) and keyword in MAPS:
            yield from ((keyword, k, part) for k, part in value.items() if isinstance(part, dict))
        elif isinstance(value, list) and keyword in LISTS:
            yield from (
                (keyword, n, part) for n, part in enumerate(value) if isinstance(part, dict)
            )


def malformed(keyword: str, value: object) -> str | None:
    """What the keyword takes, if `value` is not that. Schemas inside it are not looked into."""
    if keyword not in _SHAPES:
        return None
    description, fits = _SHAPES[keyword]
    return None if fits(value) else description


def valid_keywords(schema: Schema) -> Schema:
    return {keyword: value for keyword, value in schema.items() if not malformed(keyword, value)}


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)


def _is_schema_list(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_schema, value))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value % 1 == 0


def _is_names(value: object) -> bool:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        return False
    return len(set(value)) == len(value)


def _is_type(value: object) -> bool:
    names = listed(value)
    return bool(names) and _is_names(names) and ALL_TYPES.issuperset(names)


def _object_of(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(fits, value.values()))


_TEXTS = (*REFERENCES, "$schema", "description", "format", "pattern", "title")
_COUNTS = [
    end + counted
    for end in ("min", "max")
    for counted in ("Contains", "Items", "Length", "Properties")
]
_SHAPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(SINGLES, ("a schema", _is_schema)),
    **dict.fromkeys(LISTS, ("a list of one or more schemas", _is_schema_list)),
    **dict.fromkeys(MAPS, ("an object of schemas", _object_of(_is_schema))),
    **dict.fromkeys(_TEXTS, ("a string", lambda value: isinstance(value, str))),
    **dict.fromkeys(_COUNTS, ("a whole number of at least 0", _is_count)),
    **dict.fromkeys(("minimum", "maximum"), ("a number", _is_number)),
    **dict.fromkeys(  # draft 4 has true and false here
        ("exclusiveMinimum", "exclusiveMaximum"),
        ("a number", lambda value: isinstance(value, int | float)),
    ),
    "dependencies": (
        "an object of schemas or of lists of names",
        _object_of(lambda value: _is_schema(value) or _is_names(value)),
    ),
    "dependentRequired": ("an object of lists of names", _object_of(_is_names)),
    "enum": ("a list", lambda value: isinstance(value, list)),
    "items": ("a schema", lambda value: _is_schema(value) or _is_schema_list(value)),
    "multipleOf": ("a number above 0", lambda value: _is_number(value) and value > 0),
    "required": ("a list of different names", _is_names),
    "type": (f"one of {', '.join(sorted(ALL_TYPES))}, or a list of them", _is_type),
    "uniqueItems": ("true or false", lambda value: isinstance(value, bool)),
}
