"""The measurements of llama.cpp. Profiles with the same setup share one load of the model."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks.gauges import Peaks, cached_bytes, drop_from_page_cache, read_ahead_bytes
from benchmarks.peer.small_card import small_card_environment
from benchmarks.profile.ballast import ballast
from benchmarks.profile.confined import Confined
from benchmarks.profile.profiles import PROFILES, PeerSetup
from benchmarks.profile.session import Record, Session
from moe_gateway.config.sizes import parse_size
from moe_gateway.ctl.bench.workload import medians

SPEEDS = ("prompt_tok_s", "decode_tok_s", "follow_up_tok_s")
CACHE_SAMPLE_SECONDS = 3  # a look at every page of a large file is slow


def measure_peer(session: Session, names: Sequence[str]) -> None:
    profiles = {name: PROFILES[name] for name in names}
    if session.options.peer_default:
        profiles = {name: profile.with_default_peer() for name, profile in profiles.items()}
    groups: dict[PeerSetup, list[str]] = {}
    for name in names:
        groups.setdefault(profiles[name].peer, []).append(name)
    for setup, group in groups.items():
        cases: dict[str, Record] = {}
        for name in group:
            wanted = session.options.peer_cases or profiles[name].peer_cases
            own = {case: cases.setdefault(case, {}) for case in wanted}
            session.record(name, "peer")["cases"] = own
        while pending := [case for case, record in cases.items() if not record]:
            with session.step(f"{', '.join(group)}: peer", session.record(group[0], "peer")):
                _run(session, setup, group[0], {case: cases[case] for case in pending})
            if not cases[pending[0]]:  # it did not even load; otherwise go on past a failed case
                break
        for name in group:
            record = session.record(name, "peer")
            record["best"] = _best([medians(c.get("runs", ())) for c in record["cases"].values()])
            talks = [c["conversation"] for c in record["cases"].values() if "conversation" in c]
            if talks:
                record["best"]["conversation_seconds"] = min(t["whole_seconds"] for t in talks)
        session.save()


def _best(cases: Sequence[Record]) -> Record:
    found = {speed: [case[speed] for case in cases if speed in case] for speed in SPEEDS}
    return {speed: max(values) for speed, values in found.items() if values}


def _run(session: Session, setup: PeerSetup, name: str, cases: dict[str, Record]) -> None:
    options = session.options
    workload = session.workload(PROFILES[name])
    prompt = min(workload.prompt, setup.prompt or workload.prompt)
    flags = {
        "placement": setup.placement,
        "fit": setup.fit,
        "warm-up": min(prompt // 2, PROFILES[name].warm_up),
        "prompt": prompt,
        "decode": workload.decode,
        "follow-up": workload.follow_up,
        "repeats": options.peer_repeats or options.repeats,
    }
    if "conversation" in options.measure:
        flags["conversation"] = session.conversation().prompt
        if "speed" not in options.measure:
            flags["repeats"] = 0
    env = dict(os.environ)
    if options.multiprocessors:
        env |= small_card_environment(options.multiprocessors, options.out.parent)
    command = [sys.executable, "-m", "benchmarks.peer", str(options.model), "--case", *cases]
    command += [f"--{flag}={value}" for flag, value in flags.items()]
    if setup.mmap:
        command.append("--mmap")
    session.seconds_for_step()
    record = session.record(name, "peer")
    with _capped(session, setup, record) as cgroup_limit, session.log.open("ab") as log:
        program = Confined(command, cgroup_limit, env=env, stdout=subprocess.PIPE, stderr=log)
        try:
            while line := _next_line(session, program):
                _add_figures(cases[line.pop("case")], line)
                session.save()
        finally:
            record["process"] = program.close()


@contextmanager
def _capped(session: Session, setup: PeerSetup, record: Record) -> Iterator[int | None]:
    """Yields the limit for llama.cpp's cgroup, if that is to cap it. Records the cap, its method,
    and the most of the model that the page cache held."""
    if not setup.ram:
        yield None
        return
    options = session.options
    ours = dict(options.set).get("limits.ram", "auto")
    limit = setup.ram if ours == "auto" else parse_size(ours)
    cap = record["cap"] = {"method": "ballast" if options.ballast else "cgroup", "ram_bytes": limit}
    if around := read_ahead_bytes(options.model):  # it decides much of a mapped file's speed
        cap["read_ahead_kib"] = around >> 10
    drop_from_page_cache(options.model)  # pages that are cached already would not count
    with ExitStack() as stack:
        if options.ballast:
            stack.enter_context(ballast(limit, cap))
        gauges = {"peak_cached_bytes": partial(cached_bytes, options.model)}
        peaks = Peaks(gauges, CACHE_SAMPLE_SECONDS)
        stack.callback(lambda: cap.update(peaks.stop()))
        yield None if options.ballast else limit


def _add_figures(case: Record, line: Record) -> None:
    runs = case.setdefault("runs", [])
    if "conversation" in line:
        case |= line
    if "repeat" in line:
        if line["repeat"] == len(runs):
            runs.append({})
        runs[line.pop("repeat")] |= line


def _next_line(session: Session, program: Confined) -> Record:
    assert program.process.stdout
    with program.deadline(session.seconds_for_step()):
        for line in program.process.stdout:
            if line.startswith(b'{"case"'):
                return dict(json.loads(line))
        if status := program.process.wait():
            raise RuntimeError(f"llama.cpp ended with status {status}")
    return {}
