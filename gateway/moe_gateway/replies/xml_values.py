"""Turns the bare text of an XML parameter into JSON, by the types that its schema allows."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import StringIO

from moe_gateway.replies.loose_json import LooseJson, dump, load
from moe_gateway.replies.parameters import Parameters, type_name
from moe_gateway.replies.scanner import Broken, Scanner, Wait

_HOLD_CHARS = 128  # longer than any number or constant
_MAX_LITERAL_CHARS = 200_000  # Python's parser needs several hundred times that in memory
_PYTHON_ESCAPE = re.compile(r"\\[xU0-7av]")


def convert(text: str, types: frozenset[str], allows: Callable[[str], bool]) -> str:
    """A value that fits no type is passed on, for the client to report to the model."""
    if types != {"string"}:
        loose = (_read_python, load) if _PYTHON_ESCAPE.search(text) else (load, _read_python)
        for read in (_read_json, *loose):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                result = dump(read(text.strip()))
                if "string" not in types:
                    return result
                readings = [dump(text), result][:: -1 if _is_no_string(text, result, types) else 1]
                fitting = filter(allows, readings if result[0] not in "[{" else ())
                return next(fitting, readings[0])
    return dump(text)


def _read_json(text: str) -> object:
    return json.loads(text.lower() if text.isalpha() else text, strict=False)


def _read_python(text: str) -> object:
    if len(text) > _MAX_LITERAL_CHARS:
        raise ValueError
    with warnings.catch_warnings(action="ignore"):  # unknown escapes
        return ast.literal_eval(text)


def _is_no_string(text: str, as_json: str, types: frozenset[str]) -> bool:
    """Where a string is allowed too, another type must lose nothing: 3.10 stays as written."""
    kind = type_name(json.loads(as_json))
    if kind in ("array", "object"):
        return kind in types and text.lstrip()[0] in "[{"
    return kind in types and kind != "string" and text in (as_json, repr(json.loads(as_json)))


class ValueWriter:
    """Writes `"key": value`. A short value is written whole, and a long one as it arrives."""

    def __init__(self, key: str, parameters: Parameters, write: Callable[[str], None]) -> None:
        self._key = dump(key) + ": "
        self._types = parameters.types(key)
        self._allows = partial(parameters.allows, key)
        self._write = write
        self._text = StringIO()
        self._is_string = False
        self._nested: _Nested | None = None

    def add(self, text: str) -> None:
        held = self._text.tell()
        self._text.write(text)
        if held <= _HOLD_CHARS < self._text.tell():
            text = self._text.getvalue()
            kind = {"[": "array", "{": "object"}.get(text[:_HOLD_CHARS].lstrip()[:1])
            if kind in self._types:
                # With a string allowed too, only the whole text tells which it is.
                self._nested = None if "string" in self._types else _Nested(self._key, self._write)
            elif "string" in self._types:
                self._is_string = True
                self._write(self._key + '"')
        if self._is_string:
            self._write(dump(text)[1:-1])
        elif self._nested:
            self._nested.add(text)

    def finish(self) -> str:
        """Returns the text."""
        text = self._text.getvalue()
        if self._is_string:
            self._write('"')
        elif self._nested:
            self._nested.finish(convert(text, self._types, self._allows))
        else:
            self._write(self._key + convert(text, self._types, self._allows))
        return text


class _Nested:
    """Streams an array or object. If the text turns out not to be one, what was sent is closed and
    the key is sent again with the right value: JSON readers keep the last."""

    def __init__(self, key: str, write: Callable[[str], None]) -> None:
        self._key = key
        self._write = write
        self._sent = StringIO()
        self._reading = True
        self._scanner = Scanner()
        self._json = LooseJson(self._scanner, self._send)
        self._reader = self._read()
        write(key)

    def add(self, text: str) -> None:
        if self._reading:
            self._scanner.feed(text)
            next(self._reader, None)

    def finish(self, converted: str) -> None:
        self._send(self._json.closers)
        if json.loads(self._sent.getvalue()) != json.loads(converted):
            self._write(", " + self._key + converted)

    def _send(self, text: str) -> None:
        self._sent.write(text)
        self._write(text)

    def _read(self) -> Wait[None]:
        with suppress(Broken):
            yield from self._json.value()
        self._reading = False
