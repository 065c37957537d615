"""Reads Gemma 4's arguments: JSON with bare keys, whose strings lie unescaped between `<|"|>`.

The model also falls back on JSON's and Python's own strings, which `LooseJson` reads.
"""

from __future__ import annotations

import json
import re
from io import StringIO

from moe_gateway.replies.formats.gemma.tags import NOT_IN_KEYS, QUOTE, TAGS
from moe_gateway.replies.json_strings import quote
from moe_gateway.replies.loose_json import LooseJson, Members
from moe_gateway.replies.scanner import Broken, Scanner, Wait
from moe_gateway.replies.schemas.parameters import Parameters

_KEY_END = re.compile(f"[{re.escape(NOT_IN_KEYS)}]")
_ANY_TAG = re.compile("|".join(map(re.escape, (QUOTE, TAGS.call_start, TAGS.call_end))))
_BEFORE_VALUES = (":", "=", "[", ",")
# In a string without its opening quote, these may be no part of it.
_SECOND_READING = re.compile(r"""\A[\s"']|,\s*+[\w-]++\s*+[:=]|[:=\[,]\s*+\Z""")


class GemmaValues(LooseJson):
    """Reads the arguments of one call."""

    def __init__(self, scanner: Scanner, parameters: Parameters) -> None:
        super().__init__(scanner)
        self._parameters = parameters

    def arguments(self, closer: str) -> Wait[Members]:
        """Reads from after the opening bracket to after `closer`."""
        members: Members = {}
        self._awaited.append(closer)
        while not (yield from self.skip(closer)):
            key = yield from self.key()
            is_string = key not in members and self._takes_only_strings(key)
            value = (yield from self._unopened_string()) if is_string else None
            self.put(members, key, value or (yield from self.value()))
            if not (yield from self.skip(",")) and self._scanner.ahead(1) != closer:
                raise Broken
        return members

    def key(self) -> Wait[str]:
        key: str
        if (char := (yield from self.skip_space())) == "<":
            key = yield from self._string(followers=":=")
        elif char in ('"', "'"):
            key = json.loads((yield from self._strings.read()))
        elif not (key := (yield from self._take_until(_KEY_END)).strip()):
            raise Broken
        if not (yield from self.skip(":")) and not (yield from self.skip("=")):
            raise Broken
        return key

    def value(self) -> Wait[str]:
        if (yield from self.skip_space()) == "<":
            return quote((yield from self._string(followers="," + self._awaited[-1])))
        return (yield from super().value())

    def _takes_only_strings(self, key: str) -> bool:
        return key in self._parameters and self._parameters.types(key) == {"string"}

    def _unopened_string(self) -> Wait[str | None]:
        """Reads a string that lacks its opening quote, if one with a single reading is next."""
        scanner = self._scanner
        tag, end = yield from scanner.find(_ANY_TAG)
        text = scanner.between(0, end)
        if tag != QUOTE or not text or _SECOND_READING.search(text):
            return None
        if not (yield from self._is_followed_by("," + self._awaited[-1], end)):
            return None
        scanner.take(end + len(QUOTE))
        self.mended = True
        return quote(text)

    def _string(self, followers: str) -> Wait[str]:
        """Reads a string. A quote ends it only before one of the `followers`, and it may hold whole
        calls."""
        scanner = self._scanner
        if not (yield from scanner.skip(QUOTE)):
            raise Broken
        text = StringIO()
        last = QUOTE  # the latest piece of the text that is not blank
        holds_call = False
        in_example = False  # in a string of that call
        while (yield from scanner.char()):
            if not (yield from scanner.sees(QUOTE)):
                holds_call |= yield from scanner.sees(TAGS.call_start)
                piece = scanner.take_to_tag()
            elif in_example:
                in_example = False
                piece = scanner.take(len(QUOTE))
            elif (yield from self._is_followed_by(followers, 0)):
                scanner.take(len(QUOTE))
                return text.getvalue()
            else:
                in_example = last.endswith(_BEFORE_VALUES)
                piece = scanner.take(len(QUOTE))
                doubled = last == QUOTE or (not in_example and (yield from scanner.sees(QUOTE)))
                if doubled or (in_example and not holds_call):  # one may be missing or too many
                    raise Broken
            text.write(piece)
            last = piece.strip() or last
        raise Broken

    def _is_followed_by(self, followers: str, quote_at: int) -> Wait[bool]:
        at = yield from self._scanner.past_space(quote_at + len(QUOTE))
        return (yield from self._scanner.char(at)) in tuple(followers)
