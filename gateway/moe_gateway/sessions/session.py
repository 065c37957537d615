"""What is remembered of one conversation."""

import zlib
from array import array
from typing import Any

import msgspec

from moe_gateway.sessions.outline import Outline
from moe_gateway.sessions.turns import Turn


class Usage(msgspec.Struct):
    prompt_tokens: int = 0  # the cached ones included
    cached_tokens: int = 0
    output_tokens: int = 0
    queue_seconds: float = 0.0
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0

    def add(self, other: "Usage") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class Miss(msgspec.Struct, frozen=True):
    reason: str
    tokens: int  # that had been read before, and were read again
    at: float


class Session(msgspec.Struct, kw_only=True):
    id: str
    scope: str
    client: str
    name: str
    parent: str
    started_at: float
    used_at: float
    requests: int = 0
    side_requests: int = 0
    total: Usage = msgspec.field(default_factory=Usage)
    last: Usage = msgspec.field(default_factory=Usage)  # side requests aside, here and below
    miss: Miss | None = None
    outline: Outline = Outline()  # with our reply
    prompt_checksum: int = 0
    read_tokens: int = 0  # of prompt and reply
    read_checksum: int = 0  # text completions: of those but the last, which may be an end token
    last_turn: Turn | None = None
    turns: list[Turn] = []  # the least recently seen first

    @property
    def nbytes(self) -> int:
        """Roughly, in memory."""
        outline = len(self.outline.system) + 200 * len(self.outline.messages)
        return outline + sum(400 + len(turn.tokens) for turn in self.turns)

    def remember(self, turns: list[Turn], most_tokens: int) -> bool:
        """True if older turns had to go."""
        fresh = dict.fromkeys(turns)
        self.turns = [*(turn for turn in self.turns if turn not in fresh), *fresh]
        count, excess = len(self.turns), sum(len(t.tokens) // 4 for t in self.turns) - most_tokens
        while excess > 0:
            excess -= len(self.turns.pop(0).tokens) // 4
        return len(self.turns) < count

    def describe(self) -> dict[str, Any]:
        names = ("id", "client", "name", "parent", "started_at", "used_at", "requests")
        fields = {name: getattr(self, name) for name in (*names, "side_requests", "total", "last")}
        described: dict[str, Any] = msgspec.to_builtins(fields | {"last_miss": self.miss})
        return described


def checksum(tokens: list[int]) -> int:
    return zlib.crc32(array("i", tokens))
