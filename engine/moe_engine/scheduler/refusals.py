"""How long requests wait for a card that other programs have filled."""

from __future__ import annotations

import math

RETRY_SECONDS = 0.25
PATIENCE_SECONDS = 60.0
FORGOTTEN_SECONDS = 10.0  # a refusal so long after the last begins a new wait


class Refusals:
    """Times the driver's refusals that nothing of ours could make room for."""

    def __init__(self) -> None:
        self.have_lasted = False  # a request has failed for them
        self._first = self._last = -math.inf

    def note(self, now: float) -> bool:
        """Counts a refusal. False once they have gone on for too long."""
        if now - self._last > FORGOTTEN_SECONDS:
            self._first = now
        self._last = now
        self.have_lasted = now - self._first >= PATIENCE_SECONDS
        return not self.have_lasted

    def forget(self) -> None:
        self._last = -math.inf

    def seconds_until_retry(self, now: float) -> float:
        return max(self._last + RETRY_SECONDS - now, 0.0)
