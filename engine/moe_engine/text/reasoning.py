"""Follows a reply into and out of its reasoning, and says when the budget is spent."""

from __future__ import annotations

import re

from moe_engine.protocol import ReasoningSpec

_MAX_QUOTED_CHARS = 72  # between the end's tag and the backtick that shows it to be quoted
_MAX_STRING_CHARS = 64  # from a string's opening quote to the end's tag inside it
_MAX_TAG_CHARS = 64
_OPEN_STRING = re.compile(r"""(?:^|[\s(\[{=,:])[rfb]?(["'])(?:(?!\1).)*\Z""")


def open_quote(line: str) -> str:
    """The quotation mark that is open at the line's end, if any. The end of reasoning is only
    quoted if that mark comes straight after it."""
    found = _OPEN_STRING.search(line[-_MAX_STRING_CHARS:])
    return found[1] if found else ""


class ReasoningTracker:
    """Tracks whether a reply is in its reasoning, and counts tokens against the budget.

    A tool call in the reasoning puts off the budget, so that it is not cut in two. An end's tag
    between backticks, or last in a quoted string, is taken back when the closing mark comes.
    """

    def __init__(self, settings: ReasoningSpec) -> None:
        self.settings = settings
        self.inside = settings.open
        self.after_call = False  # the reasoning ends in a call, which may end the reply
        self._may_open = not settings.open
        self._in_call = False
        self._count = 0
        self._tail = "\n"
        self._awaited = settings.start_text  # what is left of it
        self._backticks = 0  # on the reasoning's current line
        self._quote_chars = 0  # within so many, a backtick shows that its end was only quoted
        self._line = ""  # its latest characters
        self._closing_quote = ""  # shows the same, if it comes next

    @property
    def opener(self) -> int | None:
        """The token with which the model could open its reasoning now."""
        return self.settings.start_token if self._may_open else None

    @property
    def spent(self) -> bool:
        budget = self.settings.budget
        return self.inside and not self._in_call and budget is not None and self._count >= budget

    def is_cut_short_by(self, end_token: str) -> bool:
        """Whether ending the reply so would leave it with neither an answer nor a call."""
        calls = self._in_call or self.after_call or end_token == self.settings.call_end
        return self.inside and not calls

    def accept(self, token: int, text: str) -> bool:
        """Whether the token belongs to the reasoning or its tags."""
        if self._closing_quote and text:
            self.inside = text.startswith(self._closing_quote)
            self._closing_quote = ""
        if self._quote_chars > 0:
            line, line_break, _ = text.partition("\n")
            self.inside = "`" in line
            self._quote_chars = 0 if self.inside or line_break else self._quote_chars - len(text)
            if not self.inside:
                return False
        if not self.inside and self._awaited:
            awaited = self._awaited
            self._awaited = awaited[len(text) :] if awaited.startswith(text) else ""
            self.inside = text == awaited
            return False
        if not self.inside:
            self.inside = token == self.opener
            self._may_open &= text.isspace()
            return self.inside
        self._follow_calls(text)
        self._count += 1
        self._may_open = False
        end = self.settings.end_text
        recent = self._tail + text
        self.inside = end not in recent
        self._tail = recent[-_MAX_TAG_CHARS:] if self.inside else ""
        _, line_break, line = text.rpartition("\n")
        self._backticks = line.count("`") + (0 if line_break else self._backticks)
        self._line = (line if line_break else self._line + line)[-_MAX_STRING_CHARS - len(end) :]
        if self.inside or self.settings.start_text:
            return True
        if self._backticks % 2:
            self._quote_chars = _MAX_QUOTED_CHARS
        elif self._line.endswith(end):
            self._closing_quote = open_quote(self._line.removesuffix(end))
        return True

    def _follow_calls(self, text: str) -> None:
        """Goes by the text, since a call's tags need not be tokens."""
        recent = self._tail + text

        def completes(tag: str) -> bool:
            return tag in recent[-(len(text) + len(tag) - 1) :]

        self.after_call &= text.isspace()
        if any(completes(f"\n{start}") for start in self.settings.call_starts):
            self._in_call = True
        elif self._in_call and completes(self.settings.call_end):
            self._in_call = False
            self.after_call = recent.rstrip().endswith(self.settings.call_end)
