"""The ops on the GPU. Decode steps only launch kernels, so that a graph can record them."""

from __future__ import annotations

from moe_engine import _native
from moe_engine._native import DELTA_BLOCK_VALUES, DELTA_DIM
from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda import (
    attention,
    decode_experts,
    delta_prompt,
    gemm,
    latent,
    matmul,
    sparse_attention,
)
from moe_engine.backends.cuda.entries import CudaEntryOps
from moe_engine.backends.cuda.expert_link import ExpertLink
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.backends.cuda.matmul import STORE, Epilogue, row_threads
from moe_engine.backends.cuda.prefill_experts import PrefillExperts
from moe_engine.backends.cuda.streams import CudaStreamOps
from moe_engine.experts.host import HostExperts
from moe_engine.experts.layout import Activation
from moe_engine.memory.base import Memory
from moe_engine.memory.scratch import Scratch
from moe_engine.ops.delta_chunks import empty_chunks
from moe_engine.ops.indexer import Indexer
from moe_engine.ops.operands import Prepared, Readers, can_prepare, empty_operand
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import (
    SOFTMAX,
    Attention,
    Convolution,
    DeltaNet,
    DeltaRule,
    KvFormat,
    Latent,
    Matrix,
    Routing,
    Scoring,
    Selection,
    Tensor,
    Tile,
)


