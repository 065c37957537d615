"""The operations that models are written in. Each back end implements them once."""

from __future__ import annotations

from abc import abstractmethod

from moe_engine import _native
from moe_engine._native import DELTA_DIM, LATENT_ROTATED, LATENT_WIDTH
from moe_engine.experts.layout import Activation, ExpertLayout
from moe_engine.memory.base import Memory
from moe_engine.memory.scratch import Scratch
from moe_engine.ops.entries import EntryOps
from moe_engine.ops.indexer import Indexer
from moe_engine.ops.operands import Readers
from moe_engine.ops.phase import Phase
from moe_engine.ops.streams import StreamOps
from moe_engine.ops.tensors import (
    SOFTMAX,
    Attention,
    Columns,
    Convolution,
    DeltaNet,
    DeltaRule,
    KvFormat,
    Latent,
    Matrix,
    Ring,
    Routing,
    Scoring,
    Selection,
    Tensor,
    Tile,
)


class Ops(StreamOps, EntryOps):
    """The operations of one device.

    Results live in `scratch`. No row's result depends on the other sequences in its batch.
    """

    def __init__(
        self, memory: Memory, scratch: Scratch, experts: ExpertLayout, kv: KvFormat
    ) -> None:
        self.memory = memory
        self.scratch = scratch
        self.experts = experts
        self.kv = kv
        self.phase = Phase.PREFILL  # the runner sets it before each forward pass

    def empty(self, rows: int, width: int) -> Tensor:
        return Tensor(self.scratch.take(4 * rows * width), rows, width)

    def empty_for(self, readers: Readers, rows: int, width: int) -> Tensor:
        """Room for rows that only these `readers` will multiply, as in `norm_for`."""
        return self.empty(rows, width)

    def zeros(self, rows: int, width: int) -> Tensor:
        """Rows to sum a branch into."""
        out = self.empty(rows, width)
        self.memory.zero(out.address, 4 * rows * width)
        return out

    def gather(self, columns: Columns) -> Tensor:
        """A contiguous copy."""
        out = self.empty(columns.rows, columns.width)
        self.copy_columns(out.columns(), columns)
        return out

    @abstractmethod
    def norm(self, x: Tensor, weight: Matrix, epsilon: float, gate: Tensor | None = None) -> Tensor:
        """RMS norm of each run of `weight.width` values, times silu(gate)."""

    def norm_for(
        self,
        readers: Readers,
        x: Tensor,
        weight: Matrix,
        epsilon: float,
        gate: Tensor | None = None,
        sigmoid_gate: bool = False,
    ) -> Tensor:
        """`norm`, or `grouped_norm` for a sigmoid gate. If any `readers` are named, the result may
        only be multiplied by those, and given to `route`: a device need not keep its floats."""
        return (self.grouped_norm if sigmoid_gate else self.norm)(x, weight, epsilon, gate)

    @abstractmethod
    def linear(self, x: Tensor, *matrices: Matrix) -> list[Tensor]:
        """Multiplies x by each matrix, and adds its bias."""

    @abstractmethod
    def add_linear(
        self,
        total: Tensor,
        x: Tensor,
        matrix: Matrix,
        scale: float = 1.0,
        gate: Tensor | None = None,
    ) -> None:
        """total += scale * sigmoid(gate) * (matrix x + bias), with one gate for each row."""

    @abstractmethod
    def activate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        """Joins gate and up, as in silu(gate) * up."""

    @abstractmethod
    def add(self, total: Tensor, x: Tensor) -> None:
        """total += x"""

    @abstractmethod
    def add_norm(
        self, total: Tensor, x: Tensor, weight: Matrix, epsilon: float, factor: Matrix | None = None
    ) -> None:
        """total = (total + the norm of each row) * factor, which is one number among the
        weights."""

    @abstractmethod
    def soft_cap(self, x: Tensor, limit: float) -> None:
        """x = limit * tanh(x / limit)"""

    @abstractmethod
    def attention(self, q: Tensor, k: Tensor, v: Tensor, layer: Attention, tile: Tile) -> Tensor:
        """Stores the keys and values in their pages, then attends causally if there are queries.
        A layer with a ring goes through `attend` in ops/rings.py."""

    @abstractmethod
    def latent_attention(self, q: Tensor, kv: Tensor, layer: Latent, tile: Tile) -> Tensor:
        """Stores the latents in their pages, then attends causally if there are queries."""

    @abstractmethod
    def select_groups(
        self, queries: Tensor | None, keys: Tensor, layer: Indexer, tile: Tile
    ) -> Selection:
        """Adds the keys to their groups, and advances the rows' state. Then it chooses each row's
        best groups if there are queries, which it overwrites."""

    @abstractmethod
    def join(self, left: Tensor, right: Tensor) -> Tensor:
        """Puts the rows of two tensors of one shape side by side."""

    @abstractmethod
    def delay(self, x: Tensor, state_offset: int, tile: Tile) -> Tensor:
        """Gives each row the one before it in its sequence. Advances the rows' state."""

    @abstractmethod
    def convolve(self, x: Tensor, layer: Convolution, tile: Tile) -> Tensor:
        """silu of a causal convolution over time. Advances the rows' state."""

    @abstractmethod
    def delta_rule(
        self, qkv: Tensor, alpha: Tensor, beta: Tensor, layer: DeltaRule, tile: Tile
    ) -> Tensor:
        """The gated delta rule. Advances the rows' state."""

    def delta_net(
        self, x: Tensor, alpha: Tensor, beta: Tensor, layer: DeltaNet, tile: Tile
    ) -> Tensor:
        """`convolve` and then `delta_rule`, which a back end may fuse."""
        convolved = self.convolve(x, layer.convolution, tile)
        return self.delta_rule(convolved, alpha, beta, layer.rule, tile)

    @abstractmethod
    def route(self, u: Tensor, logits: Tensor, layer: int, scoring: Scoring = SOFTMAX) -> Routing:
        """Chooses and weighs experts, and may start to fetch them for `u`."""

    @abstractmethod
    def add_experts(self, total: Tensor, u: Tensor, routing: Routing, scale: float = 1.0) -> None:
        """total += scale * weight * expert(u), one expert after another."""

    def table_rows(self, tile: Tile, width: int) -> Tensor:
        assert self.table
        out = self.empty(tile.rows, width)
        self.memory.write(out.address, self.table.read(tile.first, tile.rows))
        return out

    def _new_routing(self, rows: int, layer: int) -> Routing:
        nbytes = 4 * rows * self.experts.used
        return Routing(layer, self.scratch.take(nbytes), self.scratch.take(nbytes))

    # The structs of include/.

    def _pack_attention(
        self, out: Tensor, q: Tensor, k: Tensor, v: Tensor, layer: Attention, tile: Tile
    ) -> bytes:
        assert q.width == (2 * out.width if layer.gated else out.width)
        assert k.width == v.width == layer.kv_heads * layer.dim
        ring = layer.ring or Ring(0, 0, 0)
        assert ring.page_bytes in (0, self.kv.tile_bytes(2 * k.width)), "built for another KV type"
        return _native.pack_attention(
            rows=tile.table,
            out=out.address,
            q=q.address,
            k=k.address,
            v=v.address,
            q_norm=layer.q_norm.address if layer.q_norm else 0,
            k_norm=layer.k_norm.address if layer.k_norm else 0,
            frequencies=layer.frequencies.address,
            sinks=layer.sinks.address if layer.sinks else 0,
            count=tile.rows,
            heads=layer.heads,
            kv_heads=layer.kv_heads,
            dim=layer.dim,
            window=layer.window,
            rotated=2 * layer.frequencies.width,
            adjacent=layer.adjacent_pairs,
            gated=layer.gated,
            kv_format=self.kv.id,
            page_offset=self.kv.page_offset(layer.values_before, layer.index_before),
            ring_pages=ring.pages,
            ring_page_bytes=ring.page_bytes,
            ring_offset=ring.state_offset,
            staged_ring=ring.address,
            scale=layer.scale,
            epsilon=layer.epsilon,
            magnitude=layer.magnitude,
        )

    def _pack_latent(self, q: Tensor, kv: Tensor, layer: Latent, tile: Tile) -> bytes:
        assert q.width == layer.heads * (layer.plain_dim + LATENT_ROTATED)
        assert kv.width == LATENT_WIDTH
        return _native.pack_latent(
            rows=tile.table,
            q=q.address,
            kv=kv.address,
            norm=layer.norm.address,
            frequencies=layer.frequencies.address,
            count=tile.rows,
            heads=layer.heads,
            plain_dim=layer.plain_dim,
            kv_format=self.kv.id,
            page_offset=self.kv.tile_bytes(layer.values_before),
            scale=layer.scale,
            epsilon=layer.epsilon,
        )

    def _pack_convolution(self, out: Tensor, x: Tensor, layer: Convolution, tile: Tile) -> bytes:
        assert x.width == layer.taps.rows
        return _native.pack_convolution(
            rows=tile.table,
            out=out.address,
            x=x.address,
            taps=layer.taps.address,
            count=tile.rows,
            channels=x.width,
            state_offset=layer.state_offset,
        )

    def _pack_delta_rule(
        self, out: Tensor, qkv: Tensor, alpha: Tensor, beta: Tensor, layer: DeltaRule, tile: Tile
    ) -> bytes:
        assert qkv.width == (2 * layer.key_heads + layer.value_heads) * DELTA_DIM
        return _native.pack_delta_rule(
            rows=tile.table,
            out=out.address,
            qkv=qkv.address,
            alpha=alpha.address,
            beta=beta.address,
            decay=layer.decay.address,
            bias=layer.bias.address,
            count=tile.rows,
            key_heads=layer.key_heads,
            value_heads=layer.value_heads,
            grouped=layer.grouped,
            state_offset=layer.state_offset,
            epsilon=layer.epsilon,
        )
