"""Feed-forward blocks: routed experts, which go through the tiers, and dense ones in the trunk."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from moe_engine.arithmetic import pieces
from moe_engine.experts.layout import Activation, SlotPart, find_experts
from moe_engine.models.builder import Builder, FeedForward
from moe_engine.models.header import Header
from moe_engine.ops.base import Ops
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import Matrix, Routing, Score, Scoring, Tensor

ROWS_AT_ONCE = 2048  # of a prefill: a dense block's products would take most of a chunk's scratch

Route = Callable[[Ops, Tensor, Tensor, Tensor], Routing]  # takes the residual, u and the logits


@dataclass(frozen=True)
class Router:
    """Chooses a token's best `used` experts, and weighs them. `Scoring` in ops/tensors.py explains
    the options."""

    experts: int
    used: int
    scale: float = 1.0  # what the weights sum to
    has_matrix: bool = True
    score: Score = Score.LOGIT
    choice_bias: bool = False
    expert_scales: bool = False

    def scoring(self, builder: Builder, layer: int) -> Scoring:
        def vector(name: str) -> Matrix:
            return builder.weights.floats(f"blk.{layer}.{name}", self.experts)

        return Scoring(
            score=self.score,
            choice_bias=vector("exp_probs_b.bias") if self.choice_bias else None,
            scales=vector("ffn_down_exps.scale") if self.expert_scales else None,
        )


# For a dense model, whose feed-forward blocks go through the tiers as each layer's one expert.
LONE_EXPERT = Router(experts=1, used=1, has_matrix=False)


def read_router(header: Header) -> Router:
    return Router(
        experts=header.size("expert_count"),
        used=header.size("expert_used_count"),
        scale=header.multiplier("expert_weights_scale"),
    )


@dataclass(frozen=True)
class ExpertsSpec:
    router: Router
    width: int
    norm: str = "ffn_norm"  # its tensor's name
    activation: Activation = Activation.SWIGLU
    shared_width: int = 0  # of an expert in the trunk, which every token uses
    shared_gate: bool = True  # a sigmoid of the input weighs that expert
    residual_scale: float = 1.0

    def build(self, builder: Builder, layer: int) -> FeedForward:
        w = builder.weights
        hidden = builder.hidden
        name = f"blk.{layer}"
        count = self.router.experts
        experts = find_experts(builder.file, layer, count, hidden, self.width, self.activation)
        expert_layer = builder.add_expert_layer(layer, experts)
        connection = builder.residual.connection(layer, "ffn", self.norm)
        scale = self.residual_scale * self.router.scale
        router = None
        if self.router.has_matrix:
            router = w.matrix(f"{name}.ffn_gate_inp.weight", count, hidden)
        route = self._route(builder, layer, expert_layer)
        readers: list[Matrix | SlotPart] = [experts.gate, experts.up, *([router] if router else [])]

        def routed(ops: Ops, x: Tensor) -> None:
            with connection(ops, x, readers) as (u, total):
                # A lone expert gets all the weight, so any numbers will do as its logits.
                logits = ops.linear(u, router)[0] if router else Tensor(x.address, x.rows, 1)
                ops.add_experts(total, u, route(ops, x, u, logits), scale)

        if not self.shared_width:
            return routed

        assert router
        routers = [router]
        if self.shared_gate:
            routers.append(w.matrix(f"{name}.ffn_gate_inp_shexp.weight", 1, hidden))
        *shared_inputs, down = dense_matrices(builder, layer, self.shared_width, "_shexp")

        def add_shared(ops: Ops, total: Tensor, gate: Tensor, up: Tensor, *share: Tensor) -> None:
            middle = ops.activate(gate, up, self.activation)
            ops.add_linear(total, middle, down, self.residual_scale, *share)

        def routed_and_shared(ops: Ops, x: Tensor) -> None:
            with connection(ops, x, [*readers, *routers, *shared_inputs]) as (u, total):
                # The shared expert runs while the host plans the routed ones. A decode step is
                # better off with one launch for all of u's products.
                if ops.phase is Phase.DECODE:
                    logits, *share, gate, up = ops.linear(u, *routers, *shared_inputs)
                    routing = route(ops, x, u, logits)
                    add_shared(ops, total, gate, up, *share)
                else:
                    logits, *share = ops.linear(u, *routers)
                    routing = route(ops, x, u, logits)
                    with ops.scratch:
                        gate, up = ops.linear(u, *shared_inputs)
                        add_shared(ops, total, gate, up, *share)
                ops.add_experts(total, u, routing, scale)

        return routed_and_shared

    def _route(self, builder: Builder, layer: int, expert_layer: int) -> Route:
        scoring = self.router.scoring(builder, layer)
        return lambda ops, x, u, logits: ops.route(u, logits, expert_layer, scoring)


@dataclass(frozen=True)
class DenseSpec:
    """A SwiGLU block in the trunk. Its layer is no expert layer, and asks nothing of the tiers."""

    width: int
    norm: str = "ffn_norm"  # its tensor's name

    def build(self, builder: Builder, layer: int) -> FeedForward:
        connection = builder.residual.connection(layer, "ffn", self.norm)
        *inputs, down = dense_matrices(builder, layer, self.width)

        def dense(ops: Ops, x: Tensor) -> None:
            for rows in dense_runs(x):
                with ops.scratch, connection(ops, x.slice(*rows), inputs) as (u, total):
                    gate, up = ops.linear(u, *inputs)
                    ops.add_linear(total, ops.activate(gate, up, Activation.SWIGLU), down)

        return dense


def dense_runs(x: Tensor) -> Iterator[tuple[int, int]]:
    """The first row and the count of each run of rows that a wide dense block takes at a time."""
    return pieces(x.rows, ROWS_AT_ONCE)


def dense_matrices(
    builder: Builder, layer: int, width: int, suffix: str = ""
) -> tuple[Matrix, Matrix, Matrix]:
    """Declares a block's gate, up and down matrices in the trunk."""
    w = builder.weights
    return (
        w.matrix(f"blk.{layer}.ffn_gate{suffix}.weight", width, builder.hidden),
        w.matrix(f"blk.{layer}.ffn_up{suffix}.weight", width, builder.hidden),
        w.matrix(f"blk.{layer}.ffn_down{suffix}.weight", builder.hidden, width),
    )
