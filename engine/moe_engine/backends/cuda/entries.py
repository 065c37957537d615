"""Compressed attention and mixed streams on the GPU."""

from __future__ import annotations

from moe_engine._native import (
    ENTRY_SCORE_THREADS,
    ENTRY_SCORE_TILE,
    ENTRY_STEP_HEADS,
    LATENT_PREFILL_QUERIES,
    LATENT_RANK,
    LATENT_THREADS,
    RUN_ENTRIES,
    SELECT_THREADS,
)
from moe_engine.arithmetic import ceil_div, round_up
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.backends.cuda.sparse_attention import SCORE_BLOCKS_PER_MULTIPROCESSOR
from moe_engine.ops.entries import EntryChoice
from moe_engine.ops.packed_entries import PackedEntryOps
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import Tensor, Tile

POINTWISE_THREADS = 256


class CudaEntryOps(PackedEntryOps):
    launch: Launcher

    def _pointwise(self, kernel: str, rows: int, columns: int, packed: bytes) -> None:
        threads = min(POINTWISE_THREADS, round_up(columns, 32))
        self.launch(kernel, (rows, ceil_div(columns, threads)), threads, columns, packed)

    def _choose_turned(
        self, queries: Tensor, weights: Tensor, layer: EntryChoice, tile: Tile
    ) -> None:
        """A prefill takes as many rows at a time as its scores have room for."""
        launch = self.launch
        decoding = self.phase is Phase.DECODE
        tokens = layer.context if decoding else tile.stretch.position + tile.rows
        pitch = layer.score_pitch(tokens)
        candidates = max(tokens // layer.keys.ratio, 1)
        if layer.runs and not layer.rates_runs:
            candidates = min(candidates, layer.runs.width * RUN_ENTRIES)
        with self.scratch:
            scores = self.empty(1, layer.score_floats(tile.rows, decoding))
            for first, part in tile.parts(scores.width // pitch):
                packed = self._pack_choice(queries, weights, layer, part, first)
                if decoding:
                    kernel = "score_entries"
                    grid = launch.gpu.multiprocessors * SCORE_BLOCKS_PER_MULTIPROCESSOR, part.rows
                else:
                    kernel = "score_entries_prefill"
                    warps = ENTRY_SCORE_THREADS // 32
                    grid = ceil_div(candidates, ENTRY_SCORE_TILE), ceil_div(part.rows, warps)
                arguments = scores.address, pitch, packed
                launch(kernel, grid, ENTRY_SCORE_THREADS, *arguments)
                launch("choose_entries", (part.rows,), SELECT_THREADS, *arguments)

    def _attend_turned(self, rows: int, heads: int, packed: bytes) -> None:
        if self.phase is Phase.DECODE:
            grid = rows, ceil_div(heads, ENTRY_STEP_HEADS)
            self.launch("attend_entries_step", grid, LATENT_RANK // 2, packed)
        else:
            grid = rows, ceil_div(heads, LATENT_PREFILL_QUERIES)
            self.launch("attend_entries_prefill", grid, LATENT_THREADS, packed)
