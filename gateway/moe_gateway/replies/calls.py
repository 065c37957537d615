"""Turns the calls that readers find into events."""

from __future__ import annotations

from collections.abc import Sequence
from io import StringIO

from moe_gateway.replies.events import CallArguments, CallEnd, CallStart, ReplyEvent
from moe_gateway.replies.schemas import Tool, violation

# A call is announced once its arguments are this long, or when it ends. So a short one that is cut
# off, or turns out to be prose, never reaches the client.
_ANNOUNCE_CHARS = 128


class CallWriter:
    """While `drafting`, finished calls collect in `drafts` and nothing is sent."""

    def __init__(self, tools: Sequence[Tool], events: list[ReplyEvent]) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self.drafting = False
        self.drafts: list[tuple[str, str]] = []
        self.finished = 0
        self._events = events
        self._index = -1
        self._name = ""
        self._members = StringIO()
        self._announced = False

    def begin(self, name: str) -> None:
        self._name, self._members, self._announced = name, StringIO(), False

    def write(self, members: str) -> None:
        """More of the JSON between the arguments' outer braces."""
        self._members.write(members)
        if self._announced:
            self._events.append(CallArguments(self._index, members))
        elif self._members.tell() >= _ANNOUNCE_CHARS and not self.drafting:
            self._announce()

    def end(self) -> None:
        arguments = "{" + self._members.getvalue() + "}"
        if self.drafting:
            self.drafts.append((self._name, arguments[1:-1]))
            return
        if not self._announced:
            self._announce()
        tool = self.tools.get(self._name)
        problem = violation(tool.parameters, arguments) if tool else "no such tool was declared"
        self._events.append(CallArguments(self._index, "}"))
        self._events.append(CallEnd(self._index, self._name, arguments, problem))
        self.finished += 1

    def send(self, drafts: list[tuple[str, str]]) -> None:
        self.drafting = False
        for name, members in drafts:
            self.begin(name)
            self.write(members)
            self.end()

    def _announce(self) -> None:
        self._announced = True
        self._index += 1
        self._events.append(CallStart(self._index, self._name))
        self._events.append(CallArguments(self._index, "{" + self._members.getvalue()))
