"""The histograms of /metrics, which a snapshot is too coarse to feed."""

from prometheus_client import CollectorRegistry, Histogram, disable_created_metrics

_WAITS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOKENS = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1)


class Latencies:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.queue = self._histogram("queue", "From arrival until the engine starts on it", _WAITS)
        self.first_token = self._histogram("first_token", "From arrival to the first token", _WAITS)
        self.token = self._histogram("token", "A reply's mean time between tokens", _TOKENS)
        self.request = self._histogram("request", "From arrival to completion", _WAITS)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"moe_{name}_seconds", meaning, buckets=buckets, registry=self.registry)
