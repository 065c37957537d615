"""Finds where a DSML parameter's value ends, and gives it its type."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from io import StringIO
from typing import NamedTuple

from moe_gateway.replies.formats.bare_values import convert_all
from moe_gateway.replies.formats.dsml.tags import INVOKE, PARAMETER, Tag, peek_tag
from moe_gateway.replies.json_strings import quote
from moe_gateway.replies.loose_json import Members, load
from moe_gateway.replies.scanner import Broken, Scanner, Wait
from moe_gateway.replies.schemas.parameters import Parameters

_MAX_SEARCHES = 32  # in one reply; each may read to its end
_MISSPELT_CLOSER = re.compile(rf"</(?:[｜|]{{1,2}}DSML[^<>\n]{{0,30}}>?|{PARAMETER}>)\s*+\Z")


class Value(NamedTuple):
    text: str
    is_string: bool | None  # as its tag says, if it does

    def as_member(self, key: str, parameters: Parameters) -> Members:
        """The tag decides the type, unless the schema rules that out. Null never becomes a word."""
        types = parameters.types(key)
        if self.is_string and "string" in types:
            return {key: quote(self.text)}
        if self.is_string is False:
            with suppress(Broken):
                found = load(self.text, bare_keys=False)
                if types != {"string"} or found.startswith('"') or found == "null":
                    return {key: found}
        return convert_all({key: self.text}, parameters)


class ValueReader:
    """Reads the values of one reply. Inside a value, only tags that are spelled as its own opener
    was can nest in it or close it."""

    def __init__(self, scanner: Scanner) -> None:
        self.mended = False  # a closer was missing or misspelt; the caller clears both of these
        self.ambiguous = False
        self._scanner = scanner
        self._mark = ""  # of the latest value's opener
        self._searches = 0

    def read(self, opener: Tag, may_follow: Callable[[Tag], bool]) -> Wait[str]:
        """Reads a value and its closer. It may hold whole parameters, and closers amid a line.

        `may_follow` says whether a tag could come next in this call, had the value been closed.
        """
        scanner = self._scanner
        self._mark = opener.mark
        text = StringIO()
        depth = 0
        shows_markup = False
        while (yield from scanner.char()):
            if tag := (yield from peek_tag(scanner)):
                if tag.ends(PARAMETER) and tag.mark == self._mark and not depth:
                    if (yield from self._structure_at(tag.end)):
                        scanner.take(tag.end)
                        return text.getvalue()
                    # The next tag may be lost, or this one doubled.
                    self.ambiguous |= (yield from scanner.char(tag.end)) in "\n<"
                    shows_markup = True
                elif not tag.closes or tag.ends(INVOKE):
                    may_end = not shows_markup and may_follow(tag)
                    whole = (yield from self._unclosed(text.getvalue())) if may_end else None
                    if whole is not None:
                        return whole
                    shows_markup = True
                depth = max(depth + self._nesting(tag), 0)
            text.write(scanner.take_to_tag())
        raise Broken

    def has_stray_closer(self) -> Wait[bool]:
        """Whether the rest of the reply closes a value that it has not opened."""
        start = re.compile(f"</?{re.escape(self._mark)}{PARAMETER}")
        at = depth = 0
        while self._mark and depth >= 0:
            found, at = yield from self._scanner.find(start, at)
            if not found:
                break
            if tag := (yield from peek_tag(self._scanner, at)):
                depth += self._nesting(tag)
            at += len(found)
        return depth < 0

    def _nesting(self, tag: Tag) -> int:
        if tag.word != PARAMETER or tag.mark != self._mark:
            return 0
        return -1 if tag.closes else 1

    def _unclosed(self, text: str) -> Wait[str | None]:
        """The value that ends at the cursor without its closer, if nothing later closes it."""
        misspelt = _MISSPELT_CLOSER.search(text)
        if not (misspelt or text.endswith("\n")) or self._searches == _MAX_SEARCHES:
            return None
        self._searches += 1
        if (yield from self.has_stray_closer()):
            return None
        self.mended = True
        return text[: misspelt.start() if misspelt else -1]

    def _structure_at(self, at: int) -> Wait[bool]:
        """Whether the reply ends or a call's next tag comes, after any white space."""
        at = yield from self._scanner.past_space(at)
        if tag := (yield from peek_tag(self._scanner, at)):
            return not tag.ends(PARAMETER)
        return not (yield from self._scanner.char(at))
