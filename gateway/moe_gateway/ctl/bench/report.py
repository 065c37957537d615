"""A benchmark's medians as lines for a terminal."""

from __future__ import annotations

from collections.abc import Mapping

from moe_gateway.status.wording import TIERS

MISSING = "-"
_PATHS = (("Disk", "disk", "disk"), ("Bus", "bus", "bus"), ("CPU", "cpu", "ram"))
_PARTS = {
    "Whole": "whole",
    "First prompt": "first_prompt",
    "Follow-ups": "follow_ups",
    "Decoding": "decoding",
}


def report(median: Mapping[str, float], ceilings: Mapping[str, float | None]) -> str:
    def shown(name: str, form: str) -> str:
        return format(median[name], form) if name in median else MISSING

    def speed(name: str) -> str:
        return (
            f"{shown(f'{name}_tok_s', ',.1f'):>8} tok/s  {shown(f'{name}_tokens', ',.0f')} tokens"
        )

    rows = {"Prompt": f"{speed('prompt')} in {shown('prompt_seconds', '.2f')} s"}
    rows["Decode"] = speed("decode")
    rows |= _drafts(median)
    if "follow_up_seconds" in median:
        rows["Follow-up"] = f"{speed('follow_up')} in {shown('follow_up_seconds', '.2f')} s"
    if "ram_hit_share" in median:
        shares = (f"{tier.upper()} {shown(f'{tier}_hit_share', '.1%')}" for tier in TIERS)
        rows["Experts"] = "  ".join(shares).replace("DISK", "disk")
        for label, path, limit in _PATHS:
            achieved = _gigabytes(median.get(f"{path}_bytes_s"))
            ceiling = ceilings.get(limit)
            rows[label] = f"{achieved:>8} GB/s   ceiling {_gigabytes(ceiling)}"
    return "\n".join(f"{label:<10}{text}" for label, text in rows.items())


def conversation_report(median: Mapping[str, float]) -> str:
    rows = {label: f"{median[f'{part}_seconds']:8.2f} s" for label, part in _PARTS.items()}
    rows["Whole"] += f"  {median['tokens']:,.0f} tokens"
    rows |= _drafts(median)
    if "disk_bytes" in median:
        rows["Disk"] = f"{median['disk_seconds']:8.2f} s  {_gigabytes(median['disk_bytes'])} GB"
    return "\n".join(f"{label:<14}{text}" for label, text in rows.items())


def _drafts(median: Mapping[str, float]) -> dict[str, str]:
    if not (share := median.get("drafted_share")):
        return {}
    remedy = "engine.draft_tokens = 0 times plain decoding"
    return {"Drafts": f"{share:8.1%} of the tokens were accepted guesses; {remedy}"}


def _gigabytes(rate: float | None) -> str:
    return MISSING if rate is None else f"{rate / 1e9:.2f}"
