"""Launches kernels by name."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterable
from typing import Any

from moe_engine.backends.cuda.compiler import AttentionShape, Image
from moe_engine.backends.cuda.driver import Gpu

CELLS = 256


class Launcher:
    """Loads the compiled kernels, and launches one when it is called.

    Each argument takes an 8-byte cell: an int for any integer or pointer, a float for a float.
    The last may be the bytes of a struct. Attention's kernels also need their `shape`.
    """

    def __init__(self, gpu: Gpu, images: Iterable[Image]) -> None:
        self.gpu = gpu
        self._functions: dict[tuple[str, AttentionShape | None], Any] = {}
        for code, kernels, shape in images:
            for name, function in gpu.load(code, kernels).items():
                self._functions[name, shape] = function
                if shape:  # a layer without query heads only stores KV, which any grouping can
                    self._functions[name, shape._replace(heads_per_kv=0)] = function
        self._cells = (ctypes.c_uint64 * CELLS)()
        first = ctypes.addressof(self._cells)
        self._pointers = (ctypes.c_uint64 * CELLS)(*range(first, first + 8 * CELLS, 8))
        self._layouts: dict[str, struct.Struct] = {}

    def __call__(
        self,
        name: str,
        grid: tuple[int, ...],
        threads: int,
        *arguments: int | float | bytes,
        shared_bytes: int = 0,
        stream: Any = None,
        shape: AttentionShape | None = None,
    ) -> None:
        if name not in self._layouts:
            codes = (
                f"{len(a)}s" if isinstance(a, bytes) else "f4x" if isinstance(a, float) else "q"
                for a in arguments
            )
            self._layouts[name] = struct.Struct("<" + "".join(codes))
        self._layouts[name].pack_into(self._cells, 0, *arguments)
        x, y, z = (*grid, 1, 1)[:3]
        stream = self.gpu.stream if stream is None else stream
        self.gpu.launch(
            stream,
            self._functions[name, shape],
            (x, y, z),
            threads,
            shared_bytes,
            ctypes.addressof(self._pointers),
        )
