"""Runs kernels that do not depend on each other side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from moe_engine.backends.cuda.driver import Gpu


class SideStream:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._stream = gpu.new_stream()
        self._forked = gpu.new_event()
        self._joined = gpu.new_event()

    def run_together(self, works: Iterable[Callable[[], None]]) -> None:
        """The first work launches on the main stream, and the others on one beside it. All follow
        the main stream's earlier kernels, and precede its later ones."""
        gpu = self._gpu
        main = gpu.stream
        gpu.record(main, self._forked)
        gpu.wait(self._stream, self._forked)
        try:
            for work in works:
                work()
                gpu.stream = self._stream
        finally:
            gpu.stream = main
            gpu.record(self._stream, self._joined)
            gpu.wait(main, self._joined)
