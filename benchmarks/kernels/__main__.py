"""Time the main kernels at Qwen3.6's shapes.

python -m benchmarks.kernels --multiprocessors 16

It needs no model file. Its figures are milliseconds of an 8,192-token prompt or of a decode step.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.kernels.cases import NAMED, SPAN, Case, Cases
from moe_engine.backends.cuda import compiler, probe
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.backends.cuda.ops import CudaOps
from moe_engine.backends.cuda.self_test.bench import benches
from moe_engine.experts.layout import ExpertLayout, LayerExperts, SlotPart
from moe_engine.model_file.reader import Disk
from moe_engine.ops.tensors import KV_FORMATS

STEP_ROWS = (1, 2, 4, 8)
KINDS = ("products", "recurrences", "steps")


def run_seconds(ops: CudaOps, case: Case, least_seconds: float) -> float:
    """The median time of the case in a graph, over batches that fill `least_seconds`."""
    gpu = ops.launch.gpu

    def batch(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            gpu.replay(graph)
        gpu.synchronize(gpu.stream)
        return (time.perf_counter() - start) / count

    with ops.scratch:
        case.run()  # takes the scratch, which a graph cannot
    with ops.scratch, ops.scratch.frozen():
        graph = gpu.capture(case.run)
    times = [batch(1)]
    if count := round(least_seconds / 5 / times[0]):
        times = [batch(count) for _ in range(5)]
    elif least_seconds:
        times += [batch(1), batch(1)]
    gpu.free_graph(graph)
    return statistics.median(times)


def print_times(ops: CudaOps, title: str, cases: Iterable[Case], least_seconds: float) -> None:
    with ops.scratch:
        times = {c.name: 1e3 * c.weight * run_seconds(ops, c, least_seconds) for c in cases}
    print(f"\n{title:<24}{sum(times.values()):10.2f}")
    for name, milliseconds in times.items():
        print(f"  {name:<22}{milliseconds:10.2f}", flush=True)


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.kernels",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--multiprocessors", type=int, help="16 imitates a laptop's card")
    add("--only", nargs="+", choices=KINDS, default=KINDS)
    add("--seconds", type=float, default=0.03, help="to time each case for")
    add("--shrink", type=int, default=1, choices=(1, 4, 16, 64), help="divides the sizes")
    add("--cache", default="build", help="where compiled kernels are kept")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    args = parse_arguments(arguments)
    try:
        gpu = probe.open_gpu()
    except probe.GpuUnusable as error:
        sys.exit(f"this benchmark needs a GPU: {error}")
    part = SlotPart(NAMED["Q8_0"], SPAN, SPAN, 0, 0)
    unused_experts = ExpertLayout([LayerExperts(part, part, part)], 2, 1, 1)
    unread_disk = Disk([Path(__file__)], direct=False, threads=1)
    with contextlib.closing(gpu):
        if args.multiprocessors:
            gpu.confine(args.multiprocessors)
        print(f"{gpu.name}, {gpu.multiprocessors} multiprocessors", flush=True)
        defines = compiler.format_defines(NAMED) | {"KV_FORMAT": KV_FORMATS["f16"].struct}
        needs = ["delta_prompt", "deltanet"]
        launch = Launcher(gpu, compiler.compile_kernels(gpu.capability, defines, needs, args.cache))
        with benches(launch, unused_experts, KV_FORMATS["f16"], unread_disk) as (_, bench):
            cases = Cases(bench, args.shrink)
            for kind, title, table in (
                ("products", "A prompt's products", cases.prompt_products()),
                ("recurrences", "A prompt's recurrences", cases.prompt_recurrences()),
                *(("steps", f"A step of {n}", cases.step_products(n)) for n in STEP_ROWS),
            ):
                if kind in args.only:
                    print_times(bench.ops, title, table, args.seconds)


if __name__ == "__main__":
    main()
