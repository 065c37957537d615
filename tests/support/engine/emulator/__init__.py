"""A stand-in for the GPU that runs the real kernels' source on the CPU, for machines without one.

It shows faults of logic and addressing. Races and speed need a real card.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest

from moe_engine import _native
from moe_engine.backends.cuda import compiler
from moe_engine.backends.cuda.self_test import verdict
from moe_engine.memory.arena import Refused
from moe_engine.memory.base import MIB, Block
from moe_engine.memory.host import HostMemory
from tests.support.paths import ROOT

HERE = Path(__file__).parent
BUILD = ROOT / "build" / "emulator"
CONTEXT_BYTES, TOTAL_BYTES = 100 * MIB, 4096 * MIB
FLAGS = "-std=c++20 -O1 -mf16c -ffp-contract=off -mfma -fno-strict-aliasing -fPIC -shared -w"


def _build(name, source, included, *extra):
    """`included` has the text of the engine's headers that the source includes."""
    headers = [HERE / "ptx.cuh", *compiler.header_files()]
    key = hashlib.sha256(b"".join([source, headers[0].read_bytes(), *included]))
    library = BUILD / f"{name}-{key.hexdigest()[:16]}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        folders = [f"-I{folder}" for folder in dict.fromkeys(p.parent for p in headers)]
        partial = library.with_suffix(f".{os.getpid()}")
        command = ["c++", *FLAGS.split(), *folders, *extra, "-xc++", "-", "-o", partial]
        subprocess.run(command, input=source, check=True)
        partial.replace(library)
    return library


@functools.cache
def _fibres():
    library = _build("fibres", (HERE / "fibres.cpp").read_bytes(), [], "-O2")
    launch = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL).launch
    launch.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 5, ctypes.c_void_p]
    return launch


def _compile_kernels(capability, defines, needs, cache_dir):
    """Always for every format, so that models share builds."""
    images = []
    for unit in compiler.units(needs):
        text, headers = unit.sources({"KV_FORMAT": defines.get("KV_FORMAT")})
        names = compiler.kernel_names(text.decode())
        entries = "".join(
            f'extern "C" void run_{name}(void** cells) {{ call_with({name}, cells); }}\n'
            for name in names
        )
        source = b"#include <ptx.cuh>\n" + text + entries.encode()
        flags = "-Wl,-Bsymbolic", "-fno-gnu-unique"
        library = _build(unit.path.stem, source, headers.values(), *flags)
        images.append(compiler.Image(bytes(library), names, unit.shape))
    return images


@dataclass
class Card:
    """What every context on the emulated card has in common, and what its driver allows."""

    total: int = TOTAL_BYTES
    others: int = 0  # what other programs hold
    ours: int = 0
    display: bool = False
    shares_ram: bool = False
    pinnable: int = 1 << 60
    pinned: dict = field(default_factory=dict)
    # Called with the name of each driver call that can be refused. It may raise Refused.
    before: Callable = lambda call: None

    @property
    def free(self):
        return self.total - self.others - self.ours

    def check(self, call, nbytes=0):
        self.before(call)
        if nbytes > self.free:
            raise Refused("the GPU's driver has no more memory")


