"""Time llama.cpp in-process on the workload of `python -m benchmarks.profile`.

Each --case is `cache_mib:cpu_share:threads:ubatch`. Figures are printed as JSON lines as soon as
they are known, so that a run which is cut short keeps them.
"""

from __future__ import annotations

import argparse
import json
import math
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType as Q

from benchmarks.gauges import VramGauge, disk_read_bytes
from benchmarks.peer.default_placement import experts_on_gpu
from moe_engine.model_file.header import read_gguf
from moe_gateway.ctl.bench.conversation import Lengths, TurnTimes, totals
from tests.support.references.llama_library import PLACEMENTS, Context, load

SHIFT = 768  # ids between one repeat's prompt and the next's


def open_case(model: Any, case: str, args: argparse.Namespace) -> Context:
    cache_mib, cpu_share, threads, ubatch = case.split(":")
    return Context(
        model,
        int(threads),
        Q.F16 if args.placement == "cpu" else Q.Q8_0,
        n_ctx=args.context,
        n_batch=max(args.prompt, args.follow_up, args.conversation),
        n_ubatch=int(ubatch),
        n_outputs_max=1,  # or it sets VRAM aside for the logits of a whole batch
        op_offload=args.placement != "cpu",
        moe_cache_size=int(cache_mib) << 20,
        moe_cache_cpu_share=float(cpu_share),
    )


def prefill(context: Context, first: int, count: int) -> tuple[int, float]:
    """Prefills `count` tokens. Returns the greedy next token and the seconds taken."""
    start = time.perf_counter()
    logits = context.feed([id % context.vocab for id in range(first, first + count)])
    return int(logits.argmax()), time.perf_counter() - start


def decode(context: Context, token: int, count: int, most_seconds: float) -> tuple[int, int, float]:
    """Decodes greedily. Returns the last token, the number decoded and the seconds taken."""
    start = time.perf_counter()
    done = 0
    while done < count and time.perf_counter() - start < most_seconds:
        token = int(context.feed([token]).argmax())
        done += 1
    return token, done, time.perf_counter() - start


def measure(context: Context, first: int, args: argparse.Namespace) -> Iterator[dict[str, float]]:
    def figures(name: str, tokens: int, seconds: float, read_before: int) -> dict[str, float]:
        return {
            f"{name}_tokens": tokens,
            f"{name}_seconds": seconds,
            f"{name}_tok_s": tokens / seconds,
            f"{name}_disk_bytes": disk_read_bytes() - read_before,
        }

    context.clear()
    read = disk_read_bytes()
    token, seconds = prefill(context, first, args.prompt)
    yield figures("prompt", args.prompt, seconds, read)
    token, _, _ = decode(context, token, args.decode // 3, args.decode_seconds / 3)
    read = disk_read_bytes()
    token, done, seconds = decode(context, token, args.decode, args.decode_seconds)
    yield figures("decode", done, seconds, read)
    if args.follow_up:
        read = disk_read_bytes()
        _, seconds = prefill(context, token, args.follow_up)
        yield figures("follow_up", args.follow_up, seconds, read)


def converse(context: Context, lengths: Lengths) -> dict[str, Any]:
    context.clear()
    token = 0
    turns = []
    for count in (lengths.prompt, *lengths.follow_ups):
        token, first_token_seconds = prefill(context, token, count)
        token, _, decode_seconds = decode(context, token, lengths.reply - 1, math.inf)
        turns.append(TurnTimes(first_token_seconds, decode_seconds))
    return totals(turns)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peer", description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--case", nargs="+", default=["0:0:6:512"])
    parser.add_argument("--placement", choices=PLACEMENTS, default="host-experts")
    parser.add_argument("--mmap", action="store_true", help="map the file; else pin a copy")
    parser.add_argument("--fit", type=int, default=0, help="bytes of VRAM to fill with experts")
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--warm-up", type=int, default=512, help="an untimed prompt's tokens")
    parser.add_argument("--prompt", type=int, default=8192)
    parser.add_argument("--decode", type=int, default=384)
    parser.add_argument("--decode-seconds", type=float, default=30, help="stop decoding after this")
    parser.add_argument("--follow-up", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--conversation", type=int, default=0, help="its first prompt's tokens")
    args = parser.parse_args()
    vram = VramGauge()
    on_gpu = experts_on_gpu(read_gguf(args.model), args.fit) if args.fit else []
    with load(args.model, args.placement, args.mmap, on_gpu=on_gpu) as model:
        for case in args.case:
            print(json.dumps({"case": case}), flush=True)
            with closing(open_case(model, case, args)) as context:
                prefill(context, SHIFT // 2, args.warm_up)
                for repeat in range(args.repeats):
                    for figures in measure(context, repeat * SHIFT, args):
                        line = {"case": case, "repeat": repeat, "vram_bytes": vram.read()}
                        print(json.dumps(line | figures), flush=True)
                if args.conversation:
                    talk = converse(context, Lengths(args.conversation))
                    print(json.dumps({"case": case, "conversation": talk}), flush=True)


if __name__ == "__main__":
    main()
