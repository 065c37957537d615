"""What a tool's schema says about each parameter, through unions and local references."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from moe_gateway.replies.schemas import Schema, violation

ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})

_MAX_VISITS = 200  # references may be circular
_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_NAMES |= {list: "array", dict: "object"}
_HINTS = {"properties": "object", "items": "array", "minimum": "number", "maximum": "number"}
_HINTS |= dict.fromkeys(("pattern", "minLength", "maxLength", "format"), "string")


def type_name(value: object) -> str:
    return _NAMES[type(value)]


def resolve(root: Schema, reference: object) -> object:
    """None unless the reference names something inside `root`."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    if reference[1:2] not in ("", "/"):
        return None
    node: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            node = node[int(step) if isinstance(node, list) else step]
    except (LookupError, TypeError, ValueError):
        return None
    return node


class Parameters:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._declared: dict[str, list[object]] = {}
        for part in self._parts():
            if isinstance(properties := part.get("properties"), dict):
                for key, schema in properties.items():
                    self._declared.setdefault(key, []).append(schema)

    def __contains__(self, key: str) -> bool:
        return key in self._declared

    def types(self, key: str) -> frozenset[str]:
        found = [self._types(schema, iter(range(_MAX_VISITS))) for schema in self._schemas(key)]
        return frozenset().union(*(types for types in found if types != ALL_TYPES)) or ALL_TYPES

    def allows(self, key: str, document: str) -> bool:
        definitions = {k: v for k, v in self._root.items() if k in ("$defs", "definitions")}
        return violation({"anyOf": self._schemas(key), **definitions}, document) is None

    def _schemas(self, key: str) -> list[object]:
        """Patterns are not matched: an undeclared key may have the schema of any of them."""
        patterns = self._root.get("patternProperties")
        others = list(patterns.values()) if isinstance(patterns, dict) else []
        return self._declared.get(key) or [
            *others,
            self._root.get("additionalProperties", not others),
        ]

    def _parts(self) -> Iterator[Schema]:
        waiting: list[object] = [self._root]
        for _ in range(_MAX_VISITS):
            if waiting and isinstance(part := waiting.pop(), dict):
                yield part
                waiting.append(resolve(self._root, part.get("$ref")))
                for keyword in ("allOf", "anyOf", "oneOf"):
                    waiting += _list(part, keyword)

    def _types(self, schema: object, visits: Iterator[int]) -> frozenset[str]:
        if not isinstance(schema, dict) or next(visits, None) is None:
            return ALL_TYPES
        types = _own_types(schema)
        for part in (resolve(self._root, schema.get("$ref")), *_list(schema, "allOf")):
            types &= self._types(part, visits)
        for keyword in ("anyOf", "oneOf"):
            if choices := _list(schema, keyword):
                types &= frozenset().union(*(self._types(choice, visits) for choice in choices))
        return types | {"null"} if schema.get("nullable") is True else types


def _own_types(schema: Schema) -> frozenset[str]:
    if values := [schema["const"]] if "const" in schema else _list(schema, "enum"):
        names = set(map(type_name, values))
    elif "type" in schema:
        names = set(map(str, _list(schema, "type") or [schema["type"]]))
    else:
        names = {name for keyword, name in _HINTS.items() if keyword in schema}
    if "number" in names:
        names.add("integer")
    return ALL_TYPES & names or ALL_TYPES


def _list(schema: Schema, keyword: str) -> list[object]:
    items = schema.get(keyword)
    return items if isinstance(items, list) else []
