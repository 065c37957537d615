"""Compares a model's first layers on the CPU with the torch reference, for `moe-ctl check`.

`python -m moe_engine.layer_check` reads `[settings, tokens]` as JSON. It prints each layer's error,
or why the comparison does not fit in the RAM's limit.
"""

from __future__ import annotations

import json
import logging
import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from moe_engine._native import GROUP_TOKENS, MIXED_STREAMS
from moe_engine.backends.loader import load_engine
from moe_engine.backends.reference.ops import ReferenceOps, forget_decoded_weights
from moe_engine.model_file.header import read_gguf
from moe_engine.models import build_model
from moe_engine.models.assembly import assemble
from moe_engine.models.attention import AttentionSpec
from moe_engine.models.base import Layer, Model
from moe_engine.models.compressed_attention import CompressedSpec
from moe_engine.models.config import MixerSpec, WithPrelude
from moe_engine.models.header import Header
from moe_engine.models.mixed_streams import MixedStreams
from moe_engine.models.sparse_attention import SparseAttentionSpec
from moe_engine.ops.base import Ops
from moe_engine.ops.tensors import NO_WINDOW, Tensor
from moe_engine.protocol import EngineSettings
from moe_engine.runner.batch import Feed
from moe_engine.runner.memory_plan import DoesNotFit
from moe_engine.sandbox.confinement import confine

LEAST_LAYERS = 4
MOST_SEEN = 8  # tokens, of a window or a sparse selection: most of a short text must lie beyond it
DECODING_COPIES = 5  # of a matrix in f32, while the gguf package decodes it

Rows = NDArray[np.float32]


class Residuals:
    """Records the residual rows after each layer. A second pass gets the first one's rows as each
    layer's input, so that one layer's error does not count against the next."""

    def __init__(self) -> None:
        self.passes: list[list[Rows]] = []

    def tapped(self, layer: Layer) -> Layer:
        def feed_forward(ops: Ops, x: Tensor) -> None:
            layer.feed_forward(ops, x)
            if self.passes:  # none while scratch is being measured
                self._record(ops, x)

        return Layer(layer.mix, feed_forward)

    def _record(self, ops: Ops, x: Tensor) -> None:
        rows = self.passes[-1]
        rows.append(ops.memory.read(x.address, np.float32, x.rows, x.width))
        ops.memory.write(x.address, self.passes[0][len(rows) - 1])
        forget_decoded_weights()


def layer_errors(settings: EngineSettings, tokens: list[int]) -> list[float]:
    """For each layer, the error as a share of what the layer adds. It is the median over the
    tokens, since rounding changes the choice of experts for a few. Raises DoesNotFit."""
    residuals = Residuals()
    model = _first_layers(settings)
    model = replace(model, layers=tuple(map(residuals.tapped, model.layers)))
    settings = msgspec.structs.replace(settings, gateway_ram=_reference_bytes(model))
    runner = load_engine(model, settings).runner
    own = runner.ops
    reference = ReferenceOps(
        own.memory, own.scratch, model.experts, own.kv, model.file.paths, kept_experts=0
    )
    for runner.ops in (own, reference):
        residuals.passes.append([])
        runner.prefill(Feed(runner.sequences.create(), tokens))
    is_mixed = isinstance(model.residual, MixedStreams)  # its rows also carry other things
    width = MIXED_STREAMS * model.hidden if is_mixed else None
    found, expected = np.array(residuals.passes)[..., :width]
    first = np.tile(runner.embeddings.look_up(tokens), found.shape[-1] // model.hidden)  # streams
    inputs = np.array([first, *found[:-1]])
    added = np.linalg.norm(expected - inputs, axis=-1)
    errors = np.linalg.norm(found - expected, axis=-1) / np.maximum(added, 1e-20)
    return [float(error) for error in np.median(np.nan_to_num(errors, nan=1, posinf=1), axis=-1)]


def _first_layers(settings: EngineSettings) -> Model:
    """The model up to the layer at which every kind has occurred."""
    file = read_gguf(Path(settings.model_path))
    config = build_model(file, settings).config
    count = max(LEAST_LAYERS, 1 + max(map(config.layers.index, config.layers)))
    layers = tuple(
        replace(each, mixer=_short_sighted(each.mixer)) for each in config.layers[:count]
    )
    return assemble(Header(file), replace(config, layers=layers), settings)


def _short_sighted(mixer: MixerSpec) -> MixerSpec:
    """The mixer with a window or a selection that a few tokens already outgrow."""
    if isinstance(mixer, WithPrelude):
        return replace(mixer, mixer=_short_sighted(mixer.mixer))
    if isinstance(mixer, SparseAttentionSpec):
        return replace(mixer, kept=MOST_SEEN // GROUP_TOKENS)
    if isinstance(mixer, CompressedSpec):
        kept = mixer.kept and max(MOST_SEEN // mixer.ratio, 1)
        return replace(mixer, window=MOST_SEEN, kept=kept)
    if isinstance(mixer, AttentionSpec) and mixer.window != NO_WINDOW:
        return replace(mixer, window=MOST_SEEN)
    return mixer


def _reference_bytes(model: Model) -> int:
    """A bound on the f32 weights that the reference holds: one layer's matrices, two experts, and
    one matrix on its way."""
    blocks = [[m.rows * m.width for m in own] for own in model.weights.by_block().values()]
    expert = max(part.rows * part.width for layer in model.experts.layers for part in layer.parts)
    largest = max(expert, *map(max, blocks))
    return 4 * (max(map(sum, blocks)) + 6 * expert + DECODING_COPIES * largest)


def main() -> None:
    logging.disable()
    settings, tokens = msgspec.json.decode(sys.stdin.read(), type=tuple[EngineSettings, list[int]])
    settings = EngineSettings(
        model_path=settings.model_path,
        sandbox=settings.sandbox,
        ram_limit=settings.ram_limit,
        threads=settings.threads,
        device="cpu",
        experts_ram=0,
        context=len(tokens),
        kv_type="f32",
    )
    confine(settings)
    try:
        print(json.dumps({"errors": layer_errors(settings, tokens)}))
    except DoesNotFit as error:
        print(json.dumps({"skipped": str(error)}))


if __name__ == "__main__":
    main()