class CudaOps(CudaStreamOps, CudaEntryOps):
    def __init__(
        self,
        launch: Launcher,
        memory: Memory,
        scratch: Scratch,
        host: HostExperts,
        link: ExpertLink,
        kv: KvFormat,
        pinned: Memory,
    ) -> None:
        super().__init__(memory, scratch, host.layout, kv)
        self.launch = launch
        self._link = link
        self._prefill = PrefillExperts(self, launch, host, link, pinned)

    def norm(self, x: Tensor, weight: Matrix, epsilon: float, gate: Tensor | None = None) -> Tensor:
        out = self.empty(x.rows, x.width)
        width = weight.width
        addresses = out.address, x.address, weight.address, gate.address if gate else 0
        self.launch(
            "rms_norm",
            (x.rows * x.width // width,),
            row_threads(width),
            *addresses,
            width,
            float(epsilon),
        )
        return out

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
        gemm.normalise(self.launch, out, x, weight, epsilon, gate, sigmoid_gate)
        return Prepared.holding(out, x.rows)

    def linear(self, x: Tensor, *matrices: Matrix) -> list[Tensor]:
        outs = [self.empty(x.rows, m.rows) for m in matrices]
        self._multiply(x, matrices, outs, STORE)
        return outs

    def add_linear(
        self,
        total: Tensor,
        x: Tensor,
        matrix: Matrix,
        scale: float = 1.0,
        gate: Tensor | None = None,
    ) -> None:
        epilogue = Epilogue(accumulate=True, scale=scale, gate=gate.address if gate else 0)
        self._multiply(x, (matrix,), [total], epilogue)

    def _multiply(
        self, x: Tensor, matrices: tuple[Matrix, ...], outs: list[Tensor], epilogue: Epilogue
    ) -> None:
        assert all(m.width == x.width for m in matrices)
        launch = self.launch
        if self.phase is Phase.DECODE:
            return matmul.matvec(launch, x, matrices, outs, epilogue)
        products = [
            _native.Product(
                weights=m.address,
                bias=m.bias_address,
                out=out.address,
                format=m.format.id,
                outputs=m.rows,
                first=0,
                end=x.rows,
            )
            for m, out in zip(matrices, outs, strict=True)
        ]
        with self.scratch:
            operand = gemm.operand_of(launch, self.scratch, x, matrices)
            gemm.multiply(launch, operand, products, epilogue)

    def activate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        out = self.empty(gate.rows, gate.width)
        matmul.activate(self.launch, out, gate, up, activation)
        return out

    def add(self, total: Tensor, x: Tensor) -> None:
        self.launch("add_rows", (x.rows,), row_threads(x.width), total.address, x.address, x.width)

    def add_norm(
        self, total: Tensor, x: Tensor, weight: Matrix, epsilon: float, factor: Matrix | None = None
    ) -> None:
        addresses = total.address, x.address, weight.address, factor.address if factor else 0
        threads = row_threads(x.width)
        self.launch("add_norm", (x.rows,), threads, *addresses, x.width, float(epsilon))

    def soft_cap(self, x: Tensor, limit: float) -> None:
        count = x.rows * x.width
        self.launch("cap_values", (ceil_div(count, 256),), 256, x.address, count, float(limit))

    def attention(self, q: Tensor, k: Tensor, v: Tensor, layer: Attention, tile: Tile) -> Tensor:
        rows = q.rows
        launch = self.launch
        out = self.empty(rows, layer.heads * layer.dim)
        queries = self.empty(rows, out.width).address
        arguments = queries, self._pack_attention(out, q, k, v, layer, tile), layer, rows
        attention.prepare(self, launch, *arguments)
        if not layer.heads:
            return out
        if layer.selection:
            sparse_attention.attend_selected(self, attention.for_layer(launch, layer), *arguments)
        elif self.phase is Phase.DECODE:
            attention.attend_in_splits(self, launch, *arguments)
        else:
            attention.attend_prefill(self, launch, *arguments)
        return out

    def latent_attention(self, q: Tensor, kv: Tensor, layer: Latent, tile: Tile) -> Tensor:
        fields = self._pack_latent(q, kv, layer, tile)
        return latent.latent_attention(self, self.launch, layer, tile, fields, self._in_vram)

    def select_groups(
        self, queries: Tensor | None, keys: Tensor, layer: Indexer, tile: Tile
    ) -> Selection:
        return sparse_attention.select_groups(self, self.launch, queries, keys, layer, tile)

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        out = self.empty(left.rows, 2 * left.width)
        addresses = out.address, left.address, right.address
        self.launch("join_rows", (left.rows,), row_threads(left.width), *addresses, left.width)
        return out

    def delay(self, x: Tensor, state_offset: int, tile: Tile) -> Tensor:
        out = self.empty(x.rows, x.width)
        arguments = out.address, x.address, x.width, tile.table, state_offset
        self.launch("delay_rows", (x.rows,), row_threads(x.width), *arguments)
        return out

    def convolve(self, x: Tensor, layer: Convolution, tile: Tile) -> Tensor:
        out = self.empty(x.rows, x.width)
        fields = self._pack_convolution(out, x, layer, tile)
        self.launch("convolve", (ceil_div(x.width, 256), x.rows), 256, fields)
        return out

    def delta_rule(
        self, qkv: Tensor, alpha: Tensor, beta: Tensor, layer: DeltaRule, tile: Tile
    ) -> Tensor:
        out = self.empty(qkv.rows, layer.value_heads * DELTA_DIM)
        fields = self._pack_delta_rule(out, qkv, alpha, beta, layer, tile)
        grid = out.width // DELTA_BLOCK_VALUES, qkv.rows
        self.launch("delta_rule", grid, 8 * DELTA_BLOCK_VALUES, fields)
        return out

    def delta_net(
        self, x: Tensor, alpha: Tensor, beta: Tensor, layer: DeltaNet, tile: Tile
    ) -> Tensor:
        if self.phase is Phase.DECODE:
            return super().delta_net(x, alpha, beta, layer, tile)
        convolution, rule = layer
        out = self.empty(x.rows, rule.value_heads * DELTA_DIM)
        with self.scratch:
            delta_prompt.advance(
                self.launch,
                empty_chunks(self.scratch, rule, x.rows),
                rule,
                tile,
                self._pack_convolution(out, x, convolution, tile),
                self._pack_delta_rule(out, x, alpha, beta, rule, tile),
            )
        return out

    def route(self, u: Tensor, logits: Tensor, layer: int, scoring: Scoring = SOFTMAX) -> Routing:
        routing = self._new_routing(u.rows, layer)
        link = self._link
        self.launch(
            "route",
            (u.rows,),
            256,
            routing.experts,
            routing.weights,
            logits.address,
            logits.width,
            self.experts.used,
            scoring.score.value,
            *scoring.addresses,
            link.mailbox if self.phase is Phase.DECODE else 0,
            link.state,
            u.address,
            u.width,
            layer,
        )
        if self.phase is not Phase.DECODE:
            self._prefill.expect()
        return routing

    def add_experts(self, total: Tensor, u: Tensor, routing: Routing, scale: float = 1.0) -> None:
        if self.phase is Phase.DECODE:
            decode_experts.add_experts(self, self.launch, self._link, total, u, routing, scale)
        elif self.phase is Phase.SHORT_PREFILL and not self.experts.dense:
            self._prefill.add_with_cpu(total, u, routing, scale)
        else:
            self._prefill.add_on_tensor_cores(total, u, routing, scale)
