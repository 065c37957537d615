"""How much of the vocabulary the MTP head scores.

Scoring all of it takes longer than the head's block. Vocabularies list English and code first, and
other languages later, so a conversation often needs only the first part. A token that is left out
cannot be guessed, which costs a draft and changes no reply.
"""

from __future__ import annotations

from collections.abc import Sequence

# Each size gets a graph of its own. With Qwen3.6's vocabulary the first covers over 99% of this
# project's code and pages, and the second of Chinese messages.
SIZES = (98_304, 163_840)
RECENT_TOKENS = 256
MOST_LEFT_OUT = 5  # of the recent tokens; more lost drafts would cost about what is saved


def scored_tokens(tokens: Sequence[int], vocab: int) -> int:
    """How many of the vocabulary's first tokens to score, after these."""
    recent = tokens[-RECENT_TOKENS:]
    allowed = MOST_LEFT_OUT * len(recent) // RECENT_TOKENS
    for size in SIZES:
        if size < vocab and sum(token >= size for token in recent) <= allowed:
            return size
    return vocab
