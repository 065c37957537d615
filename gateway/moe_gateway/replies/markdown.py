"""Follows streamed Markdown far enough to tell whether the next character would be in code."""

from __future__ import annotations

import re

_FENCE = re.compile(r"\s*(~{3,})[^~]*|\s*(`{3,})[^`]*|[^`]*(`{3,})\w*\s*")
_HEAD_CHARACTERS = 80


class MarkdownTracker:
    def __init__(self) -> None:
        self._line: list[str] = []
        self._head = ""  # of the line
        self._backticks = 0
        self._fence = ""
        self.line_start = True  # but for indentation
        self.fence_is_empty = False

    @property
    def in_code(self) -> bool:
        return bool(self._fence) or self._backticks % 2 == 1

    @property
    def at_closing_fence(self) -> bool:
        return bool(self._fence) and self._head.strip() == self._fence

    def add(self, text: str) -> None:
        *lines, rest = text.split("\n")
        for line in lines:
            self._end_line("".join(self._line) + line)
            self._line, self._backticks, self.line_start = [], 0, True
        self._line.append(rest)
        self._head = (rest if lines else self._head + rest)[:_HEAD_CHARACTERS]
        self._backticks += rest.count("`")
        self.line_start &= not rest.strip()

    def _end_line(self, line: str) -> None:
        if self._fence:
            self.fence_is_empty &= not line.strip()
            if line.rstrip().endswith(self._fence):
                self._fence, self.fence_is_empty = "", False
        elif ("```" in line or "~~~" in line) and (match := _FENCE.fullmatch(line)):
            self._fence, self.fence_is_empty = "".join(match.groups("")), True
