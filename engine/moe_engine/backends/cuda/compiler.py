"""Compiles the kernels with NVRTC, so that users need no CUDA toolkit, and caches the result."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from moe_engine import _native
from moe_engine.host.private_files import write_atomically

KERNELS = Path(__file__).parent / "kernels"
INCLUDE = Path(__file__).parents[2] / "include"
CODEBOOKS = Path(_native.__file__).with_name("codebooks.h")  # which the build generates
CACHE_MAGIC = b"moe-kernels 1\n"  # then the SHA-256 of the image, then the image
# The stems of the .cu files that only some models need.
OPTIONAL_FILES = frozenset(
    {
        "attention_selected",
        "delta_prompt",
        "deltanet",
        "entries",
        "exact_gemm",
        "indexer",
        "latent",
        "latent_expanded",
        "stream_gates",
        "streams",
    }
)
IMAGE_ENCODER = "vision/encoder"  # a need that is compiled alone, when the first image arrives
# Files that take seconds for each weight format, and meet those of one part of a model only.
FORMATS_OF_FILE = {
    "exact_gemm": "EXPERT_FORMATS(X)",
    "experts": "EXPERT_FORMATS(X)",
    "latent_expanded": "TRUNK_FORMATS(X)",
    "linear_rows": "TRUNK_FORMATS(X)",
    "stream_gates": "TRUNK_FORMATS(X)",
}
COMPILERS_AT_ONCE = 2  # each takes about 100 MB of RAM


class CompileError(Exception):
    """Its message is the compiler's log."""

    @property
    def summary(self) -> str:
        lines = str(self).strip("\0\n").splitlines() or ["no reason given"]
        return next((line for line in lines if "error" in line), lines[0]).strip()[:200]


class AttentionShape(NamedTuple):
    """The sizes that attention kernels have as constants."""

    dim: int
    heads_per_kv: int


Need = AttentionShape | str  # of a model; a string is one of OPTIONAL_FILES


class Unit(NamedTuple):
    """A .cu file to compile, with its shape if it is one of attention's."""

    path: Path
    shape: AttentionShape | None

    @property
    def defines(self) -> dict[str, object]:
        if self.shape is None:
            return {}
        return {"HEAD_DIM": self.shape.dim, "HEADS_PER_KV": self.shape.heads_per_kv}

    def sources(self, defines: Mapping[str, object]) -> tuple[bytes, dict[str, bytes]]:
        """Gives its text behind the defines that it uses, and the headers that it includes.

        These are the cache's key, so another KV type or model compiles only what differs.
        """
        text = self.path.read_bytes()
        headers = _included_by(text)
        offered = {**defines, **self.defines}
        if (narrower := FORMATS_OF_FILE.get(self.path.stem)) in offered:
            offered["MOE_FORMATS(X)"] = offered[narrower]
        whole = b"".join([text, *headers.values()]).decode()
        lines = [
            f"#define {name} {value}\n"
            for name, value in offered.items()
            if name.removesuffix("(X)") in whole
        ]
        return "".join([*lines, "#line 1\n"]).encode() + text, headers


class Image(NamedTuple):
    code: bytes
    kernels: list[str]
    shape: AttentionShape | None


def units(needs: Collection[Need]) -> list[Unit]:
    """Each of attention's files once for each shape, and each other file once, if it is needed."""
    if IMAGE_ENCODER in needs:
        return [Unit(KERNELS / f"{IMAGE_ENCODER}.cu", None)]
    shapes = [need for need in needs if isinstance(need, AttentionShape)]
    found = []
    for path in sorted(KERNELS.glob("*.cu")):
        if path.stem in OPTIONAL_FILES and path.stem not in needs:
            continue
        if path.stem.startswith("attention"):
            found += [Unit(path, shape) for shape in sorted(shapes)]
        else:
            found.append(Unit(path, None))
    return found


def kernel_names(source: str) -> list[str]:
    return re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", source)


def format_defines(trunk: Iterable[str], experts: Iterable[str] | None = None) -> dict[str, object]:
    """Gives the defines that restrict the kernels to these weight formats. Without `experts`,
    those have the trunk's."""
    in_trunk = set(trunk)
    in_experts = in_trunk if experts is None else set(experts)
    lists = {"MOE": in_trunk | in_experts, "TRUNK": in_trunk, "EXPERT": in_experts}
    return {
        f"{part}_FORMATS(X)": " ".join(f"X({name})" for name in sorted(names))
        for part, names in lists.items()
    }


