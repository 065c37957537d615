"""Readings of memory and the disk, taken from outside the process that is measured."""

from __future__ import annotations

import mmap
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import pynvml

from moe_engine.arithmetic import ceil_div
from moe_engine.host import libc


class VramGauge:
    """The GPUs' memory in use, less what was at the start; None without a GPU.

    NVML's per-process figures are missing in containers, so keep other programs off the card.
    """

    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
            self._devices = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(count)]
        except pynvml.NVMLError:
            self._devices = []
        self.names = [pynvml.nvmlDeviceGetName(device) for device in self._devices]
        self._baseline = self._used()

    def read(self) -> int | None:
        return self._used() - self._baseline if self._devices else None

    def _used(self) -> int:
        return sum(pynvml.nvmlDeviceGetMemoryInfo(device).used for device in self._devices)


class Peaks:
    """The highest value of each gauge, sampled on a thread until `stop`."""

    def __init__(
        self, gauges: Mapping[str, Callable[[], int | None]], seconds: float = 0.05
    ) -> None:
        self._gauges = gauges
        self._seconds = seconds  # between samples
        self._stopping = threading.Event()
        self._peaks: dict[str, int] = {}
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._thread.start()

    def stop(self) -> dict[str, int]:
        self._stopping.set()
        self._thread.join()
        return self._peaks

    def _sample(self) -> None:
        while not self._stopping.wait(self._seconds):
            for name, gauge in self._gauges.items():
                if (value := gauge()) is not None:
                    self._peaks[name] = max(value, self._peaks.get(name, 0))


def disk_read_bytes() -> int:
    """What the whole machine has read from its disks, page faults included."""
    counters = dict(map(str.split, Path("/proc/vmstat").read_text().splitlines()))
    return int(counters["pgpgin"]) << 10


def read_ahead_bytes(path: Path) -> int | None:
    """What the kernel reads around a page fault in this file. None where it does not say."""
    device = path.stat().st_dev
    folder = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")
    for disk in (folder, folder / ".."):  # the second for a partition
        with suppress(OSError):
            return int((disk / "queue/read_ahead_kb").read_text()) << 10
    return None


def cached_bytes(path: Path) -> int:
    """How much of a file is in the page cache. Linux tells only those who own or may write it."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        address = np.frombuffer(mapped, np.uint8).ctypes.data
        pages = np.zeros(ceil_div(len(mapped), mmap.PAGESIZE), np.uint8)
        libc.call("mincore", address, len(mapped), pages.ctypes.data)
    return int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE


def drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())  # pages that are still dirty would stay
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
