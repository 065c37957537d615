"""Measures a model's scratch by running it over ops that take memory and compute nothing.

The counting ops repeat what the back ends take, temporaries included and in the same order.
tests/engine/runner/test_dry_run.py fails when the two drift apart.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from numpy.typing import DTypeLike, NDArray

from moe_engine._native import (
    DELTA_DIM,
    LATENT_MOST_SPLITS,
    LATENT_PARTIAL,
    LATENT_RANK,
    LATENT_ROTATED,
    LATENT_WIDTH,
    MAX_ROWS,
    PAGE_TOKENS,
    PROGRESS_BYTES,
)
from moe_engine.arithmetic import ceil_div, round_up
from moe_engine.experts.layout import LEAST_GROUP_PAIRS, Activation, ExpertLayout
from moe_engine.memory.arena import Arena
from moe_engine.memory.base import MIB, Block, Copy, Memory
from moe_engine.memory.scratch import Scratch
from moe_engine.models.base import Model
from moe_engine.ops.delta_chunks import empty_chunks
from moe_engine.ops.entries import EntryChoice
from moe_engine.ops.expansion import empty_expansion, expands
from moe_engine.ops.indexer import Indexer
from moe_engine.ops.operands import (
    Prepared,
    Readers,
    can_fuse,
    can_prepare,
    empty_input,
    empty_operand,
    rounded_bytes,
)
from moe_engine.ops.packed_entries import PackedEntryOps
from moe_engine.ops.phase import Phase
from moe_engine.ops.streams import Branch, Gates
from moe_engine.ops.tensors import (
    KV_FORMATS,
    SOFTMAX,
    Attention,
    Convolution,
    DeltaNet,
    DeltaRule,
    Latent,
    Matrix,
    Routing,
    Scoring,
    Selection,
    Tensor,
    Tile,
)
from moe_engine.runner.batch import table_bytes


class ScratchUse(NamedTuple):
    peak: int  # the most bytes in use at one time
    blocks: int  # the bytes of the blocks that were borrowed for them, with their unused ends


def measure_decode(model: Model, ops: CountingOps) -> int:
    """The peak of the largest decode step or draft, with its inputs and its sampling."""
    model = _distinct_layers(model)
    ops.phase = Phase.DECODE
    with ops.scratch:
        (logits,) = model.step(ops, ops.empty(MAX_ROWS, model.hidden), [Tile(0, MAX_ROWS, 0)])
        ops.sample(logits)
    if model.draft_head:
        with ops.scratch:
            inputs = ops.empty(1 + model.draft_head.summary_rows, model.hidden)
            logits, _ = model.draft_head.draft(model.vocab, ops, inputs, [Tile(0, 1, 0)])
            ops.sample(logits)
    return ops.scratch.peak_bytes


def measure_prefill(
    model: Model, ops: CountingOps, phase: Phase, tokens: int, tile_rows: int
) -> ScratchUse:
    """What a chunk of this many tokens takes at the end of the longest context."""
    model = _distinct_layers(model)
    ops.phase = phase
    starts = range(0, tokens, tile_rows)
    tiles = [Tile(first, min(tile_rows, tokens - first), 0) for first in starts]
    ops.scratch.take(table_bytes(tokens, ceil_div(model.trained_context, PAGE_TOKENS)))
    model.forward(ops, ops.empty(tokens, model.hidden), tiles)
    return ScratchUse(ops.scratch.peak_bytes, ops.scratch.borrowed_bytes)


def _distinct_layers(model: Model) -> Model:
    """The model without the layers that repeat an earlier one, and so take the same scratch."""
    by_spec = dict(zip(model.config.layers, model.layers, strict=True))
    return replace(model, layers=tuple(by_spec.values()))


class _AddressSpace(Memory):
    """Hands out addresses with nothing behind them, in the GPU's units."""

    def __init__(self) -> None:
        self._end = 0

    def rounded(self, nbytes: int) -> int:
        return round_up(nbytes, 2 * MIB)

    def allocate(self, nbytes: int) -> Block:
        block = Block(self._end, nbytes)
        self._end += nbytes
        return block

    def read(self, address: int, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        raise TypeError("a forward pass must not read the device's memory: graphs replay it")

    def free(self, block: Block) -> None: ...

    def write(self, address: int, data: NDArray[Any]) -> None: ...

    def zero(self, address: int, nbytes: int) -> None: ...

    def copy(self, copies: Iterable[Copy]) -> None: ...


class _MeasuredScratch(Scratch):
    peak_bytes = 0

    def take(self, nbytes: int) -> int:
        address = super().take(nbytes)
        self.peak_bytes = max(self.peak_bytes, sum(self._used))
        return address


class CountingOps(PackedEntryOps):
    """Takes what every back end does: each op's results. One serves for one measurement.

    Its scratch starts with a block of `decode_bytes`, as an engine's does.
    """

    scratch: _MeasuredScratch

    def __init__(self, experts: ExpertLayout, decode_bytes: int) -> None:
        memory = _AddressSpace()
        scratch = _MeasuredScratch(Arena(memory, limit=1 << 62), decode_bytes)
        super().__init__(memory, scratch, experts, KV_FORMATS["f32"])  # KV is not in scratch

    def norm(self, x: Tensor, weight: Matrix, epsilon: float, gate: Tensor | None = None) -> Tensor:
        return self.empty(x.rows, x.width)

    def linear(self, x: Tensor, *matrices: Matrix) -> list[Tensor]:
        return [self.empty(x.rows, matrix.rows) for matrix in matrices]

    def activate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return self.empty(gate.rows, gate.width)

    def add(self, total: Tensor, x: Tensor) -> None:
        """Works in place."""

    def add_norm(
        self, total: Tensor, x: Tensor, weight: Matrix, epsilon: float, factor: Matrix | None = None
    ) -> None:
        """Works in place."""

    def soft_cap(self, x: Tensor, limit: float) -> None:
        """Works in place."""

    def attention(self, q: Tensor, k: Tensor, v: Tensor, layer: Attention, tile: Tile) -> Tensor:
        out = self.empty(q.rows, layer.heads * layer.dim)
        self.empty(out.rows, out.width)  # the queries after RoPE
        return out

    def select_groups(
        self, queries: Tensor | None, keys: Tensor, layer: Indexer, tile: Tile
    ) -> Selection:
        return Selection(self.empty(tile.rows, layer.kept).address, layer.kept)

    def spread(self, x: Tensor, streams: int) -> Tensor:
        return self.empty(x.rows, streams * x.width)

    def grouped_norm(
        self, x: Tensor, weight: Matrix, epsilon: float, gate: Tensor | None = None
    ) -> Tensor:
        return self.empty(x.rows, x.width)

    def add_to_streams(self, x: Tensor, branch: Branch) -> None:
        """Works in place."""

    def table_rows(self, tile: Tile, width: int) -> Tensor:
        return self.empty(tile.rows, width)

    def gate_by_match(self, out: Tensor, keys: Tensor, queries: Tensor, value: Tensor) -> None:
        """Works in place."""

    def add_spaced_convolution(
        self, total: Tensor, x: Tensor, layer: Convolution, spacing: int, tile: Tile
    ) -> None:
        """Works in place."""

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        return self.empty(left.rows, 2 * left.width)

    def delay(self, x: Tensor, state_offset: int, tile: Tile) -> Tensor:
        return self.empty(x.rows, x.width)

    def convolve(self, x: Tensor, layer: Convolution, tile: Tile) -> Tensor:
        return self.empty(x.rows, x.width)

    def delta_rule(
        self, qkv: Tensor, alpha: Tensor, beta: Tensor, layer: DeltaRule, tile: Tile
    ) -> Tensor:
        return self.empty(qkv.rows, layer.value_heads * DELTA_DIM)

    def route(self, u: Tensor, logits: Tensor, layer: int, scoring: Scoring = SOFTMAX) -> Routing:
        return self._new_routing(u.rows, layer)

    def sample(self, logits: Tensor) -> None:
        """Takes the sampler's workspace, where the device samples."""

    def _pointwise(self, kernel: str, rows: int, columns: int, packed: bytes) -> None:
        """Works in place."""

    def _choose_turned(
        self, queries: Tensor, weights: Tensor, layer: EntryChoice, tile: Tile
    ) -> None:
        """Takes room for scores, where the device has no buffers of its own."""

    def _attend_turned(self, rows: int, heads: int, packed: bytes) -> None:
        """Works in place."""


class CpuCountingOps(CountingOps):
    def add_norm(
        self, total: Tensor, x: Tensor, weight: Matrix, epsilon: float, factor: Matrix | None = None
    ) -> None:
        with self.scratch:
            self.norm(x, weight, epsilon)

    def add_linear(
        self,
        total: Tensor,
        x: Tensor,
        matrix: Matrix,
        scale: float = 1.0,
        gate: Tensor | None = None,
    ) -> None:
        self.linear(x, matrix)

    def read_streams(self, out: Tensor, x: Tensor, gates: Gates, branch: Branch | None) -> None:
        low, *_ = self.linear(self.grouped_norm(x, gates.norm, gates.epsilon), *gates.inputs)
        self.linear(low, gates.up)

    def latent_attention(self, q: Tensor, kv: Tensor, layer: Latent, tile: Tile) -> Tensor:
        out = self.empty(q.rows, layer.from_latent.rows if layer.heads else 0)
        with self.scratch:
            self.empty(q.rows, layer.heads * LATENT_WIDTH)  # the queries in the latent's space
        return out

    def add_experts(self, total: Tensor, u: Tensor, routing: Routing, scale: float = 1.0) -> None:
        """Takes nothing: the native module has its own buffers."""


class GpuCountingOps(CountingOps):
    def __init__(self, experts: ExpertLayout, decode_bytes: int, attention_splits: int) -> None:
        super().__init__(experts, decode_bytes)
        self._attention_splits = attention_splits

    def empty_for(self, readers: Readers, rows: int, width: int) -> Tensor:
        return empty_input(self.scratch, self.phase, readers, rows, width)

    def read_streams(self, out: Tensor, x: Tensor, gates: Gates, branch: Branch | None) -> None:
        if self.phase is Phase.DECODE:
            self.empty(x.rows, x.width)  # the normalised streams
            for matrix in gates.inputs:
                self.empty(x.rows * gates.streams, matrix.rows)  # each stream's part of a product
            return
        self.empty(x.rows, gates.streams)  # the norm's factors
        normal = empty_operand(self.scratch, x.rows, x.width, gates.inputs)
        low, *_ = self.linear(Prepared.holding(normal, x.rows), *gates.inputs)
        self.linear(low, gates.up)

    def norm_for(
        self,
        readers: Readers,
        x: Tensor,
        weight: Matrix,
        epsilon: float,
        gate: Tensor | None = None,
        sigmoid_gate: bool = False,
    ) -> Tensor:
        if not can_prepare(self.phase, readers, x, weight):
            return super().norm_for(readers, x, weight, epsilon, gate, sigmoid_gate)
        out = empty_operand(self.scratch, x.rows, x.width, readers)
        return Prepared.holding(out, x.rows)

    def linear(self, x: Tensor, *matrices: Matrix) -> list[Tensor]:
        outs = super().linear(x, *matrices)
        self._multiply(x, *matrices)
        return outs

    def add_linear(
        self,
        total: Tensor,
        x: Tensor,
        matrix: Matrix,
        scale: float = 1.0,
        gate: Tensor | None = None,
    ) -> None:
        self._multiply(x, matrix)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, layer: Attention, tile: Tile) -> Tensor:
        out = super().attention(q, k, v, layer, tile)
        if self.phase is Phase.DECODE:
            splits = min(self._attention_splits, ceil_div(layer.window, PAGE_TOKENS) + 1)
            splits = layer.selection.splits if layer.selection else splits
            self.empty(q.rows * layer.heads * splits, layer.dim + 8)  # each split's partial sums
        return out

    def select_groups(
        self, queries: Tensor | None, keys: Tensor, layer: Indexer, tile: Tile
    ) -> Selection:
        selection = super().select_groups(queries, keys, layer, tile)
        if queries:
            with self.scratch:
                self.empty(1, layer.score_floats(tile.rows, self.phase is Phase.DECODE))
        return selection

    def latent_attention(self, q: Tensor, kv: Tensor, layer: Latent, tile: Tile) -> Tensor:
        if not layer.heads:
            return q
        queries = layer.heads * q.rows
        out = self.empty(q.rows, layer.from_latent.rows)
        with self.scratch:
            if expands(layer, self.phase):
                empty_expansion(self.scratch, layer, q.rows)
                return out
            widths = layer.plain_dim, LATENT_ROTATED, LATENT_RANK
            plain, _, latents = (self.empty(queries, width) for width in widths)
            self._multiply(plain, layer.to_latent)
            if self.phase is Phase.DECODE:
                self.empty(queries * LATENT_MOST_SPLITS, LATENT_PARTIAL)
            if q.rows > 1:
                self.empty(out.rows, out.width)  # the results by head
            self._multiply(latents, layer.from_latent)
        return out

    def route(self, u: Tensor, logits: Tensor, layer: int, scoring: Scoring = SOFTMAX) -> Routing:
        routing = super().route(u, logits, layer, scoring)
        if self.phase is not Phase.DECODE:
            for _ in range(2):
                self.scratch.take(self.experts.staging_bytes)
        return routing

    def delta_net(
        self, x: Tensor, alpha: Tensor, beta: Tensor, layer: DeltaNet, tile: Tile
    ) -> Tensor:
        if self.phase is Phase.DECODE:
            return super().delta_net(x, alpha, beta, layer, tile)
        out = self.empty(x.rows, layer.rule.value_heads * DELTA_DIM)
        with self.scratch:
            empty_chunks(self.scratch, layer.rule, x.rows)
        return out

    def add_experts(self, total: Tensor, u: Tensor, routing: Routing, scale: float = 1.0) -> None:
        layout = self.experts
        layer = layout.layers[routing.layer]
        gate, up, down = layer.matrices
        width = up.rows
        pairs = u.rows * layout.used
        if self.phase is Phase.DECODE:
            self.empty(pairs, width)  # activations
            self.empty(pairs, u.width)  # results
            self.scratch.take(PROGRESS_BYTES)
            self.scratch.take(rounded_bytes(u.rows, u.width))
            self.scratch.take(rounded_bytes(pairs, width))
            return
        group_pairs = u.rows if layout.dense else max(u.rows, LEAST_GROUP_PAIRS)
        self.empty(1, 5 * pairs + layout.per_layer)  # the tables of `Pairs`
        with_cpu = self.phase is Phase.SHORT_PREFILL and not layout.dense
        if with_cpu or not can_fuse(layer):
            self.empty(group_pairs, width)  # gate products
            self.empty(group_pairs, width)  # up products
        if with_cpu:
            self.empty(pairs, u.width)  # results
        else:
            if not isinstance(u, Prepared):
                empty_operand(self.scratch, u.rows, u.width, [gate, up])
            empty_operand(self.scratch, group_pairs, width, [down])  # activations
            self.empty(group_pairs, u.width)  # results

    def sample(self, logits: Tensor) -> None:
        for width in (logits.width, logits.width, ceil_div(logits.width, 256)):
            self.empty(logits.rows, width)

    def _choose_turned(
        self, queries: Tensor, weights: Tensor, layer: EntryChoice, tile: Tile
    ) -> None:
        with self.scratch:
            self.empty(1, layer.score_floats(tile.rows, self.phase is Phase.DECODE))

    def _multiply(self, x: Tensor, *matrices: Matrix) -> None:
        if self.phase is not Phase.DECODE and not isinstance(x, Prepared):
            with self.scratch:
                empty_operand(self.scratch, x.rows, x.width, matrices)