def header_files() -> list[Path]:
    return [*sorted([*INCLUDE.glob("*.h"), *KERNELS.glob("*.cuh")]), CODEBOOKS]


def _included_by(text: bytes) -> dict[str, bytes]:
    """The project's headers that a text includes, directly or through others, by name."""
    paths = {path.name: path for path in header_files()}
    found: dict[str, bytes] = {}
    unread = [text]
    while unread:
        for name in re.findall(r'#include ["<](.+?)[">]', unread.pop().decode()):
            if name in paths and name not in found:
                found[name] = paths[name].read_bytes()
                unread.append(found[name])
    return found


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(result[0].name)
    return result[1] if len(result) == 2 else result[1:]


@functools.cache
def _choose_library() -> None:
    """Loads NVRTC 12 if cuda-bindings is of that version.

    The `cuda12` extra puts NVRTC 12 beside 13. cuda-bindings takes the one that is already
    loaded, and otherwise the newest, whose code an older driver cannot run.
    """
    with contextlib.suppress(metadata.PackageNotFoundError, OSError):
        if metadata.version("cuda-bindings").startswith("12."):
            wheel = metadata.distribution("nvidia-cuda-nvrtc-cu12")
            ctypes.CDLL(str(wheel.locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")))


def version() -> tuple[int, int]:
    _choose_library()
    major, minor = _checked(nvrtc.nvrtcVersion())
    return major, minor


@functools.cache
def release() -> str:
    """NVRTC's version in full. The library itself does not tell a faulty release from its patch."""
    major, minor = version()
    for package in ("nvidia-cuda-nvrtc", f"nvidia-cuda-nvrtc-cu{major}"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            if (full := metadata.version(package)).startswith(f"{major}.{minor}."):
                return full
    return f"{major}.{minor}"


def compile_kernels(
    capability: int,
    defines: Mapping[str, object],
    needs: Collection[Need],
    cache_dir: str | None,
) -> list[Image]:
    """Compiles a loadable image for each unit. A card newer than NVRTC gets PTX."""
    _choose_library()
    known = max(arch for arch in _checked(nvrtc.nvrtcGetSupportedArchs()) if arch <= capability)
    target = f"sm_{known}" if known == capability else f"compute_{known}"
    options = [f"-arch={target}", "-std=c++17", "--fmad=false", "-default-device"]

    def code_of(unit: Unit) -> bytes:
        path = unit.path
        source, headers = unit.sources(defines)
        if cache_dir is None:
            return _compile(path.name, source, headers, options)
        key = hashlib.sha256(repr((release(), source, headers, options)).encode()).hexdigest()
        cached = Path(cache_dir, "kernels", f"{path.stem}-{key[:24]}")
        if (image := _read_cached(cached)) is None:
            image = _compile(path.name, source, headers, options)
            _write_cached(cached, image)
        return image

    def image_of(unit: Unit) -> Image:
        return Image(code_of(unit), kernel_names(unit.path.read_text()), unit.shape)

    with ThreadPoolExecutor(COMPILERS_AT_ONCE) as pool:
        return list(pool.map(image_of, units(needs)))


def _compile(name: str, source: bytes, headers: dict[str, bytes], options: list[str]) -> bytes:
    names = [header.encode() for header in headers]
    program = _checked(
        nvrtc.nvrtcCreateProgram(source, name.encode(), len(names), list(headers.values()), names)
    )

    def output(size_of: Any, copy: Any) -> bytes:
        buffer = bytearray(_checked(size_of(program)))
        _checked(copy(program, buffer))
        return bytes(buffer)

    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])[0]:
            raise CompileError(
                output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
            )
        if options[0].startswith("-arch=sm"):
            return output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _seal(image: bytes) -> bytes:
    return CACHE_MAGIC + hashlib.sha256(image).digest() + image


def _read_cached(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    image = stored[len(_seal(b"")) :]
    return image if stored == _seal(image) else None


def _write_cached(path: Path, image: bytes) -> None:
    with contextlib.suppress(OSError):  # the next start compiles again
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _seal(image))
