"""The results as a few lines for the terminal."""

from __future__ import annotations

import json
from collections.abc import Iterator

from benchmarks.profile.session import Record
from benchmarks.profile.theirs import SPEEDS
from moe_gateway.ctl.bench.report import conversation_report, report
from moe_gateway.ctl.bench.workload import medians

ALL_IN_RAM = "6gb"  # which has the VRAM of `laptop`


def summary(results: Record) -> Iterator[str]:
    for name, profile in results["profiles"].items():
        yield f"\n== {name}"
        ours = profile.get("ours", {})
        peer = profile.get("peer", {}).get("best", {})
        median = ours.get("speed", {}).get("median", {})
        if median:
            yield report(median, results.get("ceilings", {}))
        if median.get("disk_hit_share"):
            yield _disk_use(median)
        for speed in (speed for speed in SPEEDS if speed in peer):
            ratio = f"; ours is {median[speed] / peer[speed]:.2f}x" if speed in median else ""
            yield f"peer {speed}: {peer[speed]:,.1f}{ratio}"
        if "cap" in profile.get("peer", {}):
            yield from _peer_cap(profile["peer"])
        if talk := ours.get("conversation"):
            yield conversation_report(talk)
        if seconds := peer.get("conversation_seconds"):
            ratio = f"; ours is {seconds / talk['whole_seconds']:.2f}x" if talk else ""
            yield f"peer conversation: {seconds:.1f} s{ratio}"
        for started in ours.get("launches", ()):
            yield f"launch: {_brief(started, '_seconds', '_bytes', 'kills', 'cgroup', 'device')}"
        for tokens, figures in ours.get("long", {}).items():
            yield f"{tokens} tokens: {_brief(figures, '_tok_s', 'prompt_seconds')}"
        for extra in (extra for extra in ("company", "sampling", "idle", "hash") if extra in ours):
            yield f"{extra}: {_brief(ours[extra], '')}"
        if "alone_seconds" in ours.get("company", {}):
            yield from _long_prompt(ours["company"], results)
        for throttle, points in ours.get("sweep", {}).items():
            for share, point in points.items():
                figures = _brief(point, "decode_tok_s", "upload_share", "vram_hit_share", "sha256")
                yield f"throttle {throttle}, share {share}: {figures}"
        for side in ("ours", "peer"):
            yield from profile.get(side, {}).get("errors", ())


def _disk_use(median: Record) -> str:
    return (
        f"disk busy: {median['disk_busy_share']:.0%} of the prompt and its reply; "
        f"{median['prompt_disk_busy_share']:.0%} of the prompt, "
        f"{median['decode_disk_busy_share']:.0%} of decoding, "
        f"which read {median['disk_bytes_per_token'] / 1e6:,.0f} MB a token"
    )


def _peer_cap(peer: Record) -> Iterator[str]:
    """How llama.cpp was capped, and the evidence that the cap held."""
    process = peer.get("process", {})
    uncapped = peer["cap"]["method"] == "cgroup" and "no_cgroup" in process
    figures = peer["cap"] | ({"method": "none; see --ballast"} if uncapped else {})
    yield f"peer cap: {_brief(figures, '')} {_brief(process, 'vram_bytes')}"
    for name, case in peer["cases"].items():
        median = medians(case.get("runs", ()))
        yield f"peer {name}: {_brief(median, '_tokens', '_seconds', 'disk_bytes')}"


def _long_prompt(company: Record, results: Record) -> Iterator[str]:
    """The long prompt's time beside its disk's, which is its bytes at the disk's ceiling, and its
    GPU's, which is its time in a profile with the same card and every expert in RAM."""
    seconds = company["alone_seconds"]
    if together := company.get("in_company_seconds"):
        yield f"long prompt in company: loses {1 - seconds / together:.0%} of its speed"
    if not company.get("disk_bytes"):
        return
    ceiling = results.get("ceilings", {}).get("disk")
    disk = company["disk_bytes"] / ceiling if ceiling else company["disk_seconds"]
    line = f"long prompt: {seconds:.1f} s; disk {disk:.1f} s"
    line += f" at its ceiling, busy for {company['disk_seconds']:.1f} s" if ceiling else " busy"
    in_ram = results["profiles"].get(ALL_IN_RAM, {}).get("ours", {}).get("company", {})
    if gpu := in_ram.get("alone_seconds"):
        yield f"{line}; GPU {gpu:.1f} s; {seconds / max(disk, gpu):.2f}x the longer"
    else:
        yield f"{line}; for its GPU time, add the profile {ALL_IN_RAM}"


def _brief(figures: Record, *endings: str) -> str:
    shown = {}
    for name, value in figures.items():
        if name.endswith("_bytes") and name.endswith(endings):
            shown[name.replace("_bytes", "_mib")] = value >> 20
        elif name.endswith(endings):
            shown[name] = round(value, 3) if isinstance(value, float) else value
    return json.dumps(shown)
