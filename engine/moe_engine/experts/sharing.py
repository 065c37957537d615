"""Which of a short prompt's experts the CPU computes, while the rest cross the bus."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

MOST_CPU_PAIRS = 768  # their results need pinned RAM
# Of the time that one row takes, which is mostly reading and decoding the weights: on a Xeon core,
# 190 us for the first row of a Qwen3.6 expert and 45 us for each further one.
FURTHER_ROW_COST = 0.25


def share_with_cpu(
    rows: NDArray[np.intp],
    from_disk: int,
    bus_over_cpu: float,
    most_experts: int,
    upload_share: float | None,
) -> list[int]:
    """`rows` counts, for each expert, the rows that would need it uploaded from RAM. `from_disk`
    more experts will be uploaded anyway. Those with the fewest rows go to the CPU, until both
    sides would finish together."""
    candidates = np.flatnonzero(rows)
    candidates = candidates[rows[candidates].argsort(kind="stable")]
    counts = rows[candidates]
    if upload_share is None:
        cpu_time = bus_over_cpu * (1 + FURTHER_ROW_COST * (counts - 1)).cumsum()
        taken = int(np.count_nonzero(cpu_time <= from_disk + np.arange(len(counts), 0, -1)))
    else:
        taken = round(len(counts) * (1 - upload_share))
    fitting = int(np.count_nonzero(counts.cumsum() <= MOST_CPU_PAIRS))
    return sorted(candidates[: max(0, min(taken, fitting, most_experts))].tolist())
