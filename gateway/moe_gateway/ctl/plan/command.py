"""`moe-ctl plan`."""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from moe_engine.errors import UserError
from moe_engine.host import machine
from moe_engine.host.cores import find_cores
from moe_engine.model_file.shards import model_name
from moe_gateway.client.control import Control
from moe_gateway.config.assignment import Assignment, parse_assignment
from moe_gateway.config.sizes import flag_size, format_size
from moe_gateway.ctl.options import AsJson
from moe_gateway.terminal import printable

if TYPE_CHECKING:
    from moe_engine.planning.forecast import StatedHardware
    from moe_gateway.config.settings import Settings


def plan(
    model: Annotated[str, Option(help="A file, or a name that `pull` takes.")] = "",
    config: Annotated[Path | None, Option(help="Instead of the default config file.")] = None,
    set_: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting; may be repeated.")
    ] = None,
    ram: Annotated[str, Option(help="Another machine's RAM, as in 16GiB.")] = "",
    vram: Annotated[str, Option(help="Another card's memory; 0 for no card.")] = "",
    disk_rate: Annotated[str, Option(help="How fast the SSD reads, as in 3GB/s.")] = "",
    ram_rate: Annotated[str, Option(help="How fast the CPU's threads read RAM.")] = "",
    bus_rate: Annotated[str, Option(help="The PCIe link's speed.")] = "",
    vram_rate: Annotated[str, Option(help="The card's memory bandwidth.")] = "",
    multiprocessors: Annotated[
        int | None, Option(min=1, max=4096, help="The card's number of them (SMs).")
    ] = None,
    clock: Annotated[int | None, Option(min=100, max=10_000, help="The card's, in MHz.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show where memory would go and the speed to expect, without loading the model."""
    from moe_engine.planning.forecast import StatedHardware
    from moe_gateway.config.sources import load_settings
    from moe_gateway.ctl.plan import report

    flags = [parse_assignment(text) for text in set_ or ()]
    if model:
        flags.append(Assignment("model.path", model, "--model"))
    settings = load_settings(config, flags)
    texts = {"disk": disk_rate, "ram": ram_rate, "bus": bus_rate, "vram": vram_rate}
    stated = StatedHardware(
        rates={path: _positive(f"--{path}-rate", text) for path, text in texts.items() if text},
        ram=_positive("--ram", ram) if ram else None,
        vram=flag_size("--vram", vram) if vram else None,
        multiprocessors=multiprocessors,
        clock_hz=1e6 * clock if clock else None,
    )
    with _model_file(settings.model.path, stated.ram, stated.vram) as path:
        described = _described(settings, path, stated)
    described["notes"] += _notes_on_this_machine(
        counts_cores=not (ram_rate or settings.engine.threads), counts_ram=not ram
    )
    if as_json:
        print(json.dumps(described, indent=2))
    else:
        print(*map(printable, report.lines(described)), sep="\n")


def expected_speed(path: Path, folder: Path) -> str:
    """The plan for this machine and its config, in a few words, for a model that will lie in
    `folder`. `path` needs only its headers."""
    from moe_engine.planning.forecast import StatedHardware, folder_rate
    from moe_gateway.config.sources import load_settings
    from moe_gateway.ctl.plan import report

    settings = load_settings(None, [Assignment("model.path", str(path), "--model")])
    rate = folder_rate(folder)
    described = _described(settings, path, StatedHardware(rates={"disk": rate} if rate else {}))
    disk = f"{described['rates']['disk']['bytes_s'] / 1e9:,.2f} GB/s"
    premise = f"as its disk reads {disk}" if rate else f"if its disk reads {disk}"
    return f"{report.speeds(described)}, {premise}"


def _described(settings: "Settings", path: Path, stated: "StatedHardware") -> dict[str, Any]:
    from moe_engine.planning.forecast import make_forecast
    from moe_gateway.config.suites import read_suite
    from moe_gateway.ctl.plan import report
    from moe_gateway.serving.own_memory import headroom_bytes

    for_engine = settings.for_engine(str(path), 0, read_suite(settings.cache.suite))
    headroom = functools.partial(headroom_bytes, settings)
    forecast = make_forecast(for_engine, headroom, stated, _running_engine())
    return report.describe(model_name(path), forecast)


def _notes_on_this_machine(counts_cores: bool, counts_ram: bool) -> Iterator[str]:
    """Says where the plan's counts differ from those that `nproc` and `free` show."""
    cores = find_cores()
    if counts_cores and (unused := cores.performance + cores.efficiency - cores.worth_a_thread):
        yield f"{unused} efficiency cores get no thread; engine.threads can add them"
    if counts_ram and (cache := machine.zfs_cache_bytes()):
        yield f"{format_size(cache)} of ZFS's cache count as free RAM"


def _positive(flag: str, text: str) -> int:
    if not (size := flag_size(flag, text)):
        raise UserError(f"{flag} cannot be {text!r}; give more than 0, or leave it out")
    return size


@contextlib.contextmanager
def _model_file(name: str, ram: int | None, vram: int | None) -> Iterator[Path]:
    """Yields the model's path. Of one that has not been downloaded, only the header is fetched."""
    from moe_gateway.library import catalogue
    from moe_gateway.library.find import find_model

    try:
        path = find_model(name or catalogue.STARTER_NAME)
    except UserError:
        if not name:
            raise UserError("no model is configured; name one, as in --model qwen3.6") from None
        if not catalogue.is_on_hub(name):
            raise
        path = None
    if path and (os.path.lexists(path) or not catalogue.is_on_hub(name)):
        yield path
        return
    from moe_gateway.library import hub
    from moe_gateway.library.fitting import machine_memory

    repository, quant = catalogue.parse_name(name)
    files = hub.Repository(repository).model(quant, machine_memory(ram, vram))
    with tempfile.TemporaryDirectory() as folder:
        yield hub.fetch_headers(files, Path(folder))


def _running_engine() -> dict[str, Any]:
    try:
        status = Control().ask("GET", "/status")
    except UserError:
        return {}
    return {**status["engine"], "device": status["device"]} if status["engine"] else {}
