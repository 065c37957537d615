"""The tags of DSML. `MARK` is one token, and the rest of each tag is plain text."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from moe_gateway.replies.formats.tagged.tags import Tags
from moe_gateway.replies.scanner import Scanner, Wait

MARK = "｜DSML｜"
INVOKE = "invoke"
PARAMETER = "parameter"
IS_STRING = '" string="'  # follows a parameter's name

USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"

_MARKS = (MARK, "｜｜DSML｜｜", "|DSML|", "||DSML||")  # as models have spelled it
_MAX_TAG_CHARS = 400
_INSIDE = re.compile(r"( ?)(\w*)(.*)")


@dataclass(frozen=True, kw_only=True)
class DsmlTags(Tags):
    """`call_start` and `value_start` end where a name begins."""

    value_start: str
    value_end: str

    @classmethod
    def spelled(cls, gap: str, block: str) -> DsmlTags:
        """`gap` follows the mark, and `block` names the tag around all calls."""
        return cls(
            list_start=f"<{MARK}{gap}{block}>",
            list_end=f"</{MARK}{gap}{block}>",
            call_start=f'<{MARK}{gap}{INVOKE} name="',
            call_end=f"</{MARK}{gap}{INVOKE}>",
            value_start=f'<{MARK}{gap}{PARAMETER} name="',
            value_end=f"</{MARK}{gap}{PARAMETER}>",
        )


class Tag(NamedTuple):
    """A tag as the model wrote it."""

    closes: bool
    mark: str  # with any space after it
    word: str
    attributes: str
    end: int  # ahead of the cursor

    def opens(self, word: str) -> bool:
        return self.word == word and not self.closes

    def ends(self, word: str) -> bool:
        return self.word == word and self.closes

    @property
    def is_block(self) -> bool:
        """Whether it stands around all calls, under any release's name or a misspelt one."""
        return "call" in self.word.lower() and not self.attributes


def peek_tag(scanner: Scanner, at: int = 0) -> Wait[Tag | None]:
    """The whole tag at `at`, if it has the mark in any spelling."""
    if (yield from scanner.char(at)) != "<":
        return None
    closes = (yield from scanner.char(at + 1)) == "/"
    start = at + 1 + closes
    for mark in _MARKS:
        if (yield from scanner.sees(mark, start)):
            break
    else:
        return None
    start += len(mark)
    for end in range(start, start + _MAX_TAG_CHARS):
        if (char := (yield from scanner.char(end))) in ("<", "\n", ""):
            break
        if char == ">" and (inside := _INSIDE.match(scanner.between(start, end))):
            gap, word, attributes = inside.groups()
            return Tag(closes, mark + gap, word, attributes.strip(), end + 1)
    return None
