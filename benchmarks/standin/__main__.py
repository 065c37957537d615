"""Write a random-weight stand-in for Qwen3.6-35B-A3B-UD-Q4_K_M.gguf (architecture qwen35moe).

`--size full` has the real file's metadata keys, tensor names, shapes and quantisation types
(22.7 GB). `--size tiny` keeps the architecture, head sizes and mix of types (about 50 MB).
The weights are noise: use the files for loading, speed and agreement checks, never for quality.
With `--routing`, the routers follow a trace, so that expert caches behave as on the real model.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from benchmarks.standin import qwen
from benchmarks.standin.routing import ScriptedRouting
from benchmarks.standin.variants import unquantised
from benchmarks.standin.vocab import read_vocab
from benchmarks.standin.writer import write_standin

TRACES = {
    path.stem.removeprefix("synthetic-"): path
    for path in sorted(Path(__file__).parent.glob("traces/*.npy"))
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.standin", description=__doc__)
    parser.add_argument("output", type=Path, help="the GGUF file to write")
    parser.add_argument("--size", choices=qwen.SIZES, default="tiny")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-mtp", action="store_true", help="leave out the MTP block")
    parser.add_argument("--vocab", type=Path, help="take the tokenizer from this Qwen GGUF")
    parser.add_argument("--template", type=Path, help="chat template (default: plain ChatML)")
    parser.add_argument(
        "--routing", help=f"{', '.join(TRACES)}, or a .npy trace: [steps, layers, top-k]"
    )
    parser.add_argument("--f32", action="store_true", help="leave the weights unquantised")
    args = parser.parse_args()
    if args.routing and args.size != "full":
        parser.error("--routing needs --size full")
    if args.f32 and args.size != "tiny":
        parser.error("--f32 needs --size tiny")
    size = qwen.SIZES[args.size]
    vocab = read_vocab(args.vocab) if args.vocab else None
    template = args.template.read_text(encoding="utf-8-sig") if args.template else qwen.CHATML
    blueprint = qwen.blueprint(size, vocab, template, mtp=not args.no_mtp)
    routing = None
    if args.routing:
        trace = np.load(TRACES.get(args.routing, args.routing))
        tokens = len(vocab.tokens) if vocab else size.vocab
        routing = ScriptedRouting(trace, size.hidden, size.experts, tokens)
    write_standin(
        args.output, unquantised(blueprint) if args.f32 else blueprint, args.seed, routing
    )
    print(f"{args.output}: {args.output.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
