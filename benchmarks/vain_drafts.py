"""What `engine.draft_tokens = auto` costs where no draft is accepted.

    python -m benchmarks.vain_drafts 6gb --model model.gguf --multiprocessors 16

One engine has `auto`, and another no drafts. Two starts differ by more than that cost, so both stay
loaded and take short turns. The machine needs twice the profile's memory.
"""

from __future__ import annotations

import argparse
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context

from benchmarks.command_line import profile_parser, report
from benchmarks.drafts import TURN_TOKENS, WARM_UP_TOKENS, engine_for
from benchmarks.profile.ours import TRACE_STEPS
from moe_engine.arithmetic import ceil_div
from moe_engine.errors import UserError
from moe_engine.protocol import Sampling

SETTINGS = {"no drafts": 0, "auto": None}
REST_SECONDS = 0.005  # between turns, until the other engine's threads have stopped spinning

Turn = tuple[str, float]  # what it timed, and its seconds
_turns: Iterator[Turn]  # of this process's engine


def unguessable_reply(prompt: list[int], length: int) -> list[int]:
    """It walks the trace as the prompt did. Every fourth token has stood in the prompt, so lookups
    do find matches."""
    unused_lap = ceil_div(len(prompt), TRACE_STEPS) * TRACE_STEPS
    return [
        prompt[0] + (len(prompt) + at) % TRACE_STEPS + (unused_lap if at % 4 else 0)
        for at in range(length)
    ]


def turns(args: argparse.Namespace, draft_tokens: int | None) -> Iterator[Turn]:
    """The first reply is timed apart, since it also builds the graphs of steps with drafts."""
    with engine_for(args, draft_tokens) as r:
        while r.runner.warm():
            pass
        r.ask([1] * WARM_UP_TOKENS, 2)
        yield "", 0.0
        for number in range(1 + args.rounds):
            prompt = list(range(number, number + args.prompt))
            forced = unguessable_reply(prompt, 1 + args.turns * TURN_TOKENS)
            if max(forced) >= r.runner.model.vocab:
                raise UserError("the reply needs more token ids; use a full-size stand-in")
            greedy = Sampling(temperature=0)
            reply = r.submit(prompt, len(forced), sampling=greedy, forced=forced, top_logprobs=None)
            for end in range(1, len(forced) + 1, TURN_TOKENS):
                start = time.perf_counter()
                r.run_until(lambda reply=reply, end=end: len(reply.tokens) >= end)
                part = "prompts" if end == 1 else "later replies" if number else "first reply"
                yield part, time.perf_counter() - start
            r.finish()


def _begin(args: argparse.Namespace, draft_tokens: int | None) -> None:
    global _turns
    _turns = turns(args, draft_tokens)
    next(_turns)


def _take_turn() -> Turn | None:
    time.sleep(REST_SECONDS)
    return next(_turns, None)


def measure(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    seconds = {name: Counter[str]() for name in SETTINGS}
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            for name in SETTINGS
        }
        for loading in [engines[name].submit(_begin, args, SETTINGS[name]) for name in SETTINGS]:
            loading.result()
        while taken := {
            name: turn for name in SETTINGS if (turn := engines[name].submit(_take_turn).result())
        }:
            for name, (part, spent) in taken.items():
                seconds[name][part] += spent
    plain, auto = seconds.values()
    cost = {part: auto[part] / plain[part] - 1 for part in plain}
    return {"no drafts, s": plain, "auto, s": auto, "cost": cost}


def main() -> None:
    parser = profile_parser("vain_drafts", __doc__)
    add = parser.add_argument
    add("--prompt", type=int, default=8192, help="tokens")
    add("--turns", type=int, default=12, help=f"of {TURN_TOKENS} tokens, in each reply")
    add("--rounds", type=int, default=3, help="replies after the first")
    report(parser, measure)


if __name__ == "__main__":
    main()
