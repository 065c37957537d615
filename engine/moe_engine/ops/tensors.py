"""What ops take: activations and weights by address, and the description of each kind of layer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from moe_engine import _native
from moe_engine._native import GROUP_TOKENS, PAGE_TOKENS, ROW_BYTES, ROW_TOKEN_OFFSET, kv_layout
from moe_engine.arithmetic import pieces
from moe_engine.model_file.formats import Format

NO_WINDOW = 1 << 30  # as a layer's `window`: longer than any context


class Columns(NamedTuple):
    """Some neighbouring columns of rows that are `pitch` values apart. A value has 4 bytes."""

    address: int
    rows: int
    width: int
    pitch: int

    def slice(self, first: int, rows: int) -> Columns:
        return self._replace(address=self.address + 4 * first * self.pitch, rows=rows)


class Tensor(NamedTuple):
    """Contiguous f32 rows in the device's memory."""

    address: int
    rows: int
    width: int

    def slice(self, first: int, rows: int) -> Tensor:
        return Tensor(self.address + 4 * first * self.width, rows, self.width)

    def columns(self, first: int = 0, width: int | None = None) -> Columns:
        return Columns(self.address + 4 * first, self.rows, width or self.width, self.width)


@dataclass(eq=False)
class Matrix:
    """Weights in a block format. Vectors and taps are always F32."""

    format: Format
    rows: int
    width: int
    address: int = 0  # set when it is loaded
    bias: Matrix | None = None  # added to its products

    @property
    def nbytes(self) -> int:
        return self.rows * self.format.row_bytes(self.width)

    @property
    def bias_address(self) -> int:
        return self.bias.address if self.bias else 0


class Score(Enum):
    """What a router makes of a logit: `router_score` in include/exact.h."""

    LOGIT = _native.LOGIT
    SIGMOID = _native.SIGMOID
    ROOT_SOFTPLUS = _native.ROOT_SOFTPLUS


@dataclass(frozen=True)
class Scoring:
    """How a router's logits become a choice and its weights. Each vector has one value an expert.

    The experts with the best scores are chosen, the lower number first in a tie. Their weights are
    in proportion to exp(logit), or to any other score itself, and sum to 1 before `scales`.
    """

    score: Score = Score.LOGIT
    choice_bias: Matrix | None = None  # added to the scores for the choice, not for the weights
    scales: Matrix | None = None  # multiply the finished weights

    @property
    def addresses(self) -> tuple[int, int]:
        """Those of `choice_bias` and `scales`, or 0."""
        bias = self.choice_bias.address if self.choice_bias else 0
        return bias, self.scales.address if self.scales else 0


SOFTMAX = Scoring()


class Routing(NamedTuple):
    """Each row's experts in ascending order: addresses of int32 and f32 [rows, experts_used]."""

    layer: int
    experts: int
    weights: int


@dataclass(frozen=True)
class KvFormat:
    """How keys and values are stored: one of the structs of include/kv_formats.h."""

    struct: str
    id: int
    bytes_per_32: int
    rotated: bool

    def tile_bytes(self, dim: int) -> int:
        return PAGE_TOKENS * dim // 32 * self.bytes_per_32

    def page_offset(self, values: int, index_values: int) -> int:
        """The bytes of a page before a layer's, where those keep so much for each token."""
        return self.tile_bytes(values) + index_format(self).tile_bytes(index_values)


def _kv_format(struct: str) -> KvFormat:
    layout = kv_layout(struct)
    return KvFormat(struct, layout.id, layout.bytes_per_32, layout.rotated)


KV_FORMATS = {
    "f32": _kv_format("KvF32"),
    "f16": _kv_format("KvF16"),
    "q8_0": _kv_format("KvQ8"),
    "q4_0": _kv_format("KvQ4"),
    "fp4": _kv_format("KvFp4"),
    "tq3": _kv_format("KvTq3"),
}


@dataclass(frozen=True)
class Ring:
    """The pages of one layer with a sliding window, of which page n takes the place n % pages."""

    pages: int
    page_bytes: int
    state_offset: int
    address: int = 0  # 0 stands for the ring in each row's own state

    @property
    def nbytes(self) -> int:
        return self.pages * self.page_bytes

    def within(self, state: int) -> Ring:
        return replace(self, address=state + self.state_offset)

    def page_address(self, page: int) -> int:
        return self.address + page % self.pages * self.page_bytes


