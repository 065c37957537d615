"""The machine to plan for: what the user states, else what this one shows, else a laptop."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from moe_engine import _native
from moe_engine.backends import bandwidth
from moe_engine.backends.bandwidth import PROBE_BYTES, WAKING_SECONDS
from moe_engine.backends.card_memory import CardMemory
from moe_engine.backends.cuda import probe
from moe_engine.backends.cuda.card_traits import has_tensor_cores
from moe_engine.backends.cuda.pin_cap import pin_cap
from moe_engine.host import machine
from moe_engine.host.cores import auto_threads
from moe_engine.memory.arena import OutOfMemory
from moe_engine.memory.base import MIB
from moe_engine.model_file.shards import largest_file
from moe_engine.planning.card import CardSpeed
from moe_engine.protocol import EngineSettings
from moe_engine.runner.memory_plan import AUTO_HEADROOM

# Bytes a second: NVMe on PCIe 3, six cores on DDR5, PCIe 4 x8, and an RTX 4050 laptop's memory.
LAPTOP = {"disk": 3e9, "ram": 40e9, "bus": 12e9, "vram": 192e9}
VRAM_RATE_PER_MULTIPROCESSOR = 11e9  # GeForce cards have 8 to 13 GB/s for each
MOST_MULTIPROCESSORS = 132  # that are inferred from that
DISK_PROBE_BYTES = 256 * MIB


@dataclass(frozen=True)
class StatedHardware:
    """What the user says of the machine. The rest is measured on this one."""

    ram: int | None = None
    vram: int | None = None  # 0 for no card
    rates: Mapping[str, float] = field(default_factory=dict)  # bytes a second
    multiprocessors: int | None = None
    clock_hz: float | None = None


@dataclass
class Hardware:
    ram_limit: int
    card: CardMemory | None = None
    card_speed: CardSpeed = field(default_factory=CardSpeed)
    pinnable_bytes: int | None = None  # where the card's driver caps pinned RAM
    card_name: str = ""  # of this machine's
    card_notes: tuple[str, ...] = ()
    rates: dict[str, float] = field(default_factory=LAPTOP.copy)
    origins: dict[str, str] = field(default_factory=lambda: dict.fromkeys(LAPTOP, "assumed"))
    no_card: str = ""  # why no card can be used; empty if the user stated that there is none

    def learn(self, origin: str, **rates: float) -> None:
        """Takes the rates that are so far only assumed."""
        for path, rate in rates.items():
            if self.origins[path] == "assumed":
                self.rates[path] = rate
                self.origins[path] = origin


def find_hardware(
    settings: EngineSettings, stated: StatedHardware, running: Mapping[str, Any]
) -> Hardware:
    """Measures whatever is not stated. `running` has the statistics of an engine on this machine,
    whose memory counts as free."""
    ram, vram, rates = stated.ram, stated.vram, stated.rates
    asked = settings.ram_limit
    if ram is None:
        held = _held(running, "ram") + (_held(running, "vram") if running.get("shares_ram") else 0)
        hardware = Hardware(machine.ram_limit(asked, held))
    else:
        hardware = Hardware(min(asked or ram * 3 // 4, ram))
    hardware.learn("stated", **rates)
    if settings.device != "cpu":
        if vram is None:
            _examine_card(hardware, running, settings.cache_dir)
        elif vram:
            hardware.card = CardMemory(vram)
    if limit := settings.bus_limit:
        hardware.learn("stated", bus=limit)
        if limit < hardware.rates["bus"]:
            hardware.rates["bus"] = limit
            hardware.origins["bus"] = "stated"
    hardware.card_speed = _card_speed(hardware, stated, settings.multiprocessor_limit)
    if "ram" not in rates:
        threads = settings.threads or auto_threads(on_gpu=hardware.card is not None)
        hardware.learn("measured", ram=bandwidth.ram_rate(_native.Cpu(threads, ""), PROBE_BYTES))
    model = Path(settings.model_path)
    if "disk" not in rates and not _has_holes(model):
        with contextlib.suppress(_native.ReadError):
            hardware.learn("measured", disk=bandwidth.disk_rate(model, reads=200))
    return hardware


def folder_rate(folder: Path) -> float | None:
    """How fast a model would be read from this folder, by a file that is written for the purpose.
    None if that cannot be written or read."""
    try:
        with bandwidth.sample_file(folder, DISK_PROBE_BYTES) as sample:
            return bandwidth.disk_rate(sample, reads=200)
    except (OSError, _native.ReadError):
        return None


def _card_speed(hardware: Hardware, stated: StatedHardware, limit: int | None) -> CardSpeed:
    card = replace(hardware.card_speed, has_tensor_cores=has_tensor_cores(hardware.card_name))
    if stated.multiprocessors:
        card = replace(card, multiprocessors=stated.multiprocessors, origin="stated")
    elif card.origin == "assumed" and "vram" in stated.rates:
        inferred = math.ceil(stated.rates["vram"] / VRAM_RATE_PER_MULTIPROCESSOR)
        card = replace(card, multiprocessors=min(inferred, MOST_MULTIPROCESSORS))
    if limit and limit < card.multiprocessors:
        card = replace(card, multiprocessors=limit, origin="stated")
    return replace(card, clock_hz=stated.clock_hz or card.clock_hz)


def _examine_card(hardware: Hardware, running: Mapping[str, Any], cache_dir: str | None) -> None:
    if running.get("vram_limit"):  # which leaves no room for a second context
        hardware.card_name = running.get("device") or ""
        usable = running["vram_limit"] + AUTO_HEADROOM
        hardware.card = CardMemory(usable, shares_ram=running.get("shares_ram", False))
    if unpinned := running.get("unpinned"):
        hardware.pinnable_bytes = max(running["ram_use"].get("experts", 0) - unpinned, 0)
    try:
        gpu = probe.open_gpu()
    except probe.GpuUnusable as error:
        hardware.no_card = "" if hardware.card else str(error)
        return
    from moe_engine.backends.cuda.self_test.verdict import known_complaints  # needs the driver

    hardware.card_name = gpu.name
    hardware.card_speed = CardSpeed(
        gpu.multiprocessors, gpu.clock_hz(), gpu.capability, origin="measured"
    )
    hardware.card_notes = tuple(
        f"{complaint}, so a model that needs those runs on the CPU instead"
        for complaint in known_complaints(gpu, cache_dir)
    )
    hardware.card = CardMemory.of(gpu, _held(running, "vram"))
    if not running.get("vram_limit"):  # which would hold what can be pinned
        hardware.pinnable_bytes = pin_cap(gpu)
    with contextlib.suppress(OutOfMemory):
        hardware.learn("measured", bus=bandwidth.bus_rate(gpu, 64 * MIB))
        hardware.learn("measured", vram=bandwidth.vram_rate(gpu, PROBE_BYTES, WAKING_SECONDS))
    gpu.close()


def _held(running: Mapping[str, Any], memory: str) -> int:
    return int(sum(running.get(f"{memory}_use", {}).values()))


def _has_holes(path: Path) -> bool:
    """Whether the file is mostly sparse, so that reading it would not touch the disk."""
    status = largest_file(path).stat()
    return status.st_blocks * 512 < status.st_size // 2
