"""What this machine and this process's cgroup allow."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
from pathlib import Path

GIB = 1 << 30
CGROUPS = Path("/sys/fs/cgroup")


def _sizes(path: str) -> dict[str, int]:
    lines = (line.split() for line in Path(path).read_text(errors="replace").splitlines())
    return {words[0].rstrip(":"): int(words[1]) << 10 for words in lines if words[-1:] == ["kB"]}


def cgroup_ram_limit(
    membership: Path = Path("/proc/self/cgroup"), root: Path = CGROUPS
) -> int | None:
    """The tightest limit on this process or on a group above it, in cgroup v2 or v1."""
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                limits.append(int((root / controllers / folder / file).read_text()))
    return min((limit for limit in limits if limit < 1 << 60), default=None)


def ram_limit(asked: int | None, held: int = 0) -> int:
    """`limits.ram` as a figure. `auto` leaves a quarter of the machine, and what others use:
    `held` is what we have already."""
    memory = _sizes("/proc/meminfo")
    if asked is None:
        available = memory["MemAvailable"] + held
        asked = min(memory["MemTotal"] * 3 // 4, available - min(GIB, available // 8))
    return min(asked, cgroup_ram_limit() or asked)


def resident_bytes() -> int:
    """This process's RAM, after it has returned what it no longer uses."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    return _sizes("/proc/self/status")["VmRSS"]


def physical_cores() -> int:
    """Of those that this process may use. A core's second thread adds nothing to these loops."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings.read_text() if siblings.exists() else str(cpu))
    return len(cores)
