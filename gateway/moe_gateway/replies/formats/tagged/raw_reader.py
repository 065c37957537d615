"""What the readers share whose calls have a name after the marker, and strings between tags."""

from __future__ import annotations

import re
from abc import abstractmethod

from moe_gateway.replies.calls import Calls, FoundCall
from moe_gateway.replies.formats.tagged.call_reader import CallReader
from moe_gateway.replies.formats.tagged.tags import Tags
from moe_gateway.replies.loose_json import Members, dump_object
from moe_gateway.replies.scanner import Broken, CutOff, Scanner, Unbounded, Wait

NAME_CHARS = "A-Za-z0-9_"  # that a tool's name usually starts with

_MAX_NAME_CHARS = 300
_TOOL_NAME = re.compile(r"\w[\w.:/-]*")


class RawReader(CallReader):
    """Strings are not escaped, so what looks like a call's end may be inside one. A call counts as
    whole where the reply ends, another call starts, or no value's closer is left over after it."""

    def __init__(self, scanner: Scanner, calls: Calls, tags: Tags) -> None:
        super().__init__(scanner, calls)
        self.openers = tags.markers
        self.closers = (tags.call_end,)
        self._tags = tags
        self._rest_is_balanced = False

    @abstractmethod
    def _has_stray_closer(self) -> Wait[bool]:
        """Whether the rest of the reply closes a value that it has not opened."""

    def _word(self, stops: str) -> Wait[str]:
        """Reads a name or a key, up to one of these characters."""
        for size in range(_MAX_NAME_CHARS):
            if (yield from self._scanner.char(size)) in stops:  # the reply's end is in any string
                return self._scanner.take(size)
        raise Broken

    def _tool_name(self, stops: str) -> Wait[str]:
        return self._as_name((yield from self._word(stops)))

    def _as_name(self, text: str) -> str:
        name = text.strip()
        if name not in self._calls.tools and not _TOOL_NAME.fullmatch(name):
            raise Broken
        return name

    def _finish(self, name: str, members: Members, mended: bool) -> Wait[None]:
        """Reads the call's closer, and adds the call."""
        closed = yield from self._scanner.skip(self._tags.call_end)
        yield from self._add(name, members, closed, recovered=mended)

    def _add(self, name: str, members: Members, closed: bool, recovered: bool) -> Wait[None]:
        """Adds the call that ends at the cursor. Unless it is `closed`, no prose may follow it."""
        scanner = self._scanner
        end = scanner.position
        recovered |= not closed
        try:
            prose_follows = yield from self._prose_follows()
        except CutOff:
            prose_follows = False
        if prose_follows and not closed:
            raise Unbounded
        # A draft counts only if the reply ends, so it needs no search.
        in_doubt = prose_follows or not closed
        if in_doubt and not self._calls.drafting and not self._rest_is_balanced:
            try:
                if (yield from self._has_stray_closer()):
                    raise Unbounded
            except CutOff:
                recovered = True  # so it is held back, as are all calls after it
            self._rest_is_balanced = True
        self._calls.add(FoundCall(name, dump_object(members), end, recovered))
        yield from scanner.skip_space()

    def _prose_follows(self) -> Wait[bool]:
        scanner = self._scanner
        at = yield from scanner.past_space()
        if not (yield from scanner.char(at)):
            return False
        return not (yield from scanner.sees(self._tags.call_start, at))
