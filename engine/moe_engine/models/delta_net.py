"""Gated DeltaNet: a mixer with a recurrent state in place of KV pages."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate, pairwise

from moe_engine._native import CONV_TAPS, DELTA_DIM
from moe_engine.models.builder import Builder, Mixer
from moe_engine.models.header import Header
from moe_engine.ops.base import Ops
from moe_engine.ops.tensors import Convolution, DeltaNet, DeltaRule, Matrix, Tensor, Tile


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    grouped: bool = False  # as in `DeltaRule`; such files also group their rows by key head
    sigmoid_gate: bool = False  # on the output, in place of silu

    def build(self, builder: Builder, layer: int) -> Mixer:
        w = builder.weights
        hidden = builder.hidden
        epsilon = builder.epsilon
        name = f"blk.{layer}"
        heads = self.value_heads
        values = heads * DELTA_DIM
        channels = (2 * self.key_heads + heads) * DELTA_DIM
        connection = builder.residual.connection(layer, "attn", "attn_norm")
        inputs = *self._beta_and_alpha(builder, name), *self._qkv_and_gate(builder, name)
        convolution = Convolution(
            taps=w.floats(f"{name}.ssm_conv1d.weight", CONV_TAPS, rows=channels),
            state_offset=builder.reserve_state((CONV_TAPS - 1) * channels),
        )
        rule = DeltaRule(
            self.key_heads,
            heads,
            decay=w.floats(f"{name}.ssm_a", heads),
            bias=w.floats(f"{name}.ssm_dt.bias", heads),
            state_offset=builder.reserve_state(values * DELTA_DIM),
            epsilon=epsilon,
            grouped=self.grouped,
        )
        head_norm = w.floats(f"{name}.ssm_norm.weight", DELTA_DIM)
        output = w.matrix(f"{name}.ssm_out.weight", hidden, values)

        def mix(ops: Ops, x: Tensor, tile: Tile) -> None:
            with connection(ops, x, inputs) as (u, total):
                beta, alpha, qkv, gate = ops.linear(u, *inputs)
                mixed = ops.delta_net(qkv, alpha, beta, DeltaNet(convolution, rule), tile)
                gated = ops.norm_for([output], mixed, head_norm, epsilon, gate, self.sigmoid_gate)
                ops.add_linear(total, gated, output)

        return mix

    def _beta_and_alpha(self, builder: Builder, block: str) -> list[Matrix]:
        w = builder.weights
        heads = self.value_heads
        if not self.grouped:
            rows = {"ssm_beta": heads, "ssm_alpha": heads}
            return w.stacked(block, "ssm_beta_alpha", builder.hidden, **rows)
        share = heads // self.key_heads
        beta, alpha = _ranges(share, share)
        name = f"{block}.ssm_ba.weight"
        return w.interleaved(name, builder.hidden, self.key_heads, [beta], [alpha])

    def _qkv_and_gate(self, builder: Builder, block: str) -> list[Matrix]:
        w = builder.weights
        values = self.value_heads * DELTA_DIM
        name = f"{block}.ssm_in.weight"
        if not self.grouped or name not in builder.file.tensors:
            rows = {"attn_qkv": 2 * self.key_heads * DELTA_DIM + values, "attn_gate": values}
            return w.stacked(block, "attn_qkv_gate", builder.hidden, **rows)
        share = values // self.key_heads
        q, k, v, gate = _ranges(DELTA_DIM, DELTA_DIM, share, share)
        return w.interleaved(name, builder.hidden, self.key_heads, [q, k, v], [gate])


def _ranges(*lengths: int) -> list[range]:
    """Ranges of these lengths, end to end from 0."""
    return [range(*ends) for ends in pairwise(accumulate(lengths, initial=0))]


def read_delta_net(header: Header, grouped: bool = False) -> DeltaNetSpec:
    key_heads = header.size("ssm.group_count")
    value_heads = header.size("ssm.time_step_rank")
    header.require(
        value_heads % key_heads == 0, f"{value_heads} DeltaNet heads on {key_heads} key heads"
    )
    shape = header.size("ssm.state_size"), header.size("ssm.conv_kernel")
    header.require(shape == (DELTA_DIM, CONV_TAPS), f"DeltaNet heads and taps of sizes {shape}")
    return DeltaNetSpec(key_heads, value_heads, grouped)
