"""The routed experts of a prefill. Neither way's result depends on what the caches hold."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import NDArray

from moe_engine._native import ONLY_IN_RAM, Product
from moe_engine.backends.cuda import exact_gemm, gemm, int8_gemm
from moe_engine.backends.cuda.expert_link import ExpertLink
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.backends.cuda.matmul import activate
from moe_engine.backends.cuda.pairs import Pairs
from moe_engine.backends.cuda.side_stream import SideStream
from moe_engine.backends.cuda.streaming import ExpertStream, Parts
from moe_engine.experts.host import HostExperts
from moe_engine.experts.prefill_split import MOST_CPU_PAIRS, CpuShare, PrefillSplit
from moe_engine.memory.base import Copy, Memory
from moe_engine.ops.base import Ops
from moe_engine.ops.operands import can_fuse, empty_operand
from moe_engine.ops.phase import SHORT_PREFILL_TOKENS
from moe_engine.ops.tensors import Routing, Tensor


def _in_two_parts(
    gate_and_up: list[Product], down: list[Product]
) -> list[tuple[list[Product], list[Product]]]:
    """Cuts a group's products between two experts, at about a third of its rows."""
    count = len(down)
    cut = sum(3 * product.end <= down[-1].end for product in down)
    parts = [part for part in (slice(cut), slice(cut, count)) if down[part]]
    return [(gate_and_up[:count][p] + gate_and_up[count:][p], down[p]) for p in parts]


