"""Tests the kernels once for each card, driver, compiler and kind of model, and remembers."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from moe_engine.backends.cuda import compiler
from moe_engine.backends.cuda.driver import Gpu
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.backends.cuda.probe import GpuUnusable
from moe_engine.backends.cuda.self_test.comparison import first_mismatch
from moe_engine.backends.cuda.self_test.survey import CheckList, list_checks
from moe_engine.host.private_files import Envelope, Unusable, write_atomically
from moe_engine.model_file.reader import Disk
from moe_engine.models.base import Model
from moe_engine.ops.tensors import KV_FORMATS
from moe_engine.protocol import EngineSettings

MAGIC = b"moeGPUok"
VERSION = 1
REMEDY = "update the driver and the nvidia-cuda-nvrtc package"


class Verdict(msgspec.Struct):
    maker: str  # the card, the driver and the compiler
    mismatch: str  # what they got wrong; empty if nothing
    stack_bytes: int = 0  # that the test's kernels made the context reserve

    @property
    def complaint(self) -> str:
        return f"{self.maker} gives wrong results for {self.mismatch}"


def require_right_results(
    launch: Launcher, images: Sequence[compiler.Image], model: Model, settings: EngineSettings
) -> None:
    """Raises GpuUnusable unless the kernels give the CPU's results, now or when last tested.

    A fault of the card or the driver is no verdict, and the next start tests again."""
    gpu = launch.gpu
    listed = list_checks(model, gpu.multiprocessors)
    maker = _maker(gpu)
    key = _key(maker, images, listed)
    envelope = Envelope(MAGIC, VERSION, key)
    path = None
    verdict = None
    if settings.cache_dir:
        path = Path(settings.cache_dir, "kernels", f"verdict-{key.hex()[:24]}")
        with contextlib.suppress(Unusable):
            verdict = envelope.read(path, Verdict)
    if verdict is None:
        disk = Disk(model.file.paths, threads=1)
        kv = KV_FORMATS[settings.kv_type]
        mismatch = first_mismatch(launch, listed, kv, disk)
        verdict = Verdict(maker, mismatch, gpu.stack_bytes())
        if path and not envelope.is_later(path):
            with contextlib.suppress(OSError):  # the next start tests again
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, envelope.seal(verdict))
    if verdict.mismatch:
        again = f", or delete kernels/{path.name} in the cache to test again" if path else ""
        raise GpuUnusable(f"{verdict.complaint}; {REMEDY}{again}")
    gpu.reserve_stack(verdict.stack_bytes)  # or the memory plan would miss it


def known_complaints(gpu: Gpu, cache_dir: str | None) -> list[str]:
    """What earlier starts have found wrong with this card, driver and compiler, for any model."""
    verdicts = []
    for path in Path(cache_dir, "kernels").glob("verdict-*") if cache_dir else ():
        with contextlib.suppress(Unusable):
            verdicts.append(Envelope(MAGIC, VERSION, None).read(path, Verdict))
    return sorted({v.complaint for v in verdicts if v.mismatch and v.maker == _maker(gpu)})


def _maker(gpu: Gpu) -> str:
    return f"the {gpu.name}, with driver {gpu.driver_release()} and NVRTC {compiler.release()},"


def _key(maker: str, images: Sequence[compiler.Image], listed: CheckList) -> bytes:
    """Stands for all that a verdict depends on, the self-test's own code included."""
    experts = listed.experts
    digest = hashlib.sha256(repr((maker, listed.checks, experts.layers, experts.used)).encode())
    for image in images:
        digest.update(image.code)
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()
