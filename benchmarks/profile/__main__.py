"""Run memory profiles for moe-gateway (through HTTP) and llama.cpp, and write JSON as they go.

For the GPU profiles, first write the model:
    python -m benchmarks.standin model.gguf --size full --routing typical
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from benchmarks.gauges import drop_from_page_cache
from benchmarks.profile.ours import THROTTLES, Measurements
from benchmarks.profile.profiles import PROFILES
from benchmarks.profile.session import open_session
from benchmarks.profile.summary import summary
from benchmarks.profile.theirs import measure_peer
from moe_gateway.ctl.bench.traffic import measure_ceilings

MEASUREMENTS = ("speed", "conversation", "company", "sampling", "long", "idle", "hash", "sweep")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.profile",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("profiles", nargs="+", choices=PROFILES, metavar="NAME", help=", ".join(PROFILES))
    add("--model", type=Path, required=True)
    add("--out", type=Path, default=Path("build/profile.json"), help="a .log goes beside it")
    add("--only", choices=("ours", "peer"))
    add("--repeats", type=int, default=3)
    add("--peer-repeats", type=int, help="default: as --repeats")
    add("--peer-cases", nargs="+", help="cache_mib:cpu_share:threads:ubatch; default: for Qwen3.6")
    add("--peer-default", action="store_true", help="llama-server's own placement, with no cache")
    add("--ballast", action="store_true", help="cap llama.cpp by taking the machine's other RAM")
    add("--prompt", type=int, help="tokens; default: that of the profile or the measurement")
    add("--decode", type=int, default=384, help="timed tokens, after a third as many untimed")
    add("--multiprocessors", type=int, help="of the card, for both; 16 imitates a laptop's")
    add("--set", type=assignment, action="append", default=[], metavar="KEY=VALUE")
    add("--measure", type=some_of(MEASUREMENTS), default="speed", help=",".join(MEASUREMENTS))
    add("--throttles", type=some_of(THROTTLES), default="bus-3,bus-12,threads-2", help="to sweep")
    add("--shares", type=lambda text: text.split(","), default="auto,0,0.3,0.6,1", help="to sweep")
    add("--no-ceilings", action="store_true", help="do not measure the disk, PCIe and RAM")
    add("--step-seconds", type=float, default=150, help="limit for each launch and each run")
    add("--total-seconds", type=float, default=math.inf, help="limit for everything")
    return parser.parse_args()


def assignment(text: str) -> tuple[str, str]:
    key, value = text.split("=", 1)
    return key, value


def some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if not set(text.split(",")) <= set(choices):
            raise argparse.ArgumentTypeError(f"choose from {','.join(choices)}")
        return text.split(",")

    return parse


def main() -> None:
    options = parse_options()
    session, _ = open_session(options)
    if options.only != "peer":
        if not options.no_ceilings:
            with session.step("ceilings", session.results):
                drop_from_page_cache(options.model)
                seconds = min(30, session.seconds_for_step())
                threads = PROFILES[options.profiles[0]].threads
                session.results["ceilings"] = measure_ceilings(str(options.model), threads, seconds)
                session.say(f"bytes a second: {session.results['ceilings'] or 'unknown'}")
        for name in options.profiles:
            Measurements(session, name).all()
    if options.only != "ours":
        measure_peer(session, options.profiles)
    print(*summary(session.results), f"\nWritten to {options.out}", sep="\n")
    sys.exit(session.failed)


if __name__ == "__main__":
    main()
