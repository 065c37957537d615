"""Gemma 4's feed-forward block: a dense branch and routed experts, each between its own norms."""

from __future__ import annotations

from dataclasses import dataclass

from moe_engine.experts.layout import find_experts
from moe_engine.models.builder import Builder, FeedForward
from moe_engine.models.feed_forward import ExpertsSpec, dense_matrices, dense_runs
from moe_engine.ops.base import Ops
from moe_engine.ops.tensors import Tensor

EXPERTS_NORM = "pre_ffw_norm_2.weight"
ROUTER_NORM = "ffn_gate_inp.scale"


@dataclass(frozen=True)
class ParallelSpec(ExpertsSpec):
    """`shared_width` is the dense branch's."""

    def build(self, builder: Builder, layer: int) -> FeedForward:
        w = builder.weights
        hidden = builder.hidden
        epsilon = builder.epsilon
        name = f"blk.{layer}"
        count = self.router.experts
        experts = find_experts(builder.file, layer, count, hidden, self.width, self.activation)
        expert_layer = builder.add_expert_layer(layer, experts)
        connection = builder.residual.connection(layer, "ffn", self.norm)
        *dense_inputs, down = dense_matrices(builder, layer, self.shared_width)
        before_experts = w.floats(f"{name}.{EXPERTS_NORM}", hidden)
        after_dense = w.floats(f"{name}.post_ffw_norm_1.weight", hidden)
        after_experts = w.floats(f"{name}.post_ffw_norm_2.weight", hidden)
        before_router = w.derived(f"{name}.{ROUTER_NORM}", hidden, lambda s: s * hidden**-0.5)
        router = w.matrix(f"{name}.ffn_gate_inp.weight", count, hidden)
        scoring = self.router.scoring(builder, layer)

        def add_dense(ops: Ops, total: Tensor, u: Tensor) -> None:
            gate, up = ops.linear(u, *dense_inputs)
            (dense,) = ops.linear(ops.activate(gate, up, self.activation), down)
            ops.add_norm(total, dense, after_dense, epsilon)

        def parallel(ops: Ops, x: Tensor) -> None:
            (logits,) = ops.linear(ops.norm_for([router], x, before_router, epsilon), router)
            expert_input = ops.norm_for([experts.gate, experts.up], x, before_experts, epsilon)
            routing = ops.route(expert_input, logits, expert_layer, scoring)
            with connection(ops, x, dense_inputs) as (u, total):
                for rows in dense_runs(x):  # they run while the host plans the routed experts
                    with ops.scratch:
                        add_dense(ops, total.slice(*rows), u.slice(*rows))
                with ops.scratch:
                    routed = ops.zeros(x.rows, hidden)
                    ops.add_experts(routed, expert_input, routing, self.router.scale)
                    ops.add_norm(total, routed, after_experts, epsilon)

        return parallel
