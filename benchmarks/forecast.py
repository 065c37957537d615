"""Compares what `moe-ctl plan` forecasts with what `benchmarks.profile` has measured.

    python -m benchmarks.forecast build/profile.json --model model.gguf

Run it on the same machine. Each profile is planned with the settings of its launch, and with the
disk's and the RAM's rates of that run where it has them.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.profile.session import Record

FIGURES = ("decode_tok_s", "prompt_tok_s")


def forecast(model: Path, settings: Record, ceilings: Record) -> Record:
    command = [sys.executable, "-c", "from moe_gateway.ctl import main; main()", "plan", "--json"]
    command += ["--model", str(model), *(f"--set={key}={value}" for key, value in settings.items())]
    command += [f"--{p}-rate={ceilings[p] / 1e9:.3f}GB" for p in ("disk", "ram") if ceilings.get(p)]
    with tempfile.TemporaryDirectory() as empty:
        env = {name: value for name, value in os.environ.items() if not name.startswith("MOE_")}
        done = subprocess.run(command, env=env | {"XDG_CONFIG_HOME": empty}, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    return dict(json.loads(done.stdout))


def comparison(results: Record, model: Path) -> Iterator[str]:
    for name, profile in results["profiles"].items():
        ours = profile.get("ours", {})
        if not (median := ours.get("speed", {}).get("median")):
            yield f"{name}: its speed was not measured"
            continue
        plan = forecast(model, ours["launches"][0]["settings"], results.get("ceilings", {}))
        for figure, parts in zip(FIGURES, ("token_seconds", "prompt_seconds"), strict=True):
            times = ", ".join(f"{part} {seconds:.4g} s" for part, seconds in plan[parts].items())
            yield (
                f"{name} {figure}: measured {median[figure]:,.1f}, planned {plan[figure]:,.1f}, "
                f"{plan[figure] / median[figure] - 1:+.0%} ({times})"
            )
        for tier, share in plan["hit_shares"].items():
            measured = median.get(f"{tier}_hit_share", 0)
            yield f"{name} hits in {tier}: measured {measured:.1%}, planned {share:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.forecast",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("results", type=Path, help="as benchmarks.profile wrote them")
    parser.add_argument("--model", type=Path, required=True)
    args = parser.parse_args()
    print(*comparison(json.loads(args.results.read_text()), args.model), sep="\n")


if __name__ == "__main__":
    main()
