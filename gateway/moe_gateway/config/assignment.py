"""One value for one key, before it has been checked."""

from dataclasses import dataclass
from typing import Any

from moe_engine.errors import UserError


@dataclass(frozen=True)
class Assignment:
    key: str
    value: Any
    source: str  # for messages: a file, a variable or a flag


def parse_assignment(text: str, source: str = "--set") -> Assignment:
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"{source} {key!r} has no value; write KEY=VALUE, as in limits.ram=8GiB")
    return Assignment(key.strip(), value, source)
