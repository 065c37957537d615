"""Launch shapes for the recurrences of a DeltaNet layer over one sequence's prompt."""

from __future__ import annotations

from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.ops.tensors import Tensor

# As in delta_prompt.cu.
RUN_ROWS = 32
TEAMS = 16  # of eight threads, in a block of `delta_prompt`
TEAM_VALUES = 8


def convolve(launch: Launcher, out: Tensor, fields: bytes) -> None:
    grid = ceil_div(out.width // 4, 128), ceil_div(out.rows, RUN_ROWS)
    launch("convolve_prompt", grid, 128, fields)


def delta_rule(launch: Launcher, out: Tensor, fields: bytes) -> None:
    launch("delta_prompt", (out.width // (TEAMS * TEAM_VALUES),), 8 * TEAMS, fields)