def index_format(kv: KvFormat) -> KvFormat:
    """How sparse attention's keys of groups are stored. Fewer bits would change its choices."""
    return kv if kv == KV_FORMATS["f32"] else KV_FORMATS["f16"]


def index_dtype(kv: KvFormat) -> str:
    """The same as NumPy names it."""
    return f"f{index_format(kv).bytes_per_32 // 32}"


class Selection(NamedTuple):
    """The groups of tokens that each row attends to, as include/indexer.h describes."""

    groups: int  # the address of int32 [rows, kept]
    kept: int

    @property
    def splits(self) -> int:
        """The blocks that share a row when a GPU decodes, each with a page's worth of tokens."""
        return self.kept * GROUP_TOKENS // PAGE_TOKENS + 1


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    dim: int
    values_before: int  # in a KV page, for each token: what the layers before this one keep
    scale: float
    frequencies: Matrix  # of RoPE, which turns twice as many leading dimensions
    adjacent_pairs: bool  # RoPE pairs i with i + 1, not with its twin in the second half
    gated: bool = False  # each head's query is followed by a gate for its output
    q_norm: Matrix | None = None
    k_norm: Matrix | None = None
    epsilon: float = 0.0
    magnitude: float = 1.0  # that RoPE gives to what it turns
    window: int = NO_WINDOW  # the positions that a row sees, its own included
    sinks: Matrix | None = None  # for each head, a score that takes weight and has no value
    index_before: int = 0  # as `values_before`, for the keys of groups
    selection: Selection | None = None  # for these rows, where attention is sparse
    ring: Ring | None = None  # holds its keys and values in place of the KV pages


@dataclass(frozen=True)
class Latent:
    """A layer of latent attention. A token keeps one row for all heads: its latent `c`, normalised,
    and then `kr`, turned by RoPE in adjacent pairs. A head's query is `qn` and then `qr`, which is
    turned too. It scores `scale * (to_latent qn . c + qr . kr)`, and its result is `from_latent`
    times the weighted sum of `c`. include/latent.h has the sizes."""

    heads: int
    to_latent: Matrix  # both have a run of rows for each head
    from_latent: Matrix
    norm: Matrix
    frequencies: Matrix
    values_before: int  # in a KV page, for each token
    scale: float
    epsilon: float

    @property
    def plain_dim(self) -> int:
        """The width of `qn`."""
        return self.to_latent.width

    @property
    def value_dim(self) -> int:
        return self.from_latent.rows // self.heads


@dataclass(frozen=True)
class Convolution:
    taps: Matrix
    state_offset: int


@dataclass(frozen=True)
class DeltaRule:
    """A gated delta rule layer."""

    key_heads: int
    value_heads: int
    decay: Matrix
    bias: Matrix
    state_offset: int
    epsilon: float
    grouped: bool = False  # neighbouring value heads share a key head, instead of taking turns


class DeltaNet(NamedTuple):
    convolution: Convolution
    rule: DeltaRule


class Stretch(NamedTuple):
    """What the host knows of a prefill's rows, which are all of one sequence."""

    position: int = 0  # of the first
    state: int = 0
    snapshots: Mapping[int, int] = {}  # as in `Feed`


class Tile(NamedTuple):
    """Rows of a batch that go through a layer's mixer together."""

    first: int
    rows: int
    table: int  # the address of their `Row`s (include/tables.h)
    stretch: Stretch = Stretch()

    @property
    def tokens(self) -> Columns:
        """Each row's token, as an int32."""
        return Columns(self.table + ROW_TOKEN_OFFSET, self.rows, 1, ROW_BYTES // 4)

    def parts(self, most: int) -> Iterator[tuple[int, Tile]]:
        """Cuts it up, and gives each part's first row within it. The parts do not serve ops that
        advance a state, whose rows count their neighbours."""
        for at, rows in pieces(self.rows, most):
            stretch = self.stretch._replace(position=self.stretch.position + at)
            table = self.table + at * ROW_BYTES
            yield at, Tile(self.first + at, rows, table, stretch)
