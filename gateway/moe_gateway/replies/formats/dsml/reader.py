"""Reads one of DSML's invocations, with the block's tags if they are next to it."""

from __future__ import annotations

import re
from functools import partial

from moe_gateway.replies.calls import Calls
from moe_gateway.replies.formats.dsml.tags import (
    INVOKE,
    IS_STRING,
    PARAMETER,
    DsmlTags,
    Tag,
    peek_tag,
)
from moe_gateway.replies.formats.dsml.values import Value, ValueReader
from moe_gateway.replies.formats.tagged.raw_reader import RawReader
from moe_gateway.replies.loose_json import LooseJson, Members
from moe_gateway.replies.scanner import Ambiguous, Broken, Scanner, Unbounded, Wait
from moe_gateway.replies.schemas.parameters import Parameters

_MAX_CLOSERS = 8  # in a row
# Quotes are not escaped, so a name may hold some.
_NAME = re.compile(r'name="(.+)"\s*(/?)')
_KEY = re.compile(rf'name="(?:(.+){IS_STRING}(true|false)|([^"]+))"')


class InvokeReader(RawReader):
    """Models slip into other releases' spellings of the tags, so all of them are read. A call that
    does not start with the template's own counts only if the reply then ends."""

    def __init__(self, scanner: Scanner, calls: Calls, tags: DsmlTags) -> None:
        super().__init__(scanner, calls, tags)
        self.closers = (tags.call_end, tags.list_end)
        self._values = ValueReader(scanner)

    def peek_opener(self) -> Wait[str]:
        if opener := (yield from super().peek_opener()):
            return opener
        tag = yield from peek_tag(self._scanner)
        return "<" if tag and not tag.closes and (tag.is_block or tag.word == INVOKE) else ""

    def read(self) -> Wait[None]:
        scanner = self._scanner
        while (tag := (yield from self._next_tag())) and tag.is_block and not tag.closes:
            scanner.take(tag.end)
        if not tag or not tag.opens(INVOKE) or not (head := _NAME.fullmatch(tag.attributes)):
            raise Broken
        name = self._as_name(head[1])
        scanner.take(tag.end)
        self._values.mended = self._values.ambiguous = False
        declared = self._calls.parameters(name)
        closes_itself = bool(head[2])
        members: Members = {}
        untyped = False
        if not closes_itself and (yield from scanner.skip("{")):
            members = yield from self._json_body()
        elif not closes_itself:
            for key, value in (yield from self._parameters(declared)).items():
                members |= value.as_member(key, declared)
                untyped |= value.is_string is None
        closed = closes_itself or (yield from self._skip_call_end())
        if not (members or closed):
            raise Broken
        yield from self._add(name, members, closed and not self._values.mended, recovered=untyped)
        scanner.take((yield from self._past_closers()))
        yield from scanner.skip_space()
        yield from self.peek_opener()  # a tag that is cut off is no text

    def _next_tag(self) -> Wait[Tag | None]:
        yield from self._scanner.skip_space()
        return (yield from peek_tag(self._scanner))

    def _json_body(self) -> Wait[Members]:
        """Reads arguments that are written as one object, from after its brace."""
        body = LooseJson(self._scanner)
        try:
            members = yield from body.members()
        except Broken:
            raise Unbounded from None
        body.check()
        return members

    def _parameters(self, declared: Parameters) -> Wait[dict[str, Value]]:
        values: dict[str, Value] = {}
        while (tag := (yield from self._next_tag())) and tag.opens(PARAMETER):
            key, is_string = _key_of(tag)
            if not key:
                raise Unbounded
            self._scanner.take(tag.end)
            may_follow = partial(_may_follow, declared, values, key)
            try:
                value = Value((yield from self._values.read(tag, may_follow)), is_string)
            except Broken:
                raise Unbounded from None
            self._values.ambiguous |= values.setdefault(key, value) != value
        if self._values.ambiguous:
            raise Ambiguous
        return values

    def _skip_call_end(self) -> Wait[bool]:
        tag = yield from self._next_tag()
        if not tag or not tag.closes or tag.word == PARAMETER:
            return False
        self._scanner.take(tag.end)
        return tag.word == INVOKE

    def _past_closers(self) -> Wait[int]:
        """Where the block's closer ends, and any that the model has repeated."""
        at = 0
        for _ in range(_MAX_CLOSERS):
            tag = yield from peek_tag(self._scanner, (yield from self._scanner.past_space(at)))
            if not tag or not tag.closes or tag.word == PARAMETER:
                break
            at = tag.end
        return at

    def _prose_follows(self) -> Wait[bool]:
        at = yield from self._scanner.past_space((yield from self._past_closers()))
        if tag := (yield from peek_tag(self._scanner, at)):
            return tag.word == PARAMETER
        return bool((yield from self._scanner.char(at)))

    def _has_stray_closer(self) -> Wait[bool]:
        return self._values.has_stray_closer()


def _key_of(tag: Tag) -> tuple[str, bool | None]:
    """A parameter's name, which is empty if the tag has none, and whether it is a string."""
    if not (found := _KEY.fullmatch(tag.attributes)):
        return "", None
    return (found[1], found[2] == "true") if found[1] else (found[3], None)


def _may_follow(declared: Parameters, earlier: dict[str, Value], current: str, tag: Tag) -> bool:
    key, _ = _key_of(tag)
    is_new = key in declared and key != current and key not in earlier
    return tag.ends(INVOKE) or (tag.opens(PARAMETER) and is_new)
