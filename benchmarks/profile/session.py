"""What all steps of one invocation share: the options, the clock and the results file."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.gauges import VramGauge
from benchmarks.profile.profiles import Profile
from moe_engine.errors import UserError
from moe_engine.model_file.header import GgufFile, read_gguf
from moe_gateway.ctl.bench.conversation import FIRST_PROMPT, Lengths
from moe_gateway.ctl.bench.workload import Workload

Record = dict[str, Any]


class Session:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.results: Record = {"version": 1, "command": sys.argv[1:], "profiles": {}}
        self.log: Path = options.out.with_suffix(".log")  # of the programs measured
        self.failed = False
        self._start = time.monotonic()
        options.out.parent.mkdir(parents=True, exist_ok=True)
        self.log.write_bytes(b"")

    def workload(self, profile: Profile) -> Workload:
        prompt = self.options.prompt or profile.prompt
        decode = self.options.decode
        return Workload(prompt, decode // 3, decode, follow_up=min(profile.follow_up, prompt))

    def conversation(self) -> Lengths:
        return Lengths(self.options.prompt or FIRST_PROMPT)

    def record(self, profile: str, name: str) -> Record:
        record: Record = self.results["profiles"].setdefault(profile, {}).setdefault(name, {})
        return record

    def seconds_for_step(self) -> float:
        left: float = self.options.total_seconds - (time.monotonic() - self._start)
        if left < 1:
            raise TimeoutError("--total-seconds are used up")
        return min(left, float(self.options.step_seconds))

    @contextmanager
    def step(self, title: str, record: Record) -> Iterator[None]:
        """Runs a block as one step, and notes its failure in `record` without raising.

        The results are saved either way.
        """
        self.say(title)
        logged = self.log.stat().st_size
        try:
            yield
        except Exception as error:
            self.failed = True
            record.setdefault("errors", []).append(f"{title}: {type(error).__name__}: {error}")
            self.say(f"failed: {record['errors'][-1]}")
            lines = self.log.read_bytes()[logged:].decode(errors="replace").splitlines()
            print(*lines[-8:], sep="\n", flush=True)
        finally:
            self.save()

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._start:4.0f} s] {text}", flush=True)

    def save(self) -> None:
        partial = self.options.out.with_suffix(".partial")
        partial.write_text(json.dumps(self.results, indent=1) + "\n")
        partial.replace(self.options.out)


def open_session(options: argparse.Namespace) -> tuple[Session, GgufFile]:
    """Starts a command's session, or exits if the model cannot be read."""
    try:
        file = read_gguf(options.model)
    except UserError as error:
        sys.exit(str(error))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # still ends what it started
    session = Session(options)
    session.results |= {"machine": machine(), "model": file.metadata.get("general.name")}
    return session, file


def machine() -> Record:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), None)
    return {"cpu": cpu, "cores": len(os.sched_getaffinity(0)), "gpus": VramGauge().names}
