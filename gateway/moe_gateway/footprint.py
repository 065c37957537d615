"""The gateway's own memory, which comes out of the expert cache."""

import gc

from moe_engine.machine import resident_bytes

# Modules that load on first use took 9 MiB, and a body of the default largest size 62 MiB.
HEADROOM_BYTES = 80 << 20


def settled_footprint() -> int:
    """The bytes to set aside for this process. Call it once start-up's garbage is unreachable."""
    resident = resident_bytes()
    gc.freeze()  # later collections skip the long-lived objects, so they do not stall streams
    return resident + HEADROOM_BYTES
