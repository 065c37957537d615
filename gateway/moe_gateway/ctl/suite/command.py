"""`moe-ctl suite record`, `build` and `simulate`."""

import itertools
import os
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from moe_engine.errors import UserError
from moe_engine.experts.suite import expert_ids, format_suite
from moe_gateway.client.control import Control
from moe_gateway.config.addresses import base_url
from moe_gateway.config.sizes import flag_size, format_size
from moe_gateway.config.suites import read_suite
from moe_gateway.ctl.options import AsJson, Port
from moe_gateway.ctl.output import print_json
from moe_gateway.terminal import printable, table

app = Typer(no_args_is_help=True, help="Record routing, rank experts, and try cache sizes.")

TraceFiles = Annotated[list[Path], Argument(metavar="TRACE...", help="From `suite record`.")]
_COLUMNS = ["VRAM", "RAM", "IN VRAM", "IN RAM", "FROM DISK", "READ A STEP", "READ FOR PROMPTS"]


@app.command()
def record(
    trace: Annotated[Path, Argument(help="A new file.")],
    prompts: Annotated[Path | None, Option(help="Send these; else watch your agents.")] = None,
    tokens: Annotated[int, Option(min=1, help="The longest reply to a prompt.")] = 128,
    seconds: Annotated[int | None, Option(min=0, max=1 << 20, help="Else until Ctrl-C.")] = None,
    key: Annotated[str, Option("--api-key", "--key", help="If the config does not have it.")] = "",
    port: Port = None,
    as_json: AsJson = False,
) -> None:
    """Record which experts the running gateway uses."""
    from moe_gateway.config.sources import load_settings
    from moe_gateway.ctl.bench.client import Client
    from moe_gateway.ctl.suite import recorder

    requests = recorder.read_prompts(_expanded(prompts)) if prompts else []
    control = Control(port)
    trace = _expanded(trace)
    running = control.ask("GET", "/settings")
    model = control.ask("GET", "/status")["model"]["name"]
    if requests and running["settings"]["server.api_key"] and not key:
        config = Path(running["config_file"])
        key = next(iter(load_settings(config if config.exists() else None).server.api_key), "")
    url = base_url(running["settings"]["server.host"], port or int(control.sockets()[0].stem))

    def work() -> None:
        if not requests:
            print("Recording; use your agents, then press Ctrl-C", file=sys.stderr)
            threading.Event().wait(seconds)
        for number, request in enumerate(requests, 1):
            print(f"Prompt {number} of {len(requests)}", file=sys.stderr)
            Client(url, key).chat(
                {"max_tokens": tokens, "seed": number} | request | {"model": model}
            )

    counts = recorder.record(control, trace, model, work)
    said = f"{counts['steps']:,} decode steps and {counts['sweeps']:,} prompt layers in {trace}"
    _report({"trace": str(trace), **counts}, [said], as_json)


@app.command()
def build(
    traces: TraceFiles,
    out: Annotated[Path, Option(help="The suite to write.")],
    budget: Annotated[str, Option(help="The most that it may list, as in 8GiB.")] = "",
    phase: Annotated[str, Option(help="decode, prefill or all.")] = "decode",
    as_json: AsJson = False,
) -> None:
    """Rank the experts of a trace as a suite, for cache.suite."""
    from moe_gateway.config import replacing
    from moe_gateway.ctl.suite.ranking import PHASES, rank
    from moe_gateway.ctl.suite.trace_file import Traces

    phase = phase.strip().lower()
    out = _expanded(out)
    if phase not in PHASES:
        raise UserError(f"there is no phase {phase!r}; choose one of {', '.join(PHASES)}")
    if os.path.exists(out) and out.stat().st_size:
        try:
            read_suite(str(out))
        except UserError:
            raise UserError(f"{out} exists and is no suite; give another name to --out") from None
    nbytes = flag_size("--budget", budget) if budget else None
    entries = rank(Traces(traces), phase, nbytes)
    if not entries:
        raise UserError(f"no expert of the phase {phase} fits; record more, or raise --budget")
    facts = {} if nbytes is None else {"budget_mib": nbytes >> 20}
    replacing.replace(out, format_suite(entries, **facts, phase=phase).encode())
    total = sum(entry.nbytes for entry in entries)
    said = f"{len(entries):,} experts ({format_size(total)}) in {out}"
    _report({"suite": str(out), "experts": len(entries), "bytes": total}, [said], as_json)


@app.command()
def simulate(
    traces: TraceFiles,
    ram: Annotated[str, Option(help="Sizes for cache.experts_ram, as in 4G,8G.")] = "",
    vram: Annotated[str, Option(help="Sizes for cache.experts_vram.")] = "0",
    suite: Annotated[str, Option(help="Warm the caches from this suite first.")] = "",
    as_json: AsJson = False,
) -> None:
    """Replay a trace through the engine's own cache, at other sizes."""
    from moe_engine.experts.simulation import Simulation
    from moe_gateway.ctl.suite.trace_file import Traces

    trace = Traces(traces)
    shape = trace.shape
    layers = len(trace.shape.slot_bytes)
    ranked = expert_ids(read_suite(os.path.expanduser(suite)), layers, shape.per_layer)
    whole = sum(shape.slot_bytes) * shape.per_layer
    rams = _sizes("--ram", ram) if ram else [whole * eighths // 8 for eighths in (1, 2, 4, 6)]
    runs = []
    rows = [_COLUMNS]
    for on_card, in_ram in itertools.product(_sizes("--vram", vram), rams):
        simulation = Simulation(shape, on_card, in_ram, ranked)
        tally = simulation.replay(trace)
        in_ram = max(in_ram, simulation.least_ram)
        slots = {"vram_slots": simulation.vram_slots, "ram_slots": simulation.ram_slots}
        runs.append({"vram_bytes": on_card, "ram_bytes": in_ram} | slots | asdict(tally))
        hits = (tally.vram_hits, tally.ram_hits, tally.disk_hits)
        shares = [f"{count / sum(hits):.1%}" if tally.steps else "-" for count in hits]
        reads = (tally.decode_disk_bytes // max(tally.steps, 1), tally.prompt_disk_bytes)
        rows.append([*map(format_size, (on_card, in_ram)), *shares, *map(format_size, reads)])
    _report({"runs": runs}, table(rows), as_json)


def _sizes(flag: str, text: str) -> list[int]:
    return [flag_size(flag, word) for word in text.split(",")]


def _expanded(path: Path) -> Path:
    return Path(os.path.expanduser(path))


def _report(facts: dict[str, Any], lines: list[str], as_json: bool) -> None:
    if as_json:
        print_json(facts)
    else:
        print(*map(printable, lines), sep="\n")
