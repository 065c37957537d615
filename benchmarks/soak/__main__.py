"""Eight agents on a tiny hybrid model with the real engine, under a memory cgroup, with
disconnects, slow readers, costly requests, cache resizes, worker kills and a full disk. Replies are
checked against a second daemon. Exits with 1 if anything failed."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.soak import faults, glutton, growth
from benchmarks.soak.agent import Agent
from benchmarks.soak.audit import Auditor
from benchmarks.soak.daemon import Daemon
from benchmarks.soak.excesses import TEMPLATE_TRAPS
from benchmarks.soak.record import Record
from benchmarks.soak.turns import CHAT, HANG_SECONDS, MESSAGES, RAW, RESPONSES
from moe_engine.errors import UserError
from moe_engine.model_file.header import read_gguf
from moe_gateway.config import folders
from moe_gateway.config.sizes import parse_size
from standins.variants import write_tiny

ROUTES = (RAW, RAW, RAW, CHAT, CHAT, CHAT, MESSAGES, RESPONSES)  # an agent each
MUST_HAPPEN = (
    *("resumed replies audited", "disconnects", "slow reads"),
    *("resizes", "worker kills", "failed writes", "costly requests", "floods"),
)
AUDIT_SHARE = 0.15  # of the run's length, for what is left to audit at its end


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--think", type=float, default=10, help="seconds between turns")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--ram", type=parse_size, help="default: 544MiB, or 2GiB with cuda")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, help="JSON, with the readings and the daemon's log")
    options = parser.parse_args()
    if not (0 < options.minutes < 10_000 and 0 < options.think < 10_000):
        parser.error("--minutes and --think must be above 0")
    if options.out and not options.out.parent.is_dir():
        parser.error(f"there is no folder {options.out.parent}")
    options.ram = options.ram or parse_size("544MiB" if options.device == "cpu" else "2GiB")
    return options


def _spawn(record: Record, work: Callable[..., None], *arguments: object) -> threading.Thread:
    def run() -> None:
        try:
            work(*arguments)
        except Exception as error:
            record.fail(f"{work.__qualname__} stopped: {error!r}")
            record.over.set()

    (thread := threading.Thread(target=run, name=work.__qualname__, daemon=True)).start()
    return thread


def _soak(daemon: Daemon, auditor: Auditor, record: Record, options: Any) -> growth.Readings:
    readings: growth.Readings = {}
    auditing = _spawn(record, auditor.run, record)
    threads = [
        _spawn(record, faults.inject, daemon, record, options.ram, options.device == "cuda"),
        _spawn(record, glutton.run, daemon.url, record),
        _spawn(record, growth.watch, daemon, record, readings),
    ]
    for number, route in enumerate(ROUTES):
        agent = Agent(daemon.url, route, options.seed * 100 + number, options.think, record)
        threads.append(_spawn(record, agent.run, auditor.conversations.put))
    while (left := record.seconds - record.elapsed) > 0 and not record.over.wait(min(left, 60)):
        print(f"{record.elapsed:.0f} s: {dict(record.counts)}", file=sys.stderr, flush=True)
    record.over.set()
    deadline = time.monotonic() + HANG_SECONDS
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
        if thread.is_alive():
            record.fail(f"hang: {thread.name} has not ended")
    auditor.conversations.put(None)
    auditing.join(record.seconds * AUDIT_SHARE)
    auditor.give_up.set()
    auditing.join(HANG_SECONDS)
    return readings


def _judge(daemon: Daemon, record: Record, readings: growth.Readings, ram: int) -> dict[str, Any]:
    try:
        status = daemon.status()
        if status["requests"] or (status["engine"] or {}).get("running"):
            record.fail("requests are in flight although every client has gone")
        if status["restarts"] != len(record.kills):
            record.fail(f"{status['restarts']} restarts after {len(record.kills)} kills")
    except UserError as error:
        record.fail(str(error))
    for line in daemon.log:
        if "Traceback" in line:
            record.fail("the log has a traceback")
        if re.search("No space left|File too large|disk is full", line):
            record.count("failed writes")
    for what in MUST_HAPPEN:
        if not record.counts[what]:
            record.fail(f"there were no {what}; raise --minutes or lower --think")
    levels = growth.levels(readings, record.recovered_at)
    if record.seconds >= faults.LONG_RUN_SECONDS:  # a shorter run is still warming up
        for line in growth.grown(levels):
            record.fail(line)
    peak = max((mib for _, mib in readings.get("together", ())), default=0)
    if peak > ram >> 20:
        record.fail(f"the processes took {peak:.0f} MiB, which is more than limits.ram")
    return {"early_and_late": levels, "peak_process_mib": round(peak)}


def _run(options: Any, home: Path) -> dict[str, Any]:
    model = write_tiny(home / "tiny.gguf")
    template = home / "trapped.jinja"
    template.write_text(TEMPLATE_TRAPS + read_gguf(model).value("tokenizer.chat_template", str))
    settings: dict[str, object] = {
        "model.path": model,
        "model.chat_template": template,
        "model.context": 8192,
        "engine.device": options.device,
        "engine.threads": options.threads,
        "limits.ram": options.ram,
        "limits.vram": "1536MiB",
    }
    confinement: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        quiet = settings | {"cache.prompts_disk": 0, "engine.draft_tokens": 0}
        reference = Daemon(home / "b", quiet, folders.cache_dir() / "kernels", None)
        stack.callback(reference.program.close)
        reference.wait_until_ready()
        auditor = Auditor(reference, exact=options.device == "cpu")
        foreign = auditor.foreign_distance()
        settings["cache.prompts_disk"] = "48MiB"
        daemon = Daemon(home / "a", settings, reference.cache / "kernels", options.ram)
        stack.callback(lambda: confinement.update(daemon.program.close()))
        daemon.wait_until_ready()
        device = daemon.status()["device"]
        record = Record(options.minutes * 60)
        stack.callback(record.over.set)
        readings = _soak(daemon, auditor, record, options)
        figures = _judge(daemon, record, readings, options.ram)
    if confinement.get("oom_kills"):
        record.fail(f"{confinement['oom_kills']} processes were killed for memory")
    return {
        "device": device,
        "minutes": options.minutes,
        "full_disk": "a tmpfs" if daemon.own_disk else "imitated by a file size limit",
        "counts": dict(record.counts),
        "logprob_distance": {"worst": auditor.worst, "with_another_past": foreign},
        **figures,
        **confinement,
        "failures": record.failures,
        "details": {"readings": readings, "log": daemon.log},
    }


def main() -> None:
    options = _options()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with tempfile.TemporaryDirectory(prefix="soak") as home:
            result = _run(options, Path(home))
    except UserError as error:
        sys.exit(f"soak: {error}")
    if options.out:
        options.out.write_text(json.dumps(result, indent=1))
    del result["details"]
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["failures"]))


if __name__ == "__main__":
    main()
