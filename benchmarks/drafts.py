"""Decoding speed with drafts, on a stand-in with scripted routing.

    python -m benchmarks.drafts 6gb --model model.gguf

The stand-in's head is noise. It runs, for its cost, and a test drafter then replaces its guesses.
One reply is decoded in turns, each with other settings, so that all meet the same caches.
"""

from __future__ import annotations

import argparse
import random
import time
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from benchmarks.command_line import profile_parser, report
from benchmarks.profile.ours import TRACE_STEPS
from benchmarks.profile.profiles import FOUND_SHARE, PROFILES
from moe_engine.protocol import Sampling
from moe_engine.scheduler.drafts.payoff import DraftPayoff
from tests.support.engine.scheduler_rig import rig
from tests.support.engine.scripted_drafts import Always, script_head

PROMPT_TOKENS = 1024
WARM_UP_TOKENS = 96
TURN_TOKENS = 32
COPIED_RUN = 48  # tokens that an edit copies between two changes
COPIED_RUNS_A_TURN = 4  # whole runs, so that each turn copies the same share
# How many steps back in the trace a wrong draft routes. A trained head's lie between these.
WRONG_DRAFTS = {"cached": 2, "unrelated": TRACE_STEPS // 2}


class Point(NamedTuple):
    drafts: int | None  # None lets the engine choose
    right: float = 0.0
    wrong: str = "cached"

    def __str__(self) -> str:
        if self.drafts == 0:
            return "no drafts"
        head = f"the head {self.right:.0%} right, wrong ones {self.wrong}"
        return f"{self.drafts or 'auto'} drafts, {head}"


def payoff_of(point: Point) -> DraftPayoff:
    if point.drafts is None:
        return DraftPayoff()
    payoff = Always("head")
    payoff.count = point.drafts
    return payoff


def new_tokens(copied: float) -> int:
    """Between two runs of the prompt, if those make up this share of a reply."""
    return round(COPIED_RUN * (1 - copied) / copied)


def edit_of(prompt: list[int], copied: float, length: int) -> list[int]:
    """A reply with runs of the prompt, which make up `copied` of it, and new tokens between."""
    chance = random.Random(0)
    reply: list[int] = []
    fresh = len(prompt)
    new = new_tokens(copied)
    while len(reply) < length:
        start = chance.randrange(len(prompt) - COPIED_RUN)
        reply += [*prompt[start : start + COPIED_RUN], *range(fresh, fresh + new)]
        fresh += new
    return reply


def time_turns(
    r: Any, reply: Any, points: list[Point], rounds: int, turn_tokens: int, now: list[Point]
) -> dict[str, dict[str, float]]:
    """Decodes the reply under each point in turn, which it leaves in `now`."""
    payoffs = {point: payoff_of(point) for point in points}
    tokens = Counter[Point]()
    seconds = Counter[Point]()
    r.scheduler._drafter.payoff = payoffs[Point(0)]
    r.run_until(lambda: len(reply.tokens) >= WARM_UP_TOKENS)
    for turn, point in enumerate(points * (1 + rounds)):
        now[:] = [point]
        r.scheduler._drafter.payoff = payoffs[point]
        r.scheduler.work()  # untimed: it takes or returns the drafts' memory
        first = len(reply.tokens)
        start = time.perf_counter()
        r.run_until(lambda end=first + turn_tokens: len(reply.tokens) >= end)
        if turn >= len(points):  # the first round builds the graphs
            tokens[point] += len(reply.tokens) - first
            seconds[point] += time.perf_counter() - start
    speeds = {point: tokens[point] / seconds[point] for point in points}
    return {
        str(point): {"tok_s": round(speed, 1), "gain": round(speed / speeds[Point(0)], 2)}
        for point, speed in speeds.items()
    }


def engine_for(args: argparse.Namespace, draft_tokens: int | None) -> AbstractContextManager[Any]:
    profile = PROFILES[args.profile]
    limits = {
        "ram_limit": profile.ram,
        "vram_limit": profile.vram,
        "threads": profile.threads,
        "prefetch_limit": FOUND_SHARE,
    }
    if args.multiprocessors:
        limits["multiprocessor_limit"] = args.multiprocessors
    device = "cuda" if profile.vram else "cpu"
    return rig(args.model, None, device, draft_tokens=draft_tokens, context=32_768, **limits)


def measure(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    prompt = list(range(PROMPT_TOKENS))
    if args.copied:
        points = [Point(0), Point(None)]
        turn_tokens = COPIED_RUNS_A_TURN * (COPIED_RUN + new_tokens(args.copied))
        forced = edit_of(prompt, args.copied, WARM_UP_TOKENS + 3 * turn_tokens * (1 + args.rounds))
    else:
        counts = [*args.drafts, None]
        points = [Point(0)]
        points += [
            Point(n, share, way) for n in counts for share in args.right for way in args.wrong
        ]
        turn_tokens = TURN_TOKENS
        forced = []
    with engine_for(args, None) as r:
        while r.runner.warm():
            pass
        if not args.copied and not r.runner.model.draft_head:
            raise SystemExit(f"no MTP head is loaded: {'; '.join(r.engine.notes)}")
        now = points[:1]
        script_head(
            r,
            right=lambda position: TRACE_STEPS + position % TRACE_STEPS,
            share=lambda: now[0].right,
            wrong=lambda token: token - WRONG_DRAFTS[now[0].wrong],
        )
        greedy = Sampling(temperature=0)
        reply = r.submit(prompt, 30_000, sampling=greedy, forced=forced, top_logprobs=None)
        return time_turns(r, reply, points, args.rounds, turn_tokens, now)


def main() -> None:
    parser = profile_parser("drafts", __doc__)
    add = parser.add_argument
    add("--drafts", type=int, nargs="*", default=[1, 2], help="fixed numbers, beside auto")
    add("--right", type=float, nargs="+", default=[0.5, 0.72, 0.9])
    add("--wrong", choices=WRONG_DRAFTS, nargs="+", default=list(WRONG_DRAFTS))
    add("--copied", type=float, help="instead, a reply that copies this share from the prompt")
    add("--rounds", type=int, default=6, help="turns for each setting")
    report(parser, measure)


if __name__ == "__main__":
    main()
