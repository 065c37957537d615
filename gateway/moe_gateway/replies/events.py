"""What a reply is parsed into, piece by piece."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    """If no `CallEnd` follows, the call was cut off or broken, and its JSON stays unclosed."""

    index: int
    name: str


@dataclass(frozen=True)
class CallArguments:
    index: int
    text: str


@dataclass(frozen=True)
class CallEnd:
    index: int
    name: str
    arguments: str  # a JSON object: the call's `CallArguments`, joined
    problem: str | None = None  # how the call breaks its schema; quotes no value


ReplyEvent = Reasoning | Content | CallStart | CallArguments | CallEnd