class PrefillExperts:
    def __init__(
        self, ops: Ops, launch: Launcher, host: HostExperts, link: ExpertLink, pinned: Memory
    ) -> None:
        self._ops = ops
        self._launch = launch
        self._host = host
        self._link = link
        self._stream = ExpertStream(launch.gpu, host, link)
        self._staging: list[int] = []
        self._routed = launch.gpu.new_event()
        self._downward = launch.gpu.new_stream()
        self._side = SideStream(launch.gpu)
        self._cpu_thread = ThreadPoolExecutor(1)
        self._split = PrefillSplit()
        row_bytes = 4 * host.layout.layers[0].up.width
        self._cpu_input = pinned.allocate(SHORT_PREFILL_TOKENS * row_bytes).address
        self._cpu_results = pinned.allocate(MOST_CPU_PAIRS * row_bytes).address

    def expect(self) -> None:
        """Follows the router's launch. The host and PCIe then work on the experts beside the
        kernels that come later, which the staging buffers are therefore kept from."""
        gpu = self._launch.gpu
        gpu.record(gpu.stream, self._routed)
        self._staging = self._stream.take_staging(self._ops.scratch)

    def add_on_tensor_cores(self, total: Tensor, u: Tensor, routing: Routing, scale: float) -> None:
        """Uploads every chosen expert. In a long prefill each has rows enough to repay that."""
        ops = self._ops
        launch = self._launch
        layer = ops.experts.layers[routing.layer]
        activation = layer.activation
        pairs = Pairs(ops, routing, self._read_choice(routing, u.rows), scale)
        is_fused = can_fuse(layer)
        gate, up = (ops.empty(0 if is_fused else pairs.most, layer.up.rows) for _ in range(2))
        inputs = gemm.operand_of(launch, ops.scratch, u, [layer.gate, layer.up])
        middle = empty_operand(ops.scratch, pairs.most, up.width, [layer.down])
        results = ops.empty(pairs.most, u.width)
        self._read_ahead(routing.layer, pairs)

        def prepare() -> None:
            pairs.upload(launch, with_addends=is_fused)
            self._host.seed(routing.layer, pairs.chosen)

        def compute(group: list[int], parts: Parts) -> None:
            first, end = pairs.span(group)
            outs = gate.address, up.address, results.address
            gate_and_up, down = pairs.products(group, parts, outs)
            gather = pairs.rows_from(first)
            if is_fused:
                scatter = int8_gemm.Scatter(total.address, pairs.addends_from(first))
                # One part's downs fill the gaps in the last wave of the other's gates and ups.
                feed = partial(int8_gemm.feed_forward, launch, inputs, gather)
                self._side.run_together(
                    partial(feed, inward, middle, activation, outward, scatter)
                    for inward, outward in _in_two_parts(gate_and_up, down)
                )
            else:
                gemm.multiply(launch, inputs, gate_and_up, gather=gather)
                activated = up.slice(0, end - first)
                activate(launch, activated, gate, up, activation)
                gemm.multiply(launch, gemm.convert(launch, middle, activated), down)
            pairs.add(launch, total, results, first, end)

        self._stream.run(routing.layer, pairs.group([]), self._staging, prepare, compute)

    def add_with_cpu(self, total: Tensor, u: Tensor, routing: Routing, scale: float) -> None:
        """Shares the experts with the CPU, since a short prefill would mostly wait for PCIe. Both
        use decoding's arithmetic, so it does not matter which of them computes an expert."""
        ops = self._ops
        launch = self._launch
        host = self._host
        gpu = self._launch.gpu
        layer = ops.experts.layers[routing.layer]
        assert u.rows <= SHORT_PREFILL_TOKENS
        inputs = self._cpu_input, u.address, 4 * u.rows * u.width
        pairs = Pairs(ops, routing, self._read_choice(routing, u.rows, inputs), scale)
        gate, up = (ops.empty(pairs.most, layer.up.rows) for _ in range(2))
        results = ops.empty(pairs.chosen.size, u.width)
        self._read_ahead(routing.layer, pairs)

        def prepare() -> None:
            pairs.upload(launch)
            host.seed(routing.layer, pairs.chosen)

        def compute(group: list[int], parts: Parts) -> None:
            first, end = pairs.span(group)
            outs = gate.address, up.address, results.slice(first, 0).address
            gate_and_up, down = pairs.products(group, parts, outs)
            gates, ups = (buffer.slice(0, end - first) for buffer in (gate, up))
            gather = pairs.rows_from(first)
            exact_gemm.feed_forward(
                launch, u, gather, gate_and_up, gates, ups, layer.activation, down
            )

        share = self._share(routing.layer, pairs)
        groups = pairs.group(share.on_cpu)
        ids = [routing.layer * host.layout.per_layer + expert for expert in share.on_cpu]
        host.store.acquire(ids)
        arguments = ids, self._cpu_input, u.rows, pairs.chosen.ctypes.data, self._cpu_results
        start = time.perf_counter()
        work = self._cpu_thread.submit(
            lambda: (host.compute.compute_some(*arguments), time.perf_counter() - start)
        )
        try:
            self._stream.run(routing.layer, groups, self._staging, prepare, compute)
            pcie_seconds = time.perf_counter() - start
        finally:
            work.exception()  # waits
            host.store.release(ids)
        count, cpu_seconds = work.result()
        self._split.record(share, cpu_seconds, pcie_seconds)
        if count:
            last = results.slice(results.rows - count, count)
            gpu.copy(gpu.stream, last.address, self._cpu_results, 4 * count * u.width)
        pairs.add(launch, total, results, 0, results.rows)

    def _read_choice(self, routing: Routing, rows: int, *copies: Copy) -> NDArray[np.int32]:
        """Waits for the router, and for no later kernel. Also makes these copies."""
        gpu = self._launch.gpu
        chosen = np.empty((rows, self._ops.experts.used), np.int32)
        gpu.wait(self._downward, self._routed)
        for copy in (*copies, (chosen.ctypes.data, routing.experts, chosen.nbytes)):
            gpu.copy(self._downward, *copy)
        gpu.synchronize(self._downward)
        return chosen

    def _read_ahead(self, layer: int, pairs: Pairs) -> None:
        if self._link.reads_ahead:
            self._host.read_ahead(layer, pairs.counts)

    def _share(self, layer: int, pairs: Pairs) -> CpuShare:
        cache = self._host.cache
        rates = self._link.service.split
        places = np.frombuffer(self._host.store.places(layer), np.uint8)
        return self._split.share(
            np.where(places == ONLY_IN_RAM, pairs.counts, 0),
            from_disk=int(np.count_nonzero(pairs.counts[places == 0])),
            pcie_over_cpu=rates.bus_rate / rates.cpu_rate,
            most_experts=cache.spare_holds(layer * len(places)),
            upload_share=self._link.upload_share,
        )
