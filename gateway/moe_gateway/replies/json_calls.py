"""Reads `{"name": ..., "arguments": {...}}`, alone as Hermes has it or in Granite's list."""

from __future__ import annotations

from moe_gateway.replies.calls import CallWriter
from moe_gateway.replies.formats import CALL_END, CALL_START
from moe_gateway.replies.loose_json import LooseJson, dump, load, read_key, read_value
from moe_gateway.replies.scanner import Broken, Scanner, Wait

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_ENVELOPE_KEYS = ("id", "type")


def read_list(scanner: Scanner, calls: CallWriter, marked: bool) -> Wait[None]:
    """`marked` says that a call marker came first. Without one, far less counts as a call."""
    scanner.take(1)
    if marked:
        yield from scanner.skip("[")
    while True:
        yield from _read_object(scanner, calls, marked)
        calls.end()
        yield from scanner.skip("}")
        yield from scanner.skip(",")
        if (yield from scanner.skip_space()) != "{":
            break
    while (yield from scanner.skip("]")):
        pass


def read_single(scanner: Scanner, calls: CallWriter, marked: bool, closer: bool) -> Wait[None]:
    """With `closer`, the format ends a call with a tag, and one without may yet be cut off."""
    yield from _read_object(scanner, calls, marked)
    if closer:
        while (yield from scanner.skip("}")):
            pass
        if not (yield from scanner.skip(CALL_END)) and not marked:
            raise Broken
    calls.end()


def _read_object(scanner: Scanner, calls: CallWriter, marked: bool) -> Wait[None]:
    if not (yield from scanner.skip("{")):
        raise Broken
    if marked:
        yield from scanner.skip("{")
    fields: dict[str, object] = {}
    streamed = False
    while not (yield from scanner.skip("}")):
        key = yield from read_key(scanner, bare=marked)
        if not marked and key not in ("name", *_ARGUMENT_KEYS):
            raise Broken
        named = "name" in fields and not streamed
        if key in _ARGUMENT_KEYS and named and (yield from scanner.skip("{")):
            calls.begin(_name(fields, calls, marked))
            yield from LooseJson(scanner, calls.write).items("}", or_before=CALL_END)
            streamed = True
        else:
            fields[key] = yield from read_value(scanner)
            if key == "name":
                _name(fields, calls, marked)
        if not (yield from scanner.skip(",")) and scanner.ahead(1) != "}":
            if (yield from _call_is_over(scanner)) and (streamed or _has_arguments(fields)):
                break  # the last brace is missing
            raise Broken
    if not streamed:
        if isinstance(inner := fields.get("function"), dict) and "name" not in fields:
            fields = inner
        elif isinstance(inner, str) and "name" not in fields:
            fields["name"] = fields.pop("function")
        if not marked and not _has_arguments(fields):
            raise Broken
        calls.begin(_name(fields, calls, marked))
        calls.write(_members(fields))


def _call_is_over(scanner: Scanner) -> Wait[bool]:
    if (yield from scanner.char()) in ("", "]"):
        return True
    return (yield from scanner.sees(CALL_END)) or (yield from scanner.sees(CALL_START))


def _has_arguments(fields: dict[str, object]) -> bool:
    return any(key in fields for key in _ARGUMENT_KEYS)


def _name(fields: dict[str, object], calls: CallWriter, marked: bool) -> str:
    name = fields.get("name")
    if not isinstance(name, str) or not (name := name.strip()) or not name.isprintable():
        raise Broken
    if not marked and name not in calls.tools:
        raise Broken
    return name


def _members(fields: dict[str, object]) -> str:
    """Arguments also come as a string of JSON, as null, or beside the name."""
    beside = {key: value for key, value in fields.items() if key not in ("name", *_ENVELOPE_KEYS)}
    arguments = next((fields[key] for key in _ARGUMENT_KEYS if key in fields), beside) or {}
    try:
        while isinstance(arguments, str):
            arguments = load(arguments)
        if isinstance(arguments, dict):
            return dump(arguments)[1:-1]
    except ValueError:
        pass
    raise Broken
