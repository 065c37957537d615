"""What the n-gram tables of Qwen4 and DeepSeek-V4.1 have in common."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
from gguf import GGMLQuantizationType as Q
from numpy.typing import NDArray

from standins.blueprint import Tensor

MULTIPLIERS = (23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071)  # Qwen's


def primes_from(first: int, count: int) -> list[int]:
    primes = (
        n
        for n in itertools.count(max(first, 2))
        if all(n % factor for factor in range(2, math.isqrt(n) + 1))
    )
    return list(itertools.islice(primes, count))


def hash_keys(multipliers: Sequence[int], sizes: list[int]) -> dict[str, NDArray[np.uint64]]:
    """For heads of these sizes, whose ranges of the table follow each other."""
    return {
        "ple.layer_multipliers": np.array(multipliers, np.uint64),
        "ple.head_vocab_sizes": np.array(sizes, np.uint64),
        "ple.head_offsets": np.cumsum([0, *sizes[:-1]]).astype(np.uint64),
    }


def table_tensor(rows: int, width: int) -> Tensor:
    return Tensor("per_layer_token_embd.weight", (rows, width), Q.IQ4_NL, gain=width**0.5)
