"""Writes out a schema's references and `allOf`, for templates that show neither."""

from __future__ import annotations

from collections import Counter
from typing import Any

from moe_gateway.replies.schemas.keywords import Schema, listed, valid_keywords
from moe_gateway.replies.schemas.references import References

_MAX_DEPTH = 30
_MAX_COPIES = 4  # of one definition, which bounds the text; later uses have only its `$name`


class Merger:
    def __init__(self, root: Schema) -> None:
        self._references = References(root)
        self._copies: Counter[int] = Counter()  # by id()

    def merged(self, schema: Any, depth: int = 0) -> Schema:
        """The schema joined with what it refers to, and with the parts of its `allOf`."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return {}
        valid = valid_keywords(schema)  # a tool is not refused for faults in its definitions
        parts = list(valid.get("allOf", ()))
        if isinstance(target := self._references.target(schema), dict):
            self._copies[id(target)] += 1
            name = {"$name": schema["$ref"].rpartition("/")[2].strip("#") or "object"}
            parts += [target] if self._copies[id(target)] <= _MAX_COPIES else [name]
        own = {key: value for key, value in valid.items() if key not in ("$ref", "allOf")}
        joined: Schema = {}
        properties: Schema = {}
        required: list[str] = []
        for part in (*(self.merged(part, depth + 1) for part in parts), own):
            joined |= part
            required += part.get("required", ())
            for key, field in part.get("properties", {}).items():
                properties[key] = (
                    {"allOf": [properties[key], field]} if key in properties else field
                )
        return joined | {"properties": properties, "required": required}


def branches(schema: Schema) -> list[Any]:
    return [*schema.get("anyOf", ()), *schema.get("oneOf", ())]


def of_any_branch(choices: list[Schema]) -> Schema:
    fields: dict[str, list[Any]] = {}
    for choice in choices:
        for key, field in choice.get("properties", {}).items():
            fields.setdefault(key, []).append(field)
    return {key: found[0] if len(found) == 1 else {"anyOf": found} for key, found in fields.items()}


def type_names(schema: Schema) -> list[str]:
    if "type" in schema:
        return listed(schema["type"])
    if schema.get("properties") or "additionalProperties" in schema:
        return ["object"]
    return [
        "array" if "items" in schema or "prefixItems" in schema else str(schema.get("$name", "any"))
    ]
