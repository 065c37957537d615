"""What a model computes, as its header describes it. An architecture is a function that reads
one of these."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from moe_engine.models.attention import AttentionSpec
from moe_engine.models.builder import Builder, FeedForward, Mixer
from moe_engine.models.feed_forward import ExpertsSpec, Router
from moe_engine.models.header import Header
from moe_engine.models.latent_attention import LatentSpec
from moe_engine.models.residual import MakeResidual, PlainResidual
from moe_engine.models.unsupported import NeutralValues, refuse_other_keys


class MixerSpec(Protocol):
    """A frozen dataclass. Equal specs must build blocks that take equal scratch."""

    def build(self, builder: Builder, layer: int) -> Mixer: ...


@dataclass(frozen=True)
class WithPrelude:
    """The base of specs that do something to the residual, and then run another mixer."""

    mixer: MixerSpec


def without_preludes(spec: MixerSpec) -> MixerSpec:
    return without_preludes(spec.mixer) if isinstance(spec, WithPrelude) else spec


class FeedForwardSpec(Protocol):
    """A frozen dataclass, like `MixerSpec`."""

    def build(self, builder: Builder, layer: int) -> FeedForward: ...


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    feed_forward: FeedForwardSpec


@dataclass(frozen=True)
class DraftSpec:
    """The MTP block, which follows the last layer in the file."""

    attention: AttentionSpec | LatentSpec
    feed_forward: FeedForwardSpec


@dataclass(frozen=True)
class ModelConfig:
    hidden: int
    vocab: int
    trained_context: int
    epsilon: float  # of the RMS norms
    layers: tuple[LayerSpec, ...]
    draft: DraftSpec | None = None
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # the limit that tanh keeps logits within; 0 for none
    residual: MakeResidual = PlainResidual

    @property
    def expert_specs(self) -> list[ExpertsSpec]:
        blocks = (layer.feed_forward for layer in self.layers)
        return [block for block in blocks if isinstance(block, ExpertsSpec)]

    @property
    def router(self) -> Router:
        """The first expert layer's. All have as many experts, and use as many."""
        return self.expert_specs[0].router


def make_config(
    header: Header,
    layers: Iterable[LayerSpec],
    *,
    draft: DraftSpec | None = None,
    embedding_scale: float = 1.0,
    logit_scale: float = 1.0,
    logit_cap: float = 0.0,
    residual: MakeResidual = PlainResidual,
    own_keys: tuple[str, ...] = (),
    neutral_values: NeutralValues | None = None,
) -> ModelConfig:
    """Adds the keys that all architectures have, and refuses those that ask for more.

    `own_keys` are keys of the table in unsupported.py that the architecture follows itself, and
    `neutral_values` replace entries of that table.
    """
    refuse_other_keys(header, own_keys, neutral_values or {})
    return ModelConfig(
        hidden=header.size("embedding_length"),
        vocab=header.vocab(),
        trained_context=header.size("context_length"),
        epsilon=header.number("attention.layer_norm_rms_epsilon"),
        layers=tuple(layers),
        draft=draft,
        embedding_scale=embedding_scale,
        logit_scale=logit_scale,
        logit_cap=logit_cap,
        residual=residual,
    )
