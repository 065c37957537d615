"""DeepSeek-V4's first layers, which look a token's experts up in a table."""

from __future__ import annotations

from dataclasses import dataclass

from moe_engine.models.builder import Builder, Mixer
from moe_engine.models.config import WithPrelude
from moe_engine.models.feed_forward import ExpertsSpec, Route
from moe_engine.models.mixed_streams import mixed_streams
from moe_engine.ops.base import Ops
from moe_engine.ops.tensors import Routing, Tensor, Tile


@dataclass(frozen=True)
class WithTokens(WithPrelude):
    """A mixer that also leaves each row's token in the residual."""

    def build(self, builder: Builder, layer: int) -> Mixer:
        tokens = mixed_streams(builder.residual).carried("tokens", 1)
        mixer = self.mixer.build(builder, layer)

        def mix(ops: Ops, x: Tensor, tile: Tile) -> None:
            ops.copy_columns(tokens(x), tile.tokens)
            mixer(ops, x, tile)

        return mix


@dataclass(frozen=True)
class ListedExpertsSpec(ExpertsSpec):
    """Follows a `WithTokens`. The router's logits only weigh the listed experts."""

    def _route(self, builder: Builder, layer: int, expert_layer: int) -> Route:
        tokens = mixed_streams(builder.residual).carried("tokens", 1)
        vocab = builder.file.tensors["token_embd.weight"].shape[0]
        name = f"blk.{layer}.ffn_gate_tid2eid.weight"
        table = builder.weights.integers(name, self.router.used, vocab)

        def route(ops: Ops, x: Tensor, u: Tensor, logits: Tensor) -> Routing:
            ops.route_by_token(logits, tokens(x), table)
            return ops.route(u, logits, expert_layer)

        return route
