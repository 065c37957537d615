"""How fast a request is going now."""

from collections import deque

MOST_MARKS = 4096  # a faster count gets a shorter window


class Pace:
    """The recent rate of a growing count."""

    def __init__(self, window_seconds: float, at: float, count: int) -> None:
        self._window = window_seconds
        self._marks = deque([(at, count)], MOST_MARKS)

    def mark(self, at: float, count: int) -> None:
        self._marks.append((at, count))
        while self._marks[1][0] < at - self._window:
            self._marks.popleft()

    def rate(self, now: float) -> float | None:
        """The count's growth a second, or None before its second mark. A pause lowers it only
        once it is longer than the gaps between marks have been."""
        start, first = self._marks[0]
        end, last = self._marks[-1]
        if end <= start:
            return None
        gap = (end - start) / (len(self._marks) - 1)
        return (last - first) / (max(end, now - 2 * gap) - start)
