"""Integer arithmetic for sizes."""

from collections.abc import Iterator


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(value: int, unit: int) -> int:
    return value + -value % unit


def pieces(count: int, most: int) -> Iterator[tuple[int, int]]:
    """Cuts `count` things into runs of at most `most`, and gives each one's start and length."""
    for first in range(0, count, most):
        yield first, min(most, count - first)
