"""The token embeddings. They stay off the GPU, and on disk too when RAM is short."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moe_engine import _native
from moe_engine.memory.host import view
from moe_engine.model_file.header import TensorInfo
from moe_engine.model_file.reader import PIECE_BYTES, Disk

CACHED_ROWS = 8192  # of Qwen3.6's 248,320, which would take the room of 284 experts
LARGEST_GAP_BYTES = 16 << 10  # reading through a gap this small is quicker than another read


class Embeddings:
    """Looks up embeddings through a cache of `rows` rows at `address`. If that is all of them, the
    caller has loaded them."""

    def __init__(
        self, info: TensorInfo, scale: float, disk: Disk, cpu: _native.Cpu, address: int, rows: int
    ) -> None:
        self._info = info
        self._scale = scale
        self._disk = disk
        self._cpu = cpu
        self._rows = view(address, np.uint8, rows, info.row_bytes)
        self._tokens = np.arange(rows) if rows == info.shape[0] else np.full(rows, -1)

    def look_up(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        blocks = self._row_of(tokens[0]) if len(tokens) == 1 else self._rows_of(tokens)
        out = np.empty((len(tokens), self._info.shape[1]), np.float32)
        self._cpu.dequantise(out.ctypes.data, blocks.ctypes.data, self._info.format.id, *out.shape)
        return out if self._scale == 1 else out * np.float32(self._scale)

    def _row_of(self, token: int) -> NDArray[np.uint8]:
        """For a decode step, whose GPU would be idle during the array operations of `_rows_of`."""
        place = token % len(self._rows)
        if self._tokens.item(place) != token:
            self._rows[place] = self._read([token])[0]
            self._tokens[place] = token
        return self._rows[place : place + 1]

    def _rows_of(self, tokens: Sequence[int]) -> NDArray[np.uint8]:
        ids = np.array(tokens)
        places = ids % len(self._rows)
        blocks: NDArray[np.uint8] = self._rows[places]
        missing = self._tokens[places] != ids
        if missing.any():
            wanted, order = np.unique(ids[missing], return_inverse=True)
            rows = self._read(wanted.tolist())
            blocks[missing] = rows[order]
            places, first = np.unique(wanted % len(self._rows), return_index=True)
            self._rows[places] = rows[first]
            self._tokens[places] = wanted[first]
        return blocks

    def _read(self, tokens: list[int]) -> NDArray[np.uint8]:
        size = self._info.row_bytes
        runs: list[list[int]] = []
        for token in tokens:
            near = runs and (token - runs[-1][-1] - 1) * size <= LARGEST_GAP_BYTES
            if near and (token + 1 - runs[-1][0]) * size <= PIECE_BYTES:
                runs[-1].append(token)
            else:
                runs.append([token])
        ranges = [(self._info.offset + r[0] * size, (r[-1] + 1 - r[0]) * size) for r in runs]
        pieces = zip(runs, self._disk.read(ranges), strict=True)
        return np.concatenate(
            [data.reshape(-1, size)[np.subtract(r, r[0])] for r, (_, data) in pieces]
        )
