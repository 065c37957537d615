"""Rewrites JSON as models write it into strict JSON, while it arrives.

Mends raw line breaks and unknown escapes in strings, single quotes, bare keys, Python's constants
and tuples, and trailing commas.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable

from moe_gateway.replies.scanner import Broken, Scanner, Wait

_MAX_DEPTH = 100
_MAX_WORD = 400
_PLAIN = re.compile(r"""[^"'\\]*""")
_KEY = re.compile(r"\w")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORDS = {"true": "true", "false": "false", "null": "null"}
_WORDS |= {"True": "true", "False": "false", "None": "null"}
_HEX = frozenset("0123456789abcdefABCDEF")


def dump(value: object) -> str:
    """JSON that can be sent as UTF-8: a lone surrogate stays an escape."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace").decode()


class LooseJson:
    """Whatever has been written so far becomes valid when `closers` is added."""

    def __init__(self, scanner: Scanner, write: Callable[[str], None]) -> None:
        self._scanner = scanner
        self._write = write
        self.closers = ""

    def value(self, prefix: str = "") -> Wait[None]:
        """`prefix` is written only together with the start of a value."""
        char = yield from self._scanner.skip_space()
        closer = {"{": "}", "[": "]", "(": "]", '"': '"', "'": '"'}.get(char)
        if closer is None:
            self._write(prefix + (yield from self._word()))
            return
        if len(self.closers) >= _MAX_DEPTH:
            raise Broken
        self._scanner.take(1)
        self._write(prefix + char.replace("'", '"').replace("(", "["))
        self.closers = closer + self.closers
        yield from (
            self._string(char) if closer == '"' else self.items(")" if char == "(" else closer)
        )
        self.closers = self.closers[1:]
        self._write(closer)

    def items(self, closer: str, or_before: str = "") -> Wait[None]:
        """Reads the rest of an open object or array, and writes all but its closer. The closer
        may be missing where `or_before` follows a whole value."""
        prefix = ""
        while not (yield from self._scanner.skip(closer)):
            if closer == "}":
                prefix += dump((yield from read_key(self._scanner))) + ": "
            yield from self.value(prefix)
            if not (yield from self._scanner.skip(",")) and self._scanner.ahead(1) != closer:
                if or_before and (yield from self._scanner.sees(or_before)):
                    return
                raise Broken
            prefix = ", "

    def _word(self) -> Wait[str]:
        size = 0
        while (char := (yield from self._scanner.char(size))).isalnum() or char in ("+", "-", "."):
            size += 1
            if size > _MAX_WORD:
                raise Broken
        word = self._scanner.take(size)
        if word not in _WORDS and not _NUMBER.fullmatch(word):
            raise Broken
        if word not in _WORDS and not word.lstrip("-").isdigit() and math.isinf(float(word)):
            return dump(word)  # clients would read it as infinity, which JSON lacks
        return _WORDS.get(word, word)

    def _string(self, quote: str) -> Wait[None]:
        scanner = self._scanner
        while (char := (yield from scanner.char())) != quote:
            if not char:
                raise Broken
            if char == "\\":
                self._write((yield from self._escape()))
            else:
                self._write(dump(scanner.take_run(_PLAIN) or scanner.take(1))[1:-1])
        scanner.take(1)

    def _escape(self) -> Wait[str]:
        scanner = self._scanner
        char = yield from scanner.char(1)
        if char == "'":
            return scanner.take(2)[1]
        if char and char in '"\\/bfnrt':
            return scanner.take(2)
        size = 2
        while char == "u" and size < 6 and (yield from scanner.char(size)) in _HEX:
            size += 1
        return scanner.take(6) if size == 6 else scanner.take(1) * 2


def read_value(scanner: Scanner) -> Wait[object]:
    parts: list[str] = []
    yield from LooseJson(scanner, parts.append).value()
    return json.loads("".join(parts))


def load(text: str) -> object:
    """Like `json.loads`, for a text that is already whole."""
    scanner = Scanner()
    scanner.feed(text)
    scanner.close(cut_off=False)
    try:
        next(read_value(scanner))
    except StopIteration as done:
        if scanner.position >= len(text.rstrip()):
            return done.value
    except Broken:
        pass
    raise ValueError("not JSON")


def read_key(scanner: Scanner, bare: bool = True) -> Wait[str]:
    """Reads the colon too. A `bare` key needs no quotes."""
    if (yield from scanner.skip_space()) in ('"', "'"):
        key = yield from read_value(scanner)
    else:
        size = 0
        while bare and size < _MAX_WORD and _KEY.fullmatch((yield from scanner.char(size))):
            size += 1
        if not (key := scanner.take(size)):
            raise Broken
    if not (yield from scanner.skip(":")):
        raise Broken
    return str(key)
