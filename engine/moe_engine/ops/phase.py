"""What a forward pass is for. A back end chooses its kernels by it."""

from enum import Enum, auto

SHORT_PREFILL_TOKENS = 1024


class Phase(Enum):
    DECODE = auto()  # at most MAX_ROWS rows, of any sequences
    SHORT_PREFILL = auto()  # one sequence's whole prefill, whose experts the CPU may share
    PREFILL = auto()  # a chunk of one sequence's prefill


def prefill_phase(uncached_tokens: int | None) -> Phase:
    """The phase for every chunk of a prefill of that many tokens, if they are known."""
    if uncached_tokens is not None and uncached_tokens <= SHORT_PREFILL_TOKENS:
        return Phase.SHORT_PREFILL
    return Phase.PREFILL
