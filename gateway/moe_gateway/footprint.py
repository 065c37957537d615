"""The gateway's own memory, which comes out of the expert cache."""

import ctypes
import gc
import os
from pathlib import Path

# Modules that load on first use took 9 MiB, and a body of the default largest size 62 MiB.
HEADROOM_BYTES = 80 << 20


def release_free_memory() -> None:
    """Hands freed heap back to the kernel, where the C library can (glibc)."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def settled_footprint() -> int:
    """The bytes to set aside for this process. Call it once start-up's garbage is unreachable."""
    gc.collect()
    gc.freeze()  # later collections skip the long-lived objects, so they do not stall streams
    release_free_memory()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return resident_pages * os.sysconf("SC_PAGE_SIZE") + HEADROOM_BYTES
