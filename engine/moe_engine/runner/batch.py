"""The tables through which each row of a batch finds its position, KV pages and state."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from moe_engine import _native
from moe_engine.arithmetic import pieces
from moe_engine.ops.base import Ops
from moe_engine.ops.tensors import Stretch, Tile
from moe_engine.runner.positions import rope_positions
from moe_engine.runner.sequences import Sequence
from moe_engine.sampling.sampler import Draw

ADDRESS_BYTES = 8


@dataclass(frozen=True)
class Feed:
    """Tokens to append to a sequence.

    `snapshots` maps a length that the sequence reaches on the way to an address, in memory that the
    device can write, which gets the state as it is at that length. `image_rows` maps the
    index of an image's first token to the rows that stand in for its embeddings, in a prefill.
    `upcoming` are the tokens that its next chunk will probably have. `likely_draws` are those that
    `Runner.draw` will probably get for its first rows, if it has a decode step to itself.
    """

    sequence: Sequence
    tokens: list[int]
    snapshots: Mapping[int, int] = field(default_factory=dict)
    image_rows: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)
    upcoming: list[int] = field(default_factory=list)
    likely_draws: list[Draw] = field(default_factory=list)


def read_rows(tile: Tile) -> list[_native.Row]:
    """Reads a tile's rows from a table in RAM."""
    return _native.read_rows(tile.table, tile.rows)


def table_bytes(rows: int, pages: int) -> int:
    return rows * _native.ROW_BYTES + pages * ADDRESS_BYTES


def _stretch(feed: Feed, row: int) -> Stretch:
    sequence = feed.sequence
    state = sequence.state.address if sequence.state else 0
    return Stretch(len(sequence.tokens) + row, state, feed.snapshots)


def build_tables(
    feeds: list[Feed], address: int, tile_rows: int
) -> tuple[NDArray[np.int64], list[Tile]]:
    """Builds the rows and then the sequences' page tables, to be written at `address`."""
    count = sum(len(feed.tokens) for feed in feeds)
    rows: list[bytes] = []
    pages: list[int] = []
    first = 0
    for feed in feeds:
        sequence = feed.sequence
        end = first + len(feed.tokens)
        table = address + table_bytes(count, len(pages))
        state = sequence.state.address if sequence.state else 0
        start = len(sequence.tokens)
        places = rope_positions(sequence.images, start, start + len(feed.tokens))
        for row, (time, height, width) in enumerate(places, first):
            position = start + row - first
            in_tile = row % tile_rows
            packed = _native.pack_row(
                position=position,
                rope_time=time,
                rope_height=height,
                rope_width=width,
                before=min(row - first, in_tile),
                after=min(end - row, tile_rows - in_tile) - 1,
                pages=table,
                state=state,
                snapshot=feed.snapshots.get(position + 1, 0),
                token=max(feed.tokens[row - first], 0),  # an image's are negative
            )
            rows.append(packed)
        pages += sequence.pages
        first = end
    tiles = [
        Tile(at, length, address + table_bytes(at, 0), _stretch(feeds[0], at))
        for at, length in pieces(count, tile_rows)
    ]
    tables = bytearray().join([*rows, struct.pack(f"{len(pages)}q", *pages)])
    return np.frombuffer(tables, np.int64), tiles


def write_tables(ops: Ops, feeds: list[Feed], tile_rows: int) -> list[Tile]:
    """Builds the tables in the device's scratch."""
    rows = sum(len(feed.tokens) for feed in feeds)
    pages = sum(len(feed.sequence.pages) for feed in feeds)
    address = ops.scratch.take(table_bytes(rows, pages))
    tables, tiles = build_tables(feeds, address, tile_rows)
    ops.memory.write(address, tables)
    return tiles
