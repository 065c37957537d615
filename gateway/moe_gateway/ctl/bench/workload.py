"""One agent-like turn: a long prompt, a reply, and a short follow-up."""

from __future__ import annotations

import hashlib
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moe_engine.errors import UserError
from moe_gateway.ctl.bench.client import Client, Completion
from moe_gateway.ctl.bench.prompts import Prompts
from moe_gateway.ctl.bench.traffic import draft_use, reading_seconds, traffic

Run = dict[str, Any]
GREEDY = {"temperature": 0}


@dataclass(frozen=True)
class Workload:
    """What one run asks for. Lengths are in tokens."""

    prompt: int = 8192
    settle: int = 128  # decoded before the clock starts, while expert caches adapt
    decode: int = 384
    follow_up: int = 256  # 0 leaves it out
    sampling: Mapping[str, Any] = field(default_factory=GREEDY.copy)


def wait_until_warm(client: Client) -> None:
    """Waits until moe-gateway has filled its expert caches, which would skew the timings."""
    while client.status().get("engine", {}).get("warming"):
        time.sleep(0.2)


def warm_up(client: Client, prompts: Prompts, workload: Workload) -> None:
    prompt = prompts.fresh(min(workload.prompt, 512))
    prompts.continued(prompt, client.complete(prompt, 8, workload.sampling))


def run(client: Client, prompts: Prompts, workload: Workload) -> Run:
    """Times one prefill and one stretch of decoding. The reply takes two requests, so that /status
    can be read around the timed part alone."""
    prompt = prompts.fresh(workload.prompt)
    began = time.perf_counter()
    start = client.status()
    first = client.complete(prompt, workload.settle, workload.sampling)
    refuse_cached(first.cached_tokens, prompts)
    prompt = prompts.continued(prompt, first)
    before = client.status()
    timed = client.complete(prompt, workload.decode + 1, workload.sampling)
    after = client.status()
    seconds = time.perf_counter() - began
    figures: Run = {
        "prompt_tokens": first.prompt_tokens,
        "prompt_seconds": first.first_token_seconds,
        "prompt_tok_s": first.prompt_tokens / first.first_token_seconds,
        "decode_tokens": timed.completion_tokens - 1,
        "decode_tok_s": _decode_speed(timed),
        **traffic(before, after, timed.completion_tokens),
        **draft_use(before, after, timed.completion_tokens),
        "output_sha256": digest(first, timed),
    }
    if start and before and after:
        prefilling, _ = reading_seconds(start, before)
        _, decoding = reading_seconds(before, after)
        figures["prompt_disk_busy_share"] = prefilling / first.first_token_seconds
        figures["decode_disk_busy_share"] = decoding / (
            timed.first_token_seconds + timed.decode_seconds
        )
        figures["disk_busy_share"] = sum(reading_seconds(start, after)) / seconds
    if workload.follow_up:
        prompt = prompts.continued(prompt, timed, workload.follow_up)
        last = client.complete(prompt, 1, workload.sampling)
        added = last.prompt_tokens - (timed.prompt_tokens + timed.completion_tokens - 1)
        refuse_cached(last.cached_tokens - (last.prompt_tokens - added), prompts)
        figures |= {
            "follow_up_tokens": added,
            "follow_up_cached_tokens": last.cached_tokens,
            "follow_up_seconds": last.first_token_seconds,
            "follow_up_tok_s": added / last.first_token_seconds,
        }
    return figures


def medians(runs: Sequence[Run]) -> dict[str, float]:
    """Returns the median of each numeric figure, over the runs that have it."""
    values: dict[str, list[float]] = {}
    for figures in runs:
        for name, value in figures.items():
            if isinstance(value, int | float):
                values.setdefault(name, []).append(value)
    return {name: statistics.median(found) for name, found in values.items()}


def refuse_cached(tokens: int, prompts: Prompts) -> None:
    if tokens > prompts.shared_tokens:
        raise UserError(
            f"the server had {tokens} tokens of the prompt in its cache, which would flatter it; "
            "empty that, as `moe-ctl sessions drop --all` does"
        )


def _decode_speed(reply: Completion) -> float | None:
    return (reply.completion_tokens - 1) / reply.decode_seconds if reply.decode_seconds else None


def digest(*replies: Completion) -> str:
    output = [reply.token_ids or reply.text for reply in replies]
    return hashlib.sha256(ascii(output).encode()).hexdigest()[:16]
