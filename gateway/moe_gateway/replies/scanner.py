"""A cursor over text that is still arriving.

Readers are generators that yield when they need more text. They read like ordinary recursive
parsers, and their results cannot depend on where the text was split.
"""

from __future__ import annotations

import re
from collections.abc import Generator
from io import StringIO
from typing import TypeVar

T = TypeVar("T")
Wait = Generator[None, None, T]

_SPACE = re.compile(r"\s*")
_NO_TAG = re.compile(r"[^<]*")
_MAX_GAP = 1024  # of white space between two tags; bounds look-ahead, and so keeps time linear
_MAX_MATCH = 32  # characters, of a pattern for `find`


class CutOff(Exception):
    """The reader needs text that the model was not allowed to write."""


class Broken(Exception):
    """The text is not what the reader reads."""


class Ambiguous(Broken):
    """The text is a whole call or value, but mending it could change what the model meant."""


class Unbounded(Broken):
    """The text is no call, and what follows it may still be inside one of its values."""


class Scanner:
    """Holds the unread text of a reply. Every `at` counts characters ahead of the cursor."""

    def __init__(self) -> None:
        self._text = ""
        self._arrived = ""  # comes after `_text`
        self._cursor = 0
        self._start = 0  # the position of `_text` in the whole
        self._mark: int | None = None  # in `_text`
        self._marked = StringIO()  # what lies between the mark and `_text`
        self._closed = False
        self.cut_off = False

    @classmethod
    def over(cls, whole_text: str) -> Scanner:
        scanner = cls()
        scanner._text = whole_text
        scanner.close(cut_off=False)
        return scanner

    @property
    def position(self) -> int:
        return self._start + self._cursor

    def feed(self, text: str) -> None:
        self._arrived += text

    def _more(self) -> Wait[str]:
        """Text that has arrived, for `_extend`. Empty where the model ended its reply."""
        while not self._arrived and not self._closed:
            yield
        if not self._arrived and self.cut_off:
            raise CutOff
        text = self._arrived
        self._arrived = ""
        return text

    def _extend(self, text: str) -> None:
        if self._mark is not None:
            self._marked.write(self._text[self._mark : self._cursor])
            self._mark = 0
        self._start += self._cursor
        self._text = self._text[self._cursor :] + text
        self._cursor = 0

    def close(self, cut_off: bool) -> None:
        self._closed = True
        self.cut_off = cut_off

    def mark(self) -> None:
        self._mark = self._cursor
        self._marked = StringIO()

    def unmark(self) -> None:
        self._mark = None
        self._marked = StringIO()

    def rewind(self) -> str:
        """Goes back to the mark, and returns what was read since."""
        assert self._mark is not None
        earlier = self._marked.getvalue()
        read = earlier + self._text[self._mark : self._cursor]
        if earlier:
            self._text = earlier + self._text
            self._start -= len(earlier)
        self._cursor = self._mark
        self.unmark()
        return read

    def ahead(self, count: int) -> str:
        """At most `count` characters, without waiting."""
        return self._text[self._cursor : self._cursor + count]

    def between(self, start: int, end: int) -> str:
        """The text from `start` to `end` that has been looked at."""
        return self._text[self._cursor + start : self._cursor + end]

    def take(self, count: int) -> str:
        text = self.ahead(count)
        self._cursor += len(text)
        return text

    def take_run(self, run: re.Pattern[str]) -> str:
        """As much of a run of characters as has arrived."""
        match = run.match(self._text, self._cursor)
        return self.take(match.end() - self._cursor if match else 0)

    def take_to_tag(self) -> str:
        """What has arrived before the next <, or else that character."""
        return self.take_run(_NO_TAG) or self.take(1)

    def char(self, at: int = 0) -> Wait[str]:
        """The character at `at`, once it has arrived. Empty where the model ended its reply."""
        while self._cursor + at >= len(self._text):
            if not (text := (yield from self._more())):
                return ""
            self._extend(text)
        return self._text[self._cursor + at]

    def sees(self, literal: str, at: int = 0) -> Wait[bool]:
        while not self._text.startswith(literal, self._cursor + at):
            there = self._text[self._cursor + at : self._cursor + at + len(literal)]
            if not literal.startswith(there) or not (yield from self.char(at + len(there))):
                return False
        return True

    def find(self, pattern: re.Pattern[str], at: int = 0) -> Wait[tuple[str, int]]:
        """The next match from `at` on and where it starts, or "" and where the reply ends.

        Looks any distance ahead. The text is joined once, and not as each piece arrives.
        """
        if not (match := pattern.search(self._text, self._cursor + at)):
            window = self._text[max(self._cursor + at, len(self._text) - _MAX_MATCH) :]
            later = StringIO()
            try:
                while not pattern.search(window) and (text := (yield from self._more())):
                    later.write(text)
                    window = window[-_MAX_MATCH:] + text
            finally:
                self._extend(later.getvalue())
            match = pattern.search(self._text, self._cursor + at)
        if not match:
            return "", len(self._text) - self._cursor
        return match[0], match.start() - self._cursor

    def past_space(self, at: int = 0) -> Wait[int]:
        limit = at + _MAX_GAP
        while at < limit and (yield from self.char(at)).isspace():
            at += 1
        return at

    def skip_space(self) -> Wait[str]:
        """Skips white space, and returns the character after it."""
        while (char := (yield from self.char())).isspace():
            self.take_run(_SPACE)
        return char

    def skip(self, literal: str) -> Wait[bool]:
        """Skips white space, and then `literal` if that comes next."""
        yield from self.skip_space()
        return (yield from self.sees(literal)) and bool(self.take(len(literal)))
