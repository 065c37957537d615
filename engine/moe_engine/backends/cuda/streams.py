"""Residual streams and n-grams on the GPU."""

from __future__ import annotations

from moe_engine.arithmetic import ceil_div
from moe_engine.backends.cuda import stream_gates
from moe_engine.backends.cuda.expert_link import ExpertLink
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.backends.cuda.matmul import row_threads
from moe_engine.ops.base import Ops
from moe_engine.ops.operands import Readers, empty_input
from moe_engine.ops.phase import Phase
from moe_engine.ops.streams import Branch, Gates
from moe_engine.ops.tensors import Convolution, Matrix, Tensor, Tile


class CudaStreamOps(Ops):
    launch: Launcher
    _link: ExpertLink

    def spread(self, x: Tensor, streams: int) -> Tensor:
        out = self.empty(x.rows, streams * x.width)
        self._for_streams("spread_rows", x, streams, out.address, x.address)
        return out

    def grouped_norm(
        self, x: Tensor, weight: Matrix, epsilon: float, gate: Tensor | None = None
    ) -> Tensor:
        out = self.empty(x.rows, x.width)
        width = weight.width
        addresses = out.address, x.address, weight.address, gate.address if gate else 0
        grid = (x.rows * x.width // width,)
        self.launch(
            "grouped_norm", grid, row_threads(width), *addresses, weight.rows, width, float(epsilon)
        )
        return out

    def empty_for(self, readers: Readers, rows: int, width: int) -> Tensor:
        return empty_input(self.scratch, self.phase, readers, rows, width)

    def read_streams(self, out: Tensor, x: Tensor, gates: Gates, branch: Branch | None) -> None:
        if self.phase is Phase.DECODE:
            stream_gates.read_in_step(self, self.launch, out, x, gates, branch, self._in_vram)
        else:
            stream_gates.read_in_prefill(self, self.launch, out, x, gates, branch)

    def add_to_streams(self, x: Tensor, branch: Branch) -> None:
        total, shares = branch
        addresses = x.address, total.address, shares.address
        self._for_streams("add_to_streams", total, shares.width, *addresses)

    def table_rows(self, tile: Tile, width: int) -> Tensor:
        """A decode step waits inside its graph, so the layers before this one hide the read."""
        if self.phase is not Phase.DECODE:
            return super().table_rows(tile, width)
        assert self.table and not tile.first
        out = self.empty(tile.rows, width)
        link = self._link
        arguments = out.address, self.table.delivery, width, link.state, link.mailbox
        self.launch(
            "await_table_rows", (tile.rows,), row_threads(width), *arguments, link.timeout_ns
        )
        return out

    def gate_by_match(self, out: Tensor, keys: Tensor, queries: Tensor, value: Tensor) -> None:
        addresses = out.address, keys.address, queries.address, value.address
        self._for_streams("gate_by_match", value, keys.width // value.width, *addresses)

    def add_spaced_convolution(
        self, total: Tensor, x: Tensor, layer: Convolution, spacing: int, tile: Tile
    ) -> None:
        packed = self._pack_convolution(total, x, layer, tile)
        blocks = ceil_div(x.width, 256)
        starts = x.rows if self.phase is Phase.DECODE else 1
        self.launch("add_spaced_convolution", (blocks, x.rows), 256, spacing, packed)
        self.launch("keep_spaced_inputs", (blocks, starts), 256, spacing, packed)

    def _in_vram(self, matrix: Matrix) -> Matrix:
        """The matrix as the next product should read it."""
        return matrix

    def _for_streams(self, kernel: str, rows: Tensor, streams: int, *addresses: int) -> None:
        """Launches a block for each stream of each of these rows, which are one stream wide."""
        grid = (rows.rows * streams,)
        self.launch(kernel, grid, row_threads(rows.width), *addresses, streams, rows.width)
