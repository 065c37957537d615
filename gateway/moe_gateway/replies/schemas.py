"""Tools, and the checks of their JSON Schemas and arguments. No `$ref` is ever fetched."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from moe_engine.errors import UserError
from moe_gateway.replies.dialects import mended

Schema = dict[str, Any]

_CHECK_SECONDS = 0.25  # patterns and references can take exponential time
_deadline: ContextVar[float] = ContextVar("deadline")


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool = False


def check_schema(schema: object, where: str) -> None:
    if not isinstance(schema, dict):
        raise UserError(f"{where} must be a JSON Schema object")
    try:
        _, fault = _draft(json.dumps(schema, allow_nan=False))
    except RecursionError:
        fault = "it is nested too deeply"
    except ValueError:
        fault = "it holds a number that is not finite"
    if fault:
        raise UserError(f"{where} is not a valid JSON Schema: {fault}; correct the schema")


def usable_schema(schema: Any, where: str) -> Schema:
    """A valid schema is not touched. One careless tool must not fail every request."""
    try:
        check_schema(schema, where)
    except UserError:
        with suppress(RecursionError):
            schema = mended(schema)
        check_schema(schema, where)
    return dict(schema)


def violation(schema: Schema, document: str) -> str | None:
    """Where a JSON text breaks the schema. None if it does not, or if that cannot be told."""
    from referencing import Registry

    try:
        draft = _bounded(_draft(json.dumps(schema))[0])
        _deadline.set(time.thread_time() + _CHECK_SECONDS)
        # An empty registry, because the default one downloads what it does not know.
        error = next(draft(schema, registry=Registry()).iter_errors(json.loads(document)), None)
    except Exception:  # a remote or circular $ref, a foreign regex, the deadline, ...
        return None
    return None if error is None else f"{error.json_path!r} breaks the rule {error.validator!r}"


@cache
def _bounded(draft: Any) -> Any:
    """The draft's validator, but giving up at the deadline."""
    import regex
    from jsonschema import ValidationError, validators

    def seconds_left() -> float:
        if (left := _deadline.get() - time.thread_time()) <= 0:
            raise TimeoutError
        return left

    def pattern(_: Any, expression: str, value: object, __: Any) -> Iterator[ValidationError]:
        if isinstance(value, str) and not regex.search(expression, value, timeout=seconds_left()):
            yield ValidationError("no match")

    def reference(*arguments: Any) -> Any:
        seconds_left()
        return draft.VALIDATORS["$ref"](*arguments)

    keywords = {"pattern": pattern, "$ref": reference}
    return validators.extend(draft, keywords)  # type: ignore[no-untyped-call]


@lru_cache(maxsize=512)
def _draft(text: str) -> tuple[Any, str]:
    """The first draft that the schema is valid in: clients mix them, whatever `$schema` says."""
    import jsonschema

    schema = json.loads(text)
    # Checking against these is far quicker than against the later drafts.
    drafts = (jsonschema.Draft7Validator, jsonschema.Draft4Validator)
    errors = []
    for draft in drafts:
        error = next(draft(draft.META_SCHEMA).iter_errors(schema), None)
        if error is None:
            # The newest draft reads a valid draft 7 schema too, unless `items` is a list.
            newest = draft is jsonschema.Draft7Validator and '"items": [' not in text
            return jsonschema.Draft202012Validator if newest else draft, ""
        errors.append(error)
    return drafts[0], f"at {errors[0].json_path!r}, {errors[0].message[:200]}"