class EmulatedGpu:
    """Every stream runs its work at once. New VRAM is full of NaNs."""

    name, capability, multiprocessors, stream = "emulated GPU", 90, 2, 0
    has_watchdog = False

    card = None  # a test's own, for `shared_card`

    def __init__(self):
        self.card = self.card or Card()
        self.card.ours += CONTEXT_BYTES
        self.shares_ram = self.card.shares_ram
        self._memory, self._sizes, self._recording = HostMemory(), {}, None
        self._launch = _fibres()

    def stack_bytes(self):
        return 0

    def reserve_stack(self, nbytes):
        pass

    def clock_hz(self):
        return 1.5e9

    def driver_release(self):
        return "1.0"

    def used_bytes(self):
        return CONTEXT_BYTES + sum(self._sizes.values())

    def free_bytes(self):
        return self.card.free

    def total_bytes(self):
        return self.card.total

    def reported_bytes(self):
        return self.used_bytes()

    def drives_display(self):
        return self.card.display

    def allocate(self, nbytes):
        self.card.check("allocate", nbytes)
        self.card.ours += nbytes
        address = self._memory.allocate(nbytes).address
        ctypes.memset(address, 0xFF, nbytes)
        self._sizes[address] = nbytes
        return address

    def free(self, address):
        self.card.ours -= self._sizes[address]
        self._memory.free(Block(address, self._sizes.pop(address)))

    def close(self):
        for address in list(self._sizes):
            self.free(address)
        self.card.ours -= CONTEXT_BYTES

    def register(self, address, nbytes):
        if sum(self.card.pinned.values()) + nbytes > self.card.pinnable:
            raise Refused("the GPU's driver has no more memory")
        self.card.pinned[address] = nbytes
        return address

    def unregister(self, address):
        del self.card.pinned[address]

    def copy(self, stream, target, source, nbytes):
        self._run(lambda: ctypes.memmove(target, source, nbytes))

    def zero(self, address, nbytes):
        self._run(lambda: ctypes.memset(address, 0, nbytes))

    def load(self, path, names):
        self.card.check("load", MIB)
        library = ctypes.CDLL(os.fsdecode(path))
        return {name: library[f"run_{name}"] for name in names}

    def launch(self, stream, function, grid, threads, shared_bytes, parameters):
        assert min(grid) > 0 and max(grid[1:]) < 65536 and shared_bytes <= 48 << 10
        if self._recording is None:
            self.card.check("launch")
        first = ctypes.c_uint64.from_address(parameters).value
        cells = ctypes.create_string_buffer(ctypes.string_at(first, 2048))

        def run():
            start = ctypes.addressof(cells)
            pointers = (ctypes.c_uint64 * 32)(*range(start, start + 256, 8))
            self._launch(function, *grid, threads, shared_bytes, pointers)

        self._run(run)

    def capture(self, work):
        self._recording = graph = []
        work()
        self._recording = None
        self.card.check("capture", MIB)
        return graph

    def free_graph(self, graph):
        graph.clear()

    def replay(self, graph):
        self.card.check("replay")
        for node in graph:
            node()

    def is_idle(self, stream):
        return True

    def _run(self, action):
        if self._recording is None:
            action()
        else:
            self._recording.append(action)

    def _nothing(self, *_):
        pass

    synchronize = new_stream = new_copy_stream = new_event = record = wait = await_event = _nothing


class OverlappingGpu(EmulatedGpu):
    """Replays a graph on a thread, so that copies on other streams run beside it. No kernel
    may, which rules out `bus_limit`."""

    _replaying = None

    def replay(self, graph):
        self._replaying = threading.Thread(target=super().replay, args=(graph,))
        self._replaying.start()

    def synchronize(self, stream):
        if stream == self.stream and self._replaying:
            self._replaying.join()


@contextlib.contextmanager
def shared_card(**facts):
    """Puts every emulated GPU that is opened meanwhile on one card, which the test controls."""
    with mock.patch.object(EmulatedGpu, "card", Card(**facts)) as card:
        yield card


@contextlib.contextmanager
def emulated_gpu(self_test=False):
    """An engine's start skips the kernels' self-test unless asked, which saves a second or two."""
    required = verdict.require_right_results if self_test else lambda *_: None
    if platform.machine() != "x86_64" or "avx2" not in _native.instruction_sets():
        pytest.skip("the GPU emulator needs an x86-64 CPU with AVX2")
    with (
        mock.patch("moe_engine.backends.cuda.probe.open_gpu", EmulatedGpu),
        mock.patch.object(compiler, "compile_kernels", _compile_kernels),
        mock.patch.object(compiler, "release", lambda: "1.0.0"),
        mock.patch.object(verdict, "require_right_results", required),
    ):
        yield
