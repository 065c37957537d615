"""The forward pass: a stack of layers that each mix tokens and then apply a feed-forward block."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from moe_engine.experts.layout import ExpertLayout
from moe_engine.model_file.header import GgufFile, TensorInfo
from moe_engine.models.attention import AttentionSpec
from moe_engine.models.builder import FeedForward, KvPart, Mixer
from moe_engine.models.compressed_attention import CompressedSpec
from moe_engine.models.config import MixerSpec, ModelConfig, without_preludes
from moe_engine.models.delta_net import DeltaNetSpec
from moe_engine.models.draft_head import DraftHead
from moe_engine.models.latent_attention import LatentSpec
from moe_engine.models.ngram_table import NgramTable
from moe_engine.models.residual import Reader, Residual
from moe_engine.models.weights import Weights
from moe_engine.ops.base import Ops
from moe_engine.ops.tensors import KvFormat, Matrix, Ring, Tensor, Tile


class Layer(NamedTuple):
    mix: Mixer
    feed_forward: FeedForward


class Pass(NamedTuple):
    """Some neighbouring tiles through one layer. They share a sweep through its experts."""

    layer: int
    tiles: Sequence[Tile]


@dataclass(frozen=True, eq=False)
class Model:
    """`build_model` makes one from the header alone. `weights.load` then makes it runnable."""

    file: GgufFile
    config: ModelConfig
    weights: Weights
    experts: ExpertLayout
    embedding: TensorInfo
    layers: tuple[Layer, ...]
    residual: Residual
    read_output: Reader
    output: Matrix
    tied: bool  # the output matrix is the embedding table
    kv_values: int  # for each token of a page
    kv_parts: tuple[KvPart, ...]
    index_values: int  # for each token, of sparse attention's keys of groups
    ngram_table: NgramTable | None
    ngram_layer: int  # which takes the table's rows
    state_bytes: int  # for each sequence: recurrent state, and the rings of sliding windows
    draft_head: DraftHead | None
    draft_tokens: int | None  # as in the settings
    twin: Model | None = None  # the same with an MTP head if this has none, and the other way round

    def swapped(self) -> Model:
        """Its twin, whose twin it then is."""
        assert self.twin
        return replace(self.twin, twin=replace(self, twin=None))

    @property
    def headless(self) -> Model:
        return self.twin if self.draft_head and self.twin else self

    @property
    def hidden(self) -> int:
        return self.config.hidden

    @property
    def vocab(self) -> int:
        return self.config.vocab

    @property
    def trained_context(self) -> int:
        return self.config.trained_context

    @property
    def mixer_specs(self) -> list[MixerSpec]:
        """One for each block, the draft head's included."""
        mixers = [without_preludes(layer.mixer) for layer in self.config.layers]
        if self.draft_head and self.config.draft:
            mixers.append(self.config.draft.attention)
        return mixers

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        return [mixer for mixer in self.mixer_specs if isinstance(mixer, AttentionSpec)]

    @property
    def latent_specs(self) -> list[LatentSpec]:
        return [mixer for mixer in self.mixer_specs if isinstance(mixer, LatentSpec)]

    @property
    def compressed_specs(self) -> list[CompressedSpec]:
        return [mixer for mixer in self.mixer_specs if isinstance(mixer, CompressedSpec)]

    @property
    def has_delta_net(self) -> bool:
        return any(isinstance(mixer, DeltaNetSpec) for mixer in self.mixer_specs)

    @property
    def expert_layers(self) -> int:
        """How many layers of a decode step ask the tiers for experts."""
        return len(self.config.expert_specs)

    @property
    def rings(self) -> list[Ring]:
        return [part.ring for part in self.kv_parts if part.ring]

    @property
    def recurrent_bytes(self) -> int:
        return self.state_bytes - sum(ring.nbytes for ring in self.rings)

    @property
    def checkpoint_state_bytes(self) -> int:
        """A state that only the head needs is left out, so that any prefix can still be resumed.
        That costs a guess."""
        return self.state_bytes if self.headless.state_bytes else 0

    @property
    def draft_state_bytes(self) -> int:
        """What must be copied so that a draft can be taken back. Rings alone need no copy."""
        return self.state_bytes if self.recurrent_bytes else 0

    def page_bytes(self, kv: KvFormat) -> int:
        values = self.kv_values or 32  # where all layers have rings, pages stay unused
        return kv.page_offset(values, self.index_values)

    def forward(self, ops: Ops, embeddings: Tensor, tiles: Sequence[Tile]) -> Tensor:
        """Turns embeddings, which it may overwrite, into final residuals."""
        passes = (Pass(layer, tiles) for layer in range(len(self.layers)))
        parts = self.forward_in_parts(ops, embeddings, tiles, passes)
        while True:
            try:
                next(parts)
            except StopIteration as end:
                x: Tensor = end.value
                return x

    def forward_in_parts(
        self, ops: Ops, embeddings: Tensor, tiles: Sequence[Tile], passes: Iterable[Pass]
    ) -> Generator[int | None, None, Tensor]:
        """`forward` in the order of `passes`. It yields None after each tile of a mixer, and a
        layer's index once that has seen every row."""
        head = self.draft_head
        tokens = head.tokens(ops, embeddings) if head else embeddings
        x = self.residual.start(ops, embeddings)
        for index, some in passes:
            mix, feed_forward = self.layers[index]
            for tile in some:
                with ops.scratch:
                    mix(ops, x.slice(tile.first, tile.rows), tile)
                yield None
            first = some[0].first
            end = some[-1].first + some[-1].rows
            with ops.scratch:
                feed_forward(ops, x.slice(first, end - first))
            if some[-1] is tiles[-1]:
                yield index
        if head:
            head.follow(ops, tokens, x, tiles)
        return x

    def step(self, ops: Ops, x: Tensor, tiles: Sequence[Tile]) -> tuple[Tensor, ...]:
        """A decode step, from embeddings to logits."""
        return (self.logits(ops, self.forward(ops, x, tiles)),)

    def logits(self, ops: Ops, x: Tensor) -> Tensor:
        u = self.read_output(ops, x)
        if self.config.logit_scale == 1:
            (out,) = ops.linear(u, self.output)
        else:
            out = ops.zeros(x.rows, self.vocab)
            ops.add_linear(out, u, self.output, self.config.logit_scale)
        if self.config.logit_cap:
            ops.soft_cap(out, self.config.logit_cap)
        return out
