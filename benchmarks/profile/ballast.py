"""Caps RAM without a cgroup: a process takes all that is available but the cap.

`python -m benchmarks.profile.ballast BYTES` is that process. It prints its figures as a line of
JSON, and holds the memory until its input closes.
"""

from __future__ import annotations

import json
import mmap
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from moe_engine.host import cgroups, libc, machine

PIECE_BYTES = 32 << 20
MOST_PIECES = 128  # between two looks at what is available
LEAST_LEFT_BYTES = 1 << 30


@contextmanager
def ballast(leave_bytes: int, record: dict[str, Any]) -> Iterator[None]:
    """Leaves only `leave_bytes` of the machine's RAM available during the block.

    Its figures go into `record`. Raises RuntimeError if the cap did not hold throughout.
    """
    command = [sys.executable, "-m", __name__, str(leave_bytes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        try:
            if line := process.stdout.readline():
                record |= json.loads(line)
                yield
            if not line or process.poll() is not None:
                raise RuntimeError(f"the ballast ended with status {process.wait()}: no cap held")
        finally:
            process.kill()


def available_bytes() -> int:
    """What the machine and every cgroup around this process can still give."""
    _, available = machine.total_and_available()
    in_cgroups = cgroups.available(cgroups.memory_groups())
    return available if in_cgroups is None else min(available, in_cgroups)


def take_all_but(leave_bytes: int, available: Callable[[], int]) -> list[mmap.mmap]:
    """Takes at most half of the excess at a time, so that it never passes the mark by much."""
    pieces: list[mmap.mmap] = []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        while (excess := (available() - leave_bytes) // PIECE_BYTES) > 0:
            count = min(max(excess // 2, 1), MOST_PIECES)
            pieces += threads.map(_resident_piece, [PIECE_BYTES] * count)
    return pieces


def _resident_piece(nbytes: int) -> mmap.mmap:
    piece = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages
        piece.madvise(mmap.MADV_HUGEPAGE)
    np.frombuffer(piece, np.uint8)[:: mmap.PAGESIZE] = 1  # NumPy releases the GIL
    return piece


def main() -> None:
    leave_bytes = int(sys.argv[1])
    if leave_bytes < LEAST_LEFT_BYTES:
        sys.exit("a ballast must leave at least 1 GiB, or the machine would stall; raise the cap")
    if psutil.swap_memory().total:
        sys.exit("a ballast would be swapped out here; use a cgroup, or a machine without swap")
    libc.end_with_parent()
    Path("/proc/self/oom_score_adj").write_text("1000")  # the first to go under pressure
    start = time.monotonic()
    pieces = take_all_but(leave_bytes, available_bytes)
    figures = {
        "held_bytes": len(pieces) * PIECE_BYTES,
        "left_bytes": available_bytes(),
        "fill_seconds": time.monotonic() - start,
    }
    print(json.dumps(figures), flush=True)
    sys.stdin.buffer.read()


if __name__ == "__main__":
    main()
