"""Time the trunk and the output matrix inside CUDA graphs, without the routed experts.

python -m benchmarks.trunk model.gguf
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from moe_engine.backends.bandwidth import vram_rate
from moe_engine.backends.loader import load_engine
from moe_engine.errors import UserError
from moe_engine.model_file.header import read_gguf
from moe_engine.models import build_model
from moe_engine.ops.phase import Phase
from moe_engine.protocol import EngineSettings
from moe_engine.runner.batch import Feed
from moe_gateway.config import folders


def graph_seconds(ops: Any, work: Callable[[], object]) -> float:
    gpu = ops.launch.gpu
    times = []
    with ops.scratch:
        graph = gpu.capture(work)
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(10):
            gpu.replay(graph)
        gpu.synchronize(gpu.stream)
        times.append((time.perf_counter() - start) / 10)
    return statistics.median(times)


def measure(runner: Any, position: int, rows: int = 1) -> dict[str, float]:
    """Times the trunk of a decode step.

    The trunk is every layer but its routed experts, and the output matrix.
    """
    model = runner.model
    ops = runner.ops
    sequence = runner.sequences.create()
    runner.sequences.grow(sequence, position + rows)
    for page in sequence.pages:
        ops.memory.zero(page, runner.sequences.pages.page_bytes)
    sequence.tokens = [0] * position
    ops.phase = Phase.DECODE
    with (
        ops.scratch,
        mock.patch.object(ops, "add_experts"),
        mock.patch.object(ops._link, "mailbox", 0),
    ):
        x, tiles = runner._embed(Feed(sequence, [1] * rows))
        trunk = graph_seconds(ops, lambda: model.step(ops, x, tiles))
        output = graph_seconds(ops, lambda: ops.linear(x, model.output))
    runner.sequences.destroy(sequence)
    output_bytes = model.vocab * model.output.format.row_bytes(model.hidden)
    return {"trunk_ms": round(1e3 * trunk, 3), "output_gb_s": round(output_bytes / output / 1e9)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--position", type=int, default=8192)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8], help="in a step")
    parser.add_argument("--multiprocessors", type=int, help="16 imitates a laptop's card")
    args = parser.parse_args()
    settings = EngineSettings(
        model_path=str(args.model),
        device="cuda",
        cache_dir=str(folders.cache_dir()),
        experts_ram=0,
        experts_vram=0,
        multiprocessor_limit=args.multiprocessors,
    )
    engine = load_engine(build_model(read_gguf(args.model)), settings)
    runner: Any = engine.runner
    copy = round(vram_rate(runner.ops.launch.gpu, 2 << 30) / 1e9)
    for rows in args.rows:
        figures = measure(runner, args.position, rows)
        print(json.dumps({"gpu": engine.device, "copy_gb_s": copy, "rows": rows, **figures}))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        raise SystemExit(str(error)) from None
