"""Decoding speed by how many layers prefetch looks ahead, and how right its guesses are.

    python -m benchmarks.prefetch laptop --model model.gguf --multiprocessors 16
    python -m benchmarks.prefetch 6gb --model model.gguf --multiprocessors 16 --depths 0 1
    python -m benchmarks.prefetch cpu --model granite.gguf --trained --experts-ram 1000MiB

Every guess is right on a stand-in, so they are spoiled. The trained starter gives its own, on the
text of the perplexity test. The depths take short turns in one sequence. Where RAM holds every
expert, the guesses are for early uploads, and the misses are VRAM's.
"""

from __future__ import annotations

import argparse
import itertools
import random
import time
from collections import Counter

from benchmarks.command_line import profile_parser, report
from benchmarks.profile.profiles import FOUND_SHARE, PROFILES
from moe_engine.backends.cuda.runner import GraphRunner
from moe_engine.errors import UserError
from moe_engine.runner.batch import Feed
from moe_engine.runner.runner import Runner
from moe_engine.sampling.sampler import Draw
from moe_gateway.config.sizes import parse_size
from tests.support.engine.driver import running
from tests.support.references.llama_recordings import recorded_losses

PROMPT_TOKENS = 256
TURN_TOKENS = 4


def counters(runner: Runner) -> Counter[str]:
    stats = runner.expert_stats()
    if isinstance(runner, GraphRunner) and stats.ram_slots >= stats.total:
        early = runner._link.service.early
        misses, guesses, right = stats.ram_hits, early.count, early.right
    else:
        prefetcher = runner.experts.compute.prefetcher
        misses, guesses, right = stats.disk_hits, prefetcher.guesses, prefetcher.right
    return Counter(
        nanoseconds=time.perf_counter_ns(),
        disk_bytes=stats.disk_bytes,
        misses=misses,
        right=right,
        wrong=guesses - right,
    )


def take_turns(runner: Runner, args: argparse.Namespace) -> dict[int, Counter[str]]:
    prefetcher = runner.experts.compute.prefetcher
    if not prefetcher.depth:
        raise UserError("this model has no misses here; lower --experts-ram or --experts-vram")
    if args.trained:
        tokens = itertools.chain.from_iterable(itertools.cycle(recorded_losses()[0]))
    else:
        tokens = itertools.cycle(range(runner.model.vocab))
    while runner.warm():
        pass
    sequence = runner.sequences.create()
    runner.prefill(Feed(sequence, list(itertools.islice(tokens, PROMPT_TOKENS))))
    totals = {depth: Counter[str]() for depth in args.depths}
    order = random.Random(0)
    for _ in range(args.rounds):
        for depth in order.sample(args.depths, len(args.depths)):
            prefetcher.depth = depth
            runner.experts.stop_reading_ahead()
            before = counters(runner)
            for token in itertools.islice(tokens, TURN_TOKENS):
                runner.decode([Feed(sequence, [token])], [Draw()])
            totals[depth] += counters(runner) - before
    return totals


def measure(args: argparse.Namespace) -> dict[int, dict[str, float]]:
    profile = PROFILES[args.profile]
    settings = {
        "ram_limit": profile.ram,
        "vram_limit": profile.vram,
        "experts_ram": args.experts_ram,
        "experts_vram": args.experts_vram,
        "threads": args.threads or profile.threads,
        "multiprocessor_limit": args.multiprocessors,
        "bus_limit": args.bus_limit,
        "prefetch_limit": None if args.trained else args.found,
        "draft_tokens": 0,
        "context": 8192,
    }
    with running(args.model, "cuda" if profile.vram else "cpu", **settings) as engine:
        totals = take_turns(engine.runner, args)
    tokens = args.rounds * TURN_TOKENS
    return {
        depth: {
            "tok_s": round(1e9 * tokens / total["nanoseconds"], 1),
            "disk_bytes_per_token": total["disk_bytes"] // tokens,
            "misses_per_token": round(total["misses"] / tokens, 2),
            "found_share": round(total["right"] / max(total["misses"], 1), 2),
            "wrong_per_miss": round(total["wrong"] / max(total["misses"], 1), 2),
        }
        for depth, total in totals.items()
    }


def main() -> None:
    parser = profile_parser("prefetch", __doc__)
    add = parser.add_argument
    add("--trained", action="store_true", help="it is the starter, whose guesses stay unspoiled")
    add("--depths", type=int, nargs="+", default=[0, 1, 3, 5], help="in layers; 0 is no prefetch")
    add("--found", type=float, default=FOUND_SHARE, help="the share of the next layer's misses")
    add("--experts-ram", type=parse_size, help="default: what the profile leaves")
    add("--experts-vram", type=parse_size)
    add("--threads", type=int)
    add("--bus-limit", type=parse_size, help="bytes a second, such as 12GB")
    add("--rounds", type=int, default=64, help=f"of {TURN_TOKENS} tokens for each depth")
    report(parser, measure)


if __name__ == "__main__":
    main()
