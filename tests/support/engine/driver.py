"""Loads an engine in this process and feeds it tokens."""

import contextlib
from pathlib import Path
from unittest import mock

import numpy as np

from moe_engine.backends.loader import load_engine
from moe_engine.model_file.header import read_gguf
from moe_engine.model_file.shards import draft_files
from moe_engine.models.draft_file import build_with_draft_file
from moe_engine.protocol import EngineSettings
from moe_engine.runner.batch import Feed
from moe_engine.sampling.sampler import Draw
from tests.support.paths import ROOT


@contextlib.contextmanager
def running(path, backend="cpu", file=None, **settings):
    """`backend` is reference, cpu, cuda or emulated. `file` replaces the header at `path`."""
    device = "cuda" if backend in ("cuda", "emulated") else "cpu"
    defaults = {"model_path": str(path), "device": device, "cache_dir": kernel_cache()}
    settings = EngineSettings(**defaults | settings)
    model = build_with_draft_file(file or read_gguf(path), settings, draft_files(Path(path)))
    with contextlib.ExitStack() as stack:
        if backend == "emulated":
            from tests.support.engine.emulator import emulated_gpu

            stack.enter_context(emulated_gpu())
        if backend == "reference":
            from moe_engine.backends.reference.ops import ReferenceOps
            from moe_engine.backends.reference.vision import ReferenceVisionOps

            def vision_ops(memory, scratch, cpu):
                return ReferenceVisionOps(memory, scratch)

            def reference_ops(memory, scratch, experts, kv):
                return ReferenceOps(memory, scratch, experts.layout, kv, model.file.paths)

            stack.enter_context(mock.patch("moe_engine.backends.loader.CpuOps", reference_ops))
            stack.enter_context(mock.patch("moe_engine.backends.loader.CpuVisionOps", vision_ops))
        engine = load_engine(model, settings)
        stack.callback(engine.runner.close)
        yield engine


def kernel_cache():
    return str(ROOT / "build" / "kernels")


def feed(runner, sequence, tokens, chunks=()):
    """The logits after each token: `chunks` are prefilled, the rest one by one."""
    rows, at = [], 0
    for count in chunks:
        runner.prefill(Feed(sequence, list(tokens[at : at + count])), on_logits=rows.extend)
        at += count
    for token in tokens[at:]:
        runner.decode([Feed(sequence, [token])], [Draw()])
        rows.append(runner.logits(0))
    return np.stack(rows)


def logits(path, tokens, backend="cpu", chunks=(), **settings):
    with running(path, backend, **settings) as engine:
        return feed(
            engine.runner, engine.runner.sequences.create(), [int(t) for t in tokens], chunks
        )


def logits_after_each(runner, prompts, together):
    """The logits of two more tokens after each prompt, decoded in one step or in one for each."""
    feeds = [Feed(runner.sequences.create(), [5, 6]) for _ in prompts]
    for each, prompt in zip(feeds, prompts, strict=True):
        runner.prefill(Feed(each.sequence, prompt))
    rows = []
    for step in [feeds] if together else [[each] for each in feeds]:
        runner.decode(step, [Draw()] * len(step))
        rows += map(runner.logits, range(2 * len(step)))
    return np.stack(rows)


def relative_error(values, expected):
    return float(np.linalg.norm(values - expected) / np.linalg.norm(expected))
