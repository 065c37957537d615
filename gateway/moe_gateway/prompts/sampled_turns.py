"""Puts the tokens that were sampled in place of what the template made of a turn.

The turn's content gets a flag for the template to carry. The text from the turn's first token to
its end token is then replaced by the token ids. Both use lone surrogates, as marks do.
"""

import re
from collections.abc import Callable, Sequence

from moe_gateway.prompts.marks import MARK

_FLAG = re.compile("\ud802([0-9]+)\ud802")
_IDS = re.compile("\ud803([0-9,]*)\ud804?")


def flag(index: int) -> str:
    return f"\ud802{index}\ud802"


def splice(text: str, turns: Sequence[Sequence[int]], start: str, ends: list[str]) -> str | None:
    """`start` and `ends` spell special tokens. None if the template's turns are not so enclosed."""
    start, pieces, done = MARK + start, list[str](), 0
    ending = re.compile("|".join(re.escape(MARK + end) for end in ends) or "(?!)")
    for found in _FLAG.finditer(text):
        first, end = text.rfind(start, done, found.start()), ending.search(text, found.end())
        if first < 0 or not end or start in text[found.end() : end.start()]:
            return None
        pieces += text[done:first], "\ud803", ",".join(map(str, turns[int(found[1])])), "\ud804"
        done = end.start()
    spliced = "".join(pieces) + text[done:]
    return None if "\ud802" in spliced else spliced


def encode(text: str, encode_text: Callable[[str], list[int]]) -> list[int]:
    tokens: list[int] = []
    for index, piece in enumerate(_IDS.split(text)):
        tokens += map(int, filter(None, piece.split(","))) if index % 2 else encode_text(piece)
    return tokens
