"""A running mean that starts from an assumption, and forgets."""

from __future__ import annotations

import math
from dataclasses import dataclass

OBSERVATIONS_KEPT = 48
# Evidence halves in this many steps, so a source that lost is tried again now and then.
HALF_LIFE_STEPS = 512


@dataclass
class Estimate:
    """A mean of recent observations, which returns to `assumed` while there are none."""

    assumed: float
    assumed_weight: float  # in observations
    total: float = 0.0
    squares: float = 0.0
    weight: float = 0.0
    observed_at: int = 0

    def value(self, step: int) -> float:
        return self.value_assuming(self.assumed, self.assumed_weight, step)

    def value_assuming(self, assumed: float, weight: float, step: int) -> float:
        kept = self._kept(step)
        return (kept * self.total + weight * assumed) / (kept * self.weight + weight)

    def observations(self, step: int) -> float:
        return self._kept(step) * self.weight

    def error(self, step: int, assumed_variance: float) -> float:
        """The part of the value's standard error that more observations could remove."""
        weight = self.observations(step) + self.assumed_weight
        assumed_squares = self.assumed_weight * (self.assumed**2 + assumed_variance)
        squares = self._kept(step) * self.squares + assumed_squares
        variance = squares / weight - self.value(step) ** 2
        return math.sqrt(max(variance * (1 / weight - 1 / OBSERVATIONS_KEPT), 0))

    def observe(self, value: float, step: int) -> None:
        kept = self._kept(step) * (1 - 1 / OBSERVATIONS_KEPT)
        self.total = kept * self.total + value
        self.squares = kept * self.squares + value**2
        self.weight = kept * self.weight + 1
        self.observed_at = step

    def _kept(self, step: int) -> float:
        return float(0.5 ** ((step - self.observed_at) / HALF_LIFE_STEPS))
