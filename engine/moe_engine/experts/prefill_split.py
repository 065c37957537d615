"""Which of a short prefill's experts the CPU computes, while the rest cross PCIe."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MOST_CPU_PAIRS = 1024  # their results need pinned RAM
# Of the time that one row takes, which is mostly reading and decoding the weights: on a Xeon core,
# 190 us for the first row of a Qwen3.6 expert and 45 us for each further one.
FURTHER_ROW_COST = 0.25
FEWEST_TIMED = 4  # experts on each side; with fewer, the time is mostly overhead
MOST_CORRECTION = 4.0  # bounded, since a side that gets no work is never timed again


class CpuShare(NamedTuple):
    on_cpu: list[int]
    uploads: int
    cpu_cost: float  # as expected from decoding's rates, in uploads


class PrefillSplit:
    """Divides experts between the CPU and PCIe. It starts from decoding's rates, and corrects them
    by how earlier layers turned out, since dozens of experts go at other rates than the one or two
    of a decode step."""

    def __init__(self) -> None:
        self._correction = 1.0

    def share(
        self,
        rows: NDArray[np.intp],
        from_disk: int,
        pcie_over_cpu: float,
        most_experts: int,
        upload_share: float | None,
    ) -> CpuShare:
        """Gives the CPU the experts with the fewest rows, until both sides would finish together.

        `rows` counts, for each expert, the rows that would need it uploaded from RAM. `from_disk`
        more experts will be uploaded anyway.
        """
        candidates = np.flatnonzero(rows)
        candidates = candidates[rows[candidates].argsort(kind="stable")]
        counts = rows[candidates]
        costs = pcie_over_cpu * (1 + FURTHER_ROW_COST * (counts - 1)).cumsum()
        if upload_share is None:
            uploads = from_disk + np.arange(len(counts), 0, -1)
            taken = int(np.count_nonzero(self._correction * costs <= uploads))
        else:
            taken = round(len(counts) * (1 - upload_share))
        fitting = int(np.count_nonzero(counts.cumsum() <= MOST_CPU_PAIRS))
        taken = max(0, min(taken, fitting, most_experts))
        return CpuShare(
            on_cpu=sorted(candidates[:taken].tolist()),
            uploads=from_disk + len(counts) - taken,
            cpu_cost=float(costs[taken - 1]) if taken else 0.0,
        )

    def record(self, share: CpuShare, cpu_seconds: float, pcie_seconds: float) -> None:
        """Corrects the expected costs by how long each side took."""
        if min(len(share.on_cpu), share.uploads) >= FEWEST_TIMED:
            seen = cpu_seconds / share.cpu_cost / (pcie_seconds / share.uploads)
            seen = min(max(seen, 1 / MOST_CORRECTION), MOST_CORRECTION)
            self._correction *= (seen / self._correction) ** 0.25
