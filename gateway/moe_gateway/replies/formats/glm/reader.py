"""Reads GLM's `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>value</arg_value></tool_call>`."""

from __future__ import annotations

import re
from io import StringIO

from moe_gateway.replies.calls import Calls
from moe_gateway.replies.formats.bare_values import convert_all
from moe_gateway.replies.formats.blocks import BlockReader
from moe_gateway.replies.formats.glm.tags import KEY, KEY_END, VALUE, VALUE_END
from moe_gateway.replies.formats.tagged.raw_reader import RawReader
from moe_gateway.replies.formats.tagged.tags import CALL_END, CALL_START, Tags
from moe_gateway.replies.scanner import Ambiguous, Broken, Scanner, Unbounded, Wait

_VALUE_TAG = re.compile(f"{VALUE}|{VALUE_END}")


class PairReader(RawReader):
    def __init__(self, scanner: Scanner, calls: Calls, tags: Tags) -> None:
        super().__init__(scanner, calls, tags)
        self._other_formats = BlockReader(scanner, calls, tags, bare_start=CALL_START)

    def read(self) -> Wait[None]:
        scanner = self._scanner
        start = yield from scanner.past_space(len(CALL_START))
        if (yield from scanner.char(start)) in ("{", "[", "<"):
            return (yield from self._other_formats.read())
        scanner.take(start)
        name = yield from self._tool_name(stops="<\n")
        texts: dict[str, str] = {}
        self._mended = False
        self._ambiguous = False
        while (yield from scanner.skip(KEY)):
            try:
                key, text = yield from self._pair()
            except Broken:
                raise Unbounded from None
            self._ambiguous |= texts.setdefault(key, text) != text
        if not texts and not (yield from scanner.sees(CALL_END)):
            raise Broken
        if self._ambiguous:
            raise Ambiguous
        yield from self._finish(
            name, convert_all(texts, self._calls.parameters(name)), self._mended
        )

    def _pair(self) -> Wait[tuple[str, str]]:
        scanner = self._scanner
        key = (yield from self._word(stops="<")).strip()
        if not key or not (yield from scanner.skip(KEY_END)):
            raise Broken
        gap = yield from scanner.past_space()
        if (yield from scanner.sees(VALUE, gap)):
            scanner.take(gap + len(VALUE))
            self._ambiguous |= yield from scanner.sees(VALUE)  # it may be doubled
        elif gap or (yield from scanner.char()) == "<":  # where the value starts is unclear
            raise Broken
        else:
            self._mended = True
        return key, (yield from self._value())

    def _value(self) -> Wait[str]:
        """Reads a value and its closer. It may hold whole pairs, and closers amid text."""
        scanner = self._scanner
        value = StringIO()
        depth = 0
        has_structure = False  # so an opener in it is no mere mention
        while (yield from scanner.char()):
            if (yield from scanner.sees(VALUE_END)):
                if not depth and (yield from self._structure_follows()):
                    scanner.take(len(VALUE_END))
                    return value.getvalue()
                doubled = yield from self._follows_closer(VALUE_END)
                self._ambiguous |= doubled and not depth
                depth = max(depth - 1, 0)
                has_structure = True
            elif (yield from scanner.sees(KEY_END)) or (yield from scanner.sees(KEY)):
                has_structure = True
            elif has_structure and (yield from scanner.sees(VALUE)):
                depth += 1
            value.write(scanner.take_to_tag())
        raise Broken

    def _structure_follows(self) -> Wait[bool]:
        for tag in (KEY, CALL_END, CALL_START):
            if (yield from self._follows_closer(tag)):
                return True
        at = yield from self._scanner.past_space(len(VALUE_END))
        return not (yield from self._scanner.char(at))

    def _follows_closer(self, tag: str) -> Wait[bool]:
        at = yield from self._scanner.past_space(len(VALUE_END))
        return (yield from self._scanner.sees(tag, at))

    def _has_stray_closer(self) -> Wait[bool]:
        at = depth = 0
        while depth >= 0:
            tag, at = yield from self._scanner.find(_VALUE_TAG, at)
            if not tag:
                return False
            depth += 1 if tag == VALUE else -1
            at += len(tag)
        return True
