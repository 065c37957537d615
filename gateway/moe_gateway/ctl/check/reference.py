"""Has another process compare the model's first layers with the torch reference."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import msgspec

from moe_engine.errors import UserError
from moe_engine.host import libc
from moe_gateway.config.settings import Settings
from moe_gateway.ctl.check.result import Result
from moe_gateway.workers.process import child_environment

# PyPI's build brings gigabytes of CUDA packages, which could replace those that the engine needs.
INSTALL_TORCH = "pip install torch --index-url https://download.pytorch.org/whl/cpu"
TOKENS = 32
# Rounding activations to 8 bits costs a few hundredths of what a layer adds.
MOST_ERROR = 0.15


def check_reference(path: Path, settings: Settings, tokens: list[int]) -> Result:
    if not importlib.util.find_spec("torch"):
        return Result("reference", "n/a", f"it needs torch: {INSTALL_TORCH}")
    done = subprocess.run(
        [sys.executable, "-P", "-m", "moe_engine.layer_check"],
        input=msgspec.json.encode((settings.for_engine(str(path), 0), tokens[-TOKENS:])),
        capture_output=True,
        env=child_environment(),
        preexec_fn=libc.end_with_parent,
    )
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UserError(last_line or f"its process ended with status {done.returncode}")
    answer = json.loads(done.stdout)
    if "skipped" in answer:
        return Result("reference", "n/a", answer["skipped"])
    errors = answer["errors"]
    shown = ", ".join(f"{error:.1%}" for error in errors)
    detail = f"the CPU's first {len(errors)} layers differ from torch's by {shown}"
    figures = {f"layer_{number}_error": error for number, error in enumerate(errors)}
    return Result("reference", "ok" if max(errors) <= MOST_ERROR else "fail", detail, figures)
