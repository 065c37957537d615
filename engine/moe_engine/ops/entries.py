"""Compressed attention (DeepSeek-V4), and the mixed streams and routing that come with it.

A token leaves one row in its layer's window, which is key and value for all heads. Each complete
group of tokens also leaves an entry, which later tokens attend to beside their window: all the
entries, or those whose index keys score best. RoPE turns the last dimensions of each, in adjacent
pairs. These ops write into what they are given, and take no scratch for results.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from moe_engine._native import MAX_ROWS, PAGE_TOKENS, RUN_ENTRIES
from moe_engine.arithmetic import ceil_div, round_up
from moe_engine.ops.indexer import PREFILL_SCORE_BYTES
from moe_engine.ops.tensors import Columns, KvFormat, Matrix, Ring, Tensor, Tile, index_format


@dataclass(frozen=True)
class Entries:
    """Where rows of this width are kept: one for each `ratio` tokens, in the page of the last."""

    width: int
    ratio: int
    frequencies: Matrix  # an entry is turned as its first token is
    values_before: int = 0  # in a page, as in `Attention`
    index_before: int = 0
    are_index_keys: bool = False
    ring: Ring | None = None  # holds them in place of the KV pages

    def format(self, kv: KvFormat) -> KvFormat:
        return index_format(kv) if self.are_index_keys else kv


def values_for_a_token(width: int, ratio: int) -> int:
    """What such entries take of a page. It has room for one even if they are further apart."""
    return ceil_div(PAGE_TOKENS, ratio) * width // PAGE_TOKENS


@dataclass(frozen=True)
class Pooling:
    """Makes a group of tokens one row: each channel's mean, weighted by a softmax of its gates.

    With `overlap`, values and gates are twice as wide. A group then pools the first halves of the
    group before it with the second halves of its own.
    """

    ratio: int
    overlap: bool
    bias: Matrix | None  # added to the gates, with a row for each place in a group
    state_offset: int


@dataclass(frozen=True)
class EntryChoice:
    """A row keeps the entries with the best sum over its heads of weight * relu(query . key)."""

    keys: Entries
    chosen: Columns  # int32, ascending. A row's are written only if they leave some out.
    context: int  # the most tokens that a sequence has
    runs: Columns | None = None  # the same for runs of RUN_ENTRIES, within which it chooses
    rates_runs: bool = False  # it chooses among all, and lists the newest run and the best others

    def score_pitch(self, tokens: int) -> int:
        """The floats that hold a row's scores on a GPU, and then those of its runs."""
        entries = max(tokens // self.keys.ratio, 1)
        return round_up(entries + ceil_div(entries, RUN_ENTRIES), RUN_ENTRIES)

    def score_floats(self, rows: int, decoding: bool) -> int:
        """The room for scores that a GPU takes."""
        longest = self.score_pitch(self.context)
        return rows * longest if decoding else max(MAX_ROWS * longest, PREFILL_SCORE_BYTES // 4)


@dataclass(frozen=True)
class EntryAttention:
    """One softmax over a row's window, its entries and each head's sink."""

    heads: int
    sinks: Matrix
    window: int  # the positions that a row sees, its own included
    window_rows: Entries
    entries: Entries | None = None
    chosen: Columns | None = None  # as in `EntryChoice`; without it, a row sees all entries


@dataclass(frozen=True)
class StreamWeighing:
    """From logits to weights. Each part is multiplied by its `scale`, and `base` is added.

    1. Of each stream in a block's input: sigmoid + epsilon. The output's reader has only these.
    2. Of the block's result in each stream: 2 * sigmoid.
    3. Of each stream in each, as [from, to]: a softmax of each row, plus epsilon. Then its columns
       and its rows are normalised in turn, the columns first and last.
    """

    scale: Matrix
    base: Matrix
    iterations: int
    epsilon: float


class EntryOps(ABC):
    @abstractmethod
    def copy_columns(self, target: Columns, source: Columns) -> None:
        """Copies the bits."""

    @abstractmethod
    def weigh_streams(self, logits: Tensor, layer: StreamWeighing) -> None:
        """Replaces the logits with their weights."""

    @abstractmethod
    def sum_streams(self, out: Tensor, streams: Columns, weights: Columns) -> None:
        """out = the sum of weight * stream"""

    @abstractmethod
    def mix_streams(self, streams: Columns, result: Tensor, weights: Tensor) -> None:
        """Each stream becomes its share of the result plus its mixture of the streams."""

    @abstractmethod
    def route_by_token(self, logits: Tensor, tokens: Columns, table: Matrix) -> None:
        """Changes the logits so that a softmax router takes the experts in the token's row of the
        table, and weighs them by the root of their softplus. Tokens and table are int32."""

    @abstractmethod
    def pool_tokens(
        self, out: Tensor, values: Tensor, gates: Tensor, layer: Pooling, tile: Tile
    ) -> None:
        """Gives each row its group, as far as that has come. Advances the rows' state."""

    @abstractmethod
    def store_entries(self, x: Tensor, entries: Entries, tile: Tile) -> None:
        """Turns and stores those rows that end a group."""

    @abstractmethod
    def choose_entries(
        self, queries: Tensor, weights: Tensor, layer: EntryChoice, tile: Tile
    ) -> None:
        """Turns the queries, which it may overwrite, and fills the layer's lists."""

    @abstractmethod
    def attend_entries(self, q: Tensor, layer: EntryAttention, tile: Tile) -> None:
        """Turns the queries and replaces them with their results, which are turned back."""
