"""Choosing a token from logits. The GPU's `sample.cu` does the same inside the graph."""

from __future__ import annotations

import math
import secrets
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from moe_engine import _native
from moe_engine.protocol import Logprobs, Sampling

Logits = NDArray[np.float32]
EDIT = np.dtype(_native.edit_fields())
NO_TOKEN = -1  # every token was ruled out, or the logits are not numbers
GOLDEN = 0x9E3779B97F4A7C15
SEED_STEP = 0xD1B54A32D192ED03  # from one position to the next


@dataclass(frozen=True)
class Draw:
    """Everything that decides one token."""

    sampling: Sampling = field(default_factory=lambda: Sampling(temperature=0))
    seed: int = 0
    edits: NDArray[np.void] | None = None  # EDITs, at most one for each token
    mask: NDArray[np.uint32] | None = None  # a set bit allows its token
    forced: int | None = None

    def with_likely_next(self, count: int) -> list[Draw]:
        """This draw, and the next ones unless penalties or constraints would change them."""
        ahead = range(1, 1 + count) if self._is_plain else ()
        return [self, *(replace(self, seed=(self.seed + n * SEED_STEP) % 2**64) for n in ahead)]

    def is_same(self, other: Draw) -> bool:
        """Whether both surely choose the same token. It compares no arrays."""
        return self is other or (self._is_plain and other._is_plain and self == other)

    @property
    def _is_plain(self) -> bool:
        return self.edits is None and self.mask is None and self.forced is None


NO_DRAW = Draw(forced=0)  # for a row whose token is not wanted


class Sampler:
    """Makes a request's draws. Each depends on the seed and the position, not on the batch."""

    def __init__(
        self, sampling: Sampling, prompt: Sequence[int], banned: tuple[int, ...] = ()
    ) -> None:
        self._sampling = sampling
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._history = array("i", prompt)
        self._recent: Counter[int] = Counter()
        self._generated: set[int] = set()
        self._edits = np.zeros(64, EDIT)
        self._index: dict[int, int] = {}
        for token, bias in (sampling.logit_bias | dict.fromkeys(banned, -math.inf)).items():
            self._edit(token)["add"] = bias
        self._window = sampling.repeat_last_n if sampling.repeat_penalty != 1 else 0
        for token in prompt[max(0, len(prompt) - self._window) :]:
            self._count_recent(token, 1)

    def draw(self, mask: NDArray[np.uint32] | None = None, forced: int | None = None) -> Draw:
        seed = (self._seed * GOLDEN + len(self._history) * SEED_STEP) % 2**64
        edits = self._edits[: len(self._index)] if self._index else None
        return Draw(self._sampling, seed, edits, mask, forced)

    def accept(self, token: int) -> None:
        s = self._sampling
        self._history.append(token)
        if s.presence_penalty or s.frequency_penalty:
            penalty = s.frequency_penalty
            if token not in self._generated:
                penalty += s.presence_penalty
            self._edit(token)["add"] -= penalty
            self._generated.add(token)
        if self._window:
            self._count_recent(token, 1)
            if len(self._history) > self._window:
                self._count_recent(self._history[-self._window - 1], -1)

    def _count_recent(self, token: int, change: int) -> None:
        self._recent[token] += change
        self._edit(token)["repeat"] = self._sampling.repeat_penalty if self._recent[token] else 1

    def _edit(self, token: int) -> np.void:
        if token not in self._index:
            index = self._index[token] = len(self._index)
            if index == len(self._edits):
                self._edits = np.concatenate([self._edits, np.zeros_like(self._edits)])
            added = self._edits[index]
            added["token"] = token
            added["repeat"] = 1
        edit: np.void = self._edits[self._index[token]]
        return edit


def sample(logits: Logits, draw: Draw) -> int:
    """Draws a token, or gives NO_TOKEN.

    Tokens that tie with the last one that top_k or top_p keeps are kept too.
    """
    if draw.forced is not None:
        return draw.forced
    s = draw.sampling
    logits = _adjusted(logits, draw)
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        return NO_TOKEN
    if s.temperature == 0:
        return best
    floor = logits[best] - _native.NEGLIGIBLE * max(s.temperature, 1)
    if 0 < s.top_k < len(logits):
        floor = max(floor, np.partition(logits, -s.top_k)[-s.top_k])
    (tokens,) = np.nonzero((logits >= floor) & (logits > -np.inf))
    gaps = logits[tokens] - logits[best]
    least = math.log(s.min_p) if s.min_p > 0 else -math.inf
    if s.top_p < 1:
        ranked = np.sort(gaps)[::-1]
        mass = np.exp(ranked, dtype=np.float64).cumsum()
        least = max(least, ranked[np.searchsorted(mass, s.top_p * mass[-1])])
    tokens = tokens[gaps >= least]
    gaps = gaps[gaps >= least]
    return int(tokens[(gaps + min(s.temperature, 1e30) * _gumbel(draw.seed, tokens)).argmax()])


def log_probabilities(logits: Logits, chosen: int, top: int) -> Logprobs:
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum(dtype=np.float64))
    best = np.argpartition(shifted, -top)[-top:].tolist() if top else []
    ranked = sorted(best, key=lambda token: (-shifted[token], token))
    return Logprobs(chosen=float(shifted[chosen]), top=[(t, float(shifted[t])) for t in ranked])


def _adjusted(logits: Logits, draw: Draw) -> Logits:
    if (edits := draw.edits) is not None:
        logits = logits.copy()
        old = logits[edits["token"]]
        repeat = edits["repeat"]
        logits[edits["token"]] = np.where(old > 0, old / repeat, old * repeat) + edits["add"]
    if draw.mask is not None:
        allowed = np.unpackbits(draw.mask.view(np.uint8), count=len(logits), bitorder="little")
        logits = np.where(allowed, logits, np.float32(-np.inf))
    return logits


def _gumbel(seed: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    """Noise from SplitMix64's mixing function; the largest noisy logit is a fair draw."""
    z = (tokens.astype(np.uint64) + np.uint64(1)) * np.uint64(GOLDEN) + np.uint64(seed)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    uniform = ((z >> np.uint64(41)) + 0.5) / 2**23
    return np.asarray(-np.log(-np.log(uniform)))
