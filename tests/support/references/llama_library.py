"""The calls into llama.cpp that benchmarks and tests share."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Q
from numpy.typing import NDArray

try:
    import llama_cpp as lc
except ModuleNotFoundError:
    raise SystemExit("this needs llama.cpp; pip install llama-cpp-python==0.3.38") from None

PLACEMENTS = ("host-experts", "gpu", "cpu")
LOG_LEVEL_ERROR = 4


class Override(ctypes.Structure):
    _fields_ = [("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p)]


@lc.llama_log_callback
def log_errors_only(level: int, text: bytes, _: object) -> None:
    if level == LOG_LEVEL_ERROR:
        sys.stderr.write(text.decode(errors="replace"))


def host_buffer_type(pinned: bool) -> int:
    """Ask for pinned memory by name: left pageable, uploads are several times slower."""
    library, name = ("cuda.so.1", "cuda_host") if pinned else ("base.so", "cpu")
    path = Path(lc.__file__).parent / "lib" / f"libggml-{library}"
    if not path.exists():
        sys.exit("this llama-cpp-python has no CUDA; build it with benchmarks/peer/build_cuda.sh")
    ggml = ctypes.CDLL(str(path))
    function = ggml[f"ggml_backend_{name}_buffer_type"]
    function.restype = ctypes.c_void_p
    return int(function())


@contextmanager
def load(
    path: Path,
    placement: str,
    mmap: bool,
    repack: bool = True,
    mtp: bool = False,
    on_gpu: Sequence[str] = (),
) -> Iterator[Any]:
    """`on_gpu` names the expert tensors that "host-experts" leaves on the card."""
    lc.llama_log_set(log_errors_only, None)
    lc.llama_backend_init()
    params = lc.llama_model_default_params()
    params.n_gpu_layers = 0 if placement == "cpu" else 999
    params.load_mode, params.use_extra_bufts, params.load_mtp = int(mmap), repack, mtp
    if mmap:  # an n-gram table stays on disk, as it would at its full size
        params.lazy_mode = lc.LLAMA_LAZY_MODE_ON
    if placement == "host-experts":
        # Scales and biases stay on the card: on the host, each would split the graph once more.
        others = "".join(f"(?!{re.escape(name)})" for name in on_gpu)
        pattern = rf"^{others}.*\.ffn_.*_exps\.weight".encode()
        overrides = (Override * 2)((pattern, host_buffer_type(pinned=not mmap)))
        params.tensor_buft_overrides = ctypes.addressof(overrides)
    model = lc.llama_model_load_from_file(bytes(path), params)
    if not model:
        raise RuntimeError(f"llama.cpp could not load {path}")
    try:
        yield model
    finally:
        lc.llama_model_free(model)


class Context:
    """One sequence. `settings` are fields of llama_context_params."""

    def __init__(self, model: Any, threads: int, kv_type: Q, **settings: Any) -> None:
        params = lc.llama_context_default_params()
        params.n_threads = params.n_threads_batch = threads
        params.type_k = params.type_v = kv_type
        # As llama-server sets them. The library's defaults keep every key of a sliding window,
        # and reserve logits for a whole ubatch, which takes up to a GiB from the expert cache.
        params.swa_full, params.n_outputs_max = False, 1
        for name, value in settings.items():
            getattr(params, name)  # ctypes would take a misspelt field in silence
            setattr(params, name, value)
        self.handle = lc.llama_init_from_model(model, params)
        if not self.handle:
            raise RuntimeError("llama.cpp could not make a context")
        self.vocab = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model))

    def feed(self, tokens: Sequence[int], every_position: bool = False) -> NDArray[np.float32]:
        """Logits [1 or len(tokens), vocab], valid until the next call."""
        ids = (lc.llama_token * len(tokens))(*tokens)
        batch = lc.llama_batch_get_one(ids, len(tokens))
        if every_position:
            batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        if lc.llama_decode(self.handle, batch):
            raise RuntimeError("llama_decode failed")
        rows = len(tokens) if every_position else 1
        return np.ctypeslib.as_array(lc.llama_get_logits(self.handle), (rows, self.vocab))

    def clear(self) -> None:
        lc.llama_memory_clear(lc.llama_get_memory(self.handle), True)

    def close(self) -> None:
        lc.llama_free(self.handle)


def logits(path: Path, tokens: Sequence[int], kv_type: str = "f32") -> NDArray[np.float32]:
    """[len(tokens), vocab], computed on the CPU straight from the mapped file."""
    with load(path, "cpu", mmap=True, repack=False) as model:
        context = Context(
            model,
            len(os.sched_getaffinity(0)),
            Q[kv_type.upper()],
            n_ctx=len(tokens),
            n_batch=len(tokens),
            n_outputs_max=len(tokens),
            op_offload=False,
            # Flash attention rounds K and V to f16, but a quantised cache needs it.
            flash_attn_type=int(kv_type != "f32"),
        )
        try:
            return context.feed(tokens, every_position=True).copy()
        finally:
            context.close()
