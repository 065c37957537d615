"""The tags that set off a reply's reasoning and its calls."""

from dataclasses import dataclass

CALL_START = "<tool_call>"
CALL_END = "</tool_call>"


@dataclass(frozen=True)
class Tags:
    """The defaults are the tags that most models share."""

    think_start: str = "<think>"
    think_label: str = ""  # a word that follows `think_start`
    think_end: str = "</think>"
    call_start: str = CALL_START
    call_end: str = CALL_END
    list_start: str = ""  # opens all calls at once
    list_end: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        """The tags that start calls: the template's own, then what models write in its place."""
        return (self.list_start, self.call_start) if self.list_start else (self.call_start,)
