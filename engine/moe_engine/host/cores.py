"""The CPU's cores that this process may use."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

DEVICES = Path("/sys/devices")
EFFICIENT_SHARE = 0.75  # of the best core's capacity; favoured cores differ by a few percent
LEAST_THREADS = 4


@dataclass(frozen=True)
class Cores:
    """Physical cores. A core's second thread adds nothing to our loops."""

    performance: int
    efficiency: int = 0

    @property
    def worth_a_thread(self) -> int:
        """Each product waits for its slowest thread, so efficiency cores only make up the number
        where there are few others."""
        return max(self.performance, min(self.performance + self.efficiency, LEAST_THREADS))


def find_cores(devices: Path = DEVICES) -> Cores:
    folders = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in os.sched_getaffinity(0)}
    capacities = {cpu: int(_text(folder / "cpu_capacity") or 0) for cpu, folder in folders.items()}
    best = max(capacities.values())
    atoms = _listed(_text(devices / "cpu_atom/cpus"))  # Intel's, whose capacities may read alike
    is_efficient = {}
    for cpu, folder in folders.items():
        core = _text(folder / "topology/thread_siblings_list") or str(cpu)
        is_efficient[core] = cpu in atoms or capacities[cpu] < EFFICIENT_SHARE * best
    efficiency = sum(is_efficient.values())
    if efficiency == len(is_efficient):  # so none is slower than the rest
        return Cores(efficiency)
    return Cores(len(is_efficient) - efficiency, efficiency)


def auto_threads(on_gpu: bool) -> int:
    """`engine.threads = auto` as a figure."""
    spare_cores = 1 if on_gpu else 0  # for the gateway, and to drive the GPU
    return max(1, min(find_cores().worth_a_thread - spare_cores, 16))


def leaves_a_cpu(threads: int) -> bool:
    """Whether a logical CPU is free beside so many threads."""
    return threads < len(os.sched_getaffinity(0))


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""


def _listed(ranges: str) -> set[int]:
    """Reads the kernel's list of CPUs, as in "0-3,8"."""
    bounds = (part.split("-") for part in ranges.split(",") if part)
    return {cpu for ends in bounds for cpu in range(int(ends[0]), int(ends[-1]) + 1)}
