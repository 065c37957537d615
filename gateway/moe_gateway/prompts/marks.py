"""Keeps special tokens the template's privilege.

The template's own literals get a mark before each special token that they spell, and only marked
spellings become special tokens. The mark is a lone surrogate, which `parse_json` removes from all
input, so nothing a client sends can carry one, however the template cuts and joins its text.
"""

import re

from moe_engine.tokenizer import Tokenizer

MARK = "\ud800"


class Marks:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._special = tokenizer.vocabulary.special
        self._spelling = tokenizer.special_pattern
        self._marked = re.compile(MARK + self._spelling.pattern)

    def mark(self, literal: str) -> str:
        marked = self._spelling.sub(MARK + r"\g<0>", literal)
        # Some templates compose their tokens, as in '<|' + role + '|>'.
        return marked[:-2] + MARK + "<|" if marked.endswith("<|") else marked

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for index, piece in enumerate(self._marked.split(text)):
            if index % 2:
                tokens.append(self._special[piece])
            elif piece:
                tokens += self._tokenizer.encode(piece.replace(MARK, ""))
        return tokens
