# Written by `make stub` from engine/csrc/bindings. Do not edit.

import enum
from collections.abc import Sequence

def pack_row(
    *,
    position: int,
    rope_time: int,
    rope_height: int,
    rope_width: int,
    before: int,
    after: int,
    pages: int,
    state: int,
    snapshot: int,
    token: int,
) -> bytes: ...

class Row:
    def __init__(
        self,
        *,
        position: int,
        rope_time: int,
        rope_height: int,
        rope_width: int,
        before: int,
        after: int,
        pages: int,
        state: int,
        snapshot: int,
        token: int,
    ) -> None: ...
    @property
    def position(self) -> int: ...
    @property
    def rope_time(self) -> int: ...
    @property
    def rope_height(self) -> int: ...
    @property
    def rope_width(self) -> int: ...
    @property
    def before(self) -> int: ...
    @property
    def after(self) -> int: ...
    @property
    def pages(self) -> int: ...
    @property
    def state(self) -> int: ...
    @property
    def snapshot(self) -> int: ...
    @property
    def token(self) -> int: ...

ROW_BYTES: int = 80

def read_rows(table: int, count: int) -> list[Row]:
    """Copies rows out of a table in RAM."""

CONV_TAPS: int = 4

DELTA_DIM: int = 128

def pack_attention(
    *,
    rows: int,
    out: int,
    q: int,
    k: int,
    v: int,
    q_norm: int,
    k_norm: int,
    frequencies: int,
    sinks: int,
    count: int,
    heads: int,
    kv_heads: int,
    dim: int,
    window: int,
    rotated: int,
    adjacent: int,
    gated: int,
    kv_format: int,
    page_offset: int,
    ring_pages: int,
    ring_page_bytes: int,
    ring_offset: int,
    staged_ring: int,
    scale: float,
    epsilon: float,
    magnitude: float,
) -> bytes: ...
def pack_convolution(
    *, rows: int, out: int, x: int, taps: int, count: int, channels: int, state_offset: int
) -> bytes: ...
def pack_delta_rule(
    *,
    rows: int,
    out: int,
    qkv: int,
    alpha: int,
    beta: int,
    decay: int,
    bias: int,
    count: int,
    key_heads: int,
    value_heads: int,
    grouped: int,
    state_offset: int,
    epsilon: float,
) -> bytes: ...

LATENT_RANK: int = 512

LATENT_ROTATED: int = 64

LATENT_WIDTH: int = 576

LATENT_PARTIAL: int = 520

LATENT_HEAD_GROUP: int = 4

LATENT_THREADS: int = 256

LATENT_PREFILL_QUERIES: int = 64

LATENT_MOST_SPLITS: int = 64

def pack_latent(
    *,
    rows: int,
    q: int,
    kv: int,
    norm: int,
    frequencies: int,
    count: int,
    heads: int,
    plain_dim: int,
    kv_format: int,
    page_offset: int,
    scale: float,
    epsilon: float,
) -> bytes: ...

PAGE_TOKENS: int = 64

class KvLayout:
    @property
    def id(self) -> int: ...
    @property
    def bytes_per_32(self) -> int: ...
    @property
    def rotated(self) -> bool: ...

def kv_layout(name: str) -> KvLayout:
    """Describes the struct of that name in kv_formats.h."""

GROUP: int = 16

SPAN: int = 256

TEAM: int = 128

SLICE_WARPS: int = 16

WIDE_SLICE_WARPS: int = 12

SLICE_ROWS: int = 16

ROUNDED_GROUP_BYTES: int = 24

GEMM_TILE: int = 128

PREFILL_QUERIES: int = 128

PREFILL_WARP_DIMS: int = 256

DELTA_BLOCK_VALUES: int = 16

DELTA_CHUNK: int = 16

DELTA_PREPARE_THREADS: int = 128

DELTA_SCAN_THREADS: int = 256

DELTA_DIRECTIONS_BYTES: int = 8192

DELTA_MIXING_BYTES: int = 1152

LATENT_STEP_HEADS: int = 24

ENTRY_STEP_HEADS: int = 8

EXPANSION_TILE: int = 128

EXPANDED_QUERIES: int = 128

EXPANDED_PLAIN_DIM: int = 192

EXPANDED_VALUE_DIM: int = 256

MAX_TARGETS: int = 4

MAX_PRODUCTS: int = 32

TARGETS_BYTES: int = 224

PROGRESS_BYTES: int = 1792

def pack_target(
    *, weights: int, bias: int, out: int, format: int, rows: int, slice_rows: int, blocks: int
) -> bytes: ...

class Product:
    def __init__(
        self, *, weights: int, bias: int, out: int, format: int, outputs: int, first: int, end: int
    ) -> None: ...
    @property
    def weights(self) -> int: ...
    @property
    def bias(self) -> int: ...
    @property
    def out(self) -> int: ...
    @property
    def format(self) -> int: ...
    @property
    def outputs(self) -> int: ...
    @property
    def first(self) -> int: ...
    @property
    def end(self) -> int: ...

def pack_products(products: Sequence[Product]) -> bytes: ...
def pack_expert_shapes(
    *,
    hidden: int,
    width: int,
    used: int,
    activation: int,
    gate_format: int,
    up_format: int,
    down_format: int,
) -> bytes: ...

PEAK_LOGITS: int = 256

BLOCK_LOGITS: int = 2048

NEGLIGIBLE: float = 30.0

DRAW_BYTES: int = 64

def edit_fields() -> list[tuple[str, str]]: ...
def pack_draw(
    *,
    forced: int,
    top_k: int,
    seed: int,
    mask: int,
    edits: int,
    edit_count: int,
    temperature: float,
    top_p: float,
    log_min_p: float,
    padding: float,
) -> bytes: ...

MAX_ROWS: int = 8

MAX_USED: int = 16

LINK_BYTES: int = 7424

def mailbox_bytes(hidden: int) -> int: ...

SWIGLU: int = 0

CLAMPED_SWIGLU: int = 1

GEGLU: int = 2

LIMITED_SWIGLU: int = 3

SWIGLU_LIMIT: float = 10.0

LOGIT: int = 0

SIGMOID: int = 1

ROOT_SOFTPLUS: int = 2

def instruction_sets() -> list[str]: ...

class CpuProduct:
    def __init__(
        self, *, weights: int, format: int, rows: int, width: int, bias: int, out: int
    ) -> None: ...

class Cpu:
    def __init__(self, threads: int, instruction_set: str) -> None: ...
    def set_threads(self, threads: int) -> None: ...
    def linear(self, x: int, rows: int, products: Sequence[CpuProduct]) -> None: ...
    def dequantise(self, out: int, weights: int, format: int, rows: int, width: int) -> None: ...
    def norm(
        self, out: int, x: int, weight: int, gate: int, rows: int, width: int, epsilon: float
    ) -> None: ...
    def activate(
        self, out: int, gate: int, up: int, activation: int, rows: int, width: int
    ) -> None: ...
    def soft_cap(self, values: int, limit: float, rows: int, width: int) -> None: ...
    def add(self, total: int, x: int, gate: int, scale: float, rows: int, width: int) -> None: ...
    def route(
        self,
        experts: int,
        weights: int,
        logits: int,
        rows: int,
        count: int,
        used: int,
        score: int,
        choice_bias: int,
        scales: int,
    ) -> None: ...
    def attention(self, packed: bytes, queries: int, groups: int = 0, kept: int = 0) -> None: ...
    def latent_attention(
        self, packed: bytes, to_latent: CpuProduct, from_latent: CpuProduct
    ) -> None: ...
    def convolve(self, packed: bytes) -> None: ...
    def delta_rule(self, packed: bytes) -> None: ...

PATCH_VALUES: int = 768

VISION_HEAD: int = 80

VISION_STORE: int = 0

VISION_ADD: int = 1

VISION_TANH_GELU: int = 2

VISION_EXACT_GELU: int = 3

class CpuVision:
    def __init__(self, cpu: Cpu) -> None: ...
    def matrix(
        self,
        out: int,
        data: int,
        format: int,
        rows: int,
        width: int,
        padded_rows: int,
        padded_width: int,
    ) -> None: ...
    def vector(self, out: int, data: int, format: int, count: int, padded_count: int) -> None: ...
    def patches(self, out: int, rgb: int, columns: int, first: int, count: int) -> None: ...
    def positions(
        self, out: int, table: int, side: int, width: int, rows: int, columns: int
    ) -> None: ...
    def norm(
        self, out: int, x: int, weight: int, bias: int, rows: int, width: int, epsilon: float
    ) -> None: ...
    def multiply(
        self,
        out: int,
        x: int,
        panels: int,
        bias: int,
        rows: int,
        outputs: int,
        width: int,
        ending: int,
    ) -> None: ...
    def store_heads(
        self,
        stored: int,
        patches: int,
        heads: int,
        dim: int,
        qkv: int,
        turns: int,
        columns: int,
        first: int,
        rows: int,
    ) -> None: ...
    def attend(
        self, out: int, stored: int, patches: int, heads: int, dim: int, first: int, rows: int
    ) -> None: ...

def grouped_norm(
    cpu: Cpu,
    out: int,
    x: int,
    weight: int,
    gate: int,
    runs: int,
    weight_rows: int,
    width: int,
    epsilon: float,
) -> None: ...
def scaled_silu(cpu: Cpu, out: int, x: int, scale: float, rows: int, width: int) -> None: ...
def blend_streams(
    cpu: Cpu,
    input: int,
    total: int,
    shares: int,
    normal: int,
    gates: int,
    injections: int,
    rows: int,
    streams: int,
    width: int,
) -> None: ...
def add_to_streams(
    cpu: Cpu, x: int, total: int, shares: int, rows: int, streams: int, width: int
) -> None: ...
def gate_by_match(
    cpu: Cpu, out: int, keys: int, queries: int, value: int, rows: int, streams: int, width: int
) -> None: ...
def add_spaced_convolution(cpu: Cpu, packed: bytes, spacing: int) -> None: ...

INDEX_HEADS: int = 4

INDEX_DIM: int = 128

GROUP_TOKENS: int = 4

PAGE_GROUPS: int = 16

SCORE_TILE_ROWS: int = 16

SCORE_TILE_PAGES: int = 64

SELECT_THREADS: int = 512

SELECTED_PREFILL_ROWS: int = 2

OPEN_GROUP_FLOATS: int = 256

def pack_indexer(
    *,
    rows: int,
    queries: int,
    keys: int,
    q_norm: int,
    k_norm: int,
    frequencies: int,
    count: int,
    rotated: int,
    key_format: int,
    page_offset: int,
    state_offset: int,
    epsilon: float,
    magnitude: float,
) -> bytes: ...
def select_groups(cpu: Cpu, packed: bytes, chosen: int, kept: int) -> None: ...

DELIVERY_HEADER_BYTES: int = 256

class RowTable:
    def __init__(
        self,
        paths: Sequence[bytes],
        cpu: Cpu,
        offset: int,
        row_bytes: int,
        format: int,
        width: int,
        scale: float,
        cached_rows: int,
    ) -> None: ...
    def fetch(self, ids: int, count: int, delivery: int, largest_gap: int) -> None: ...
    def wait(self) -> None: ...
    def decode(self, first: int, count: int, out: int) -> None: ...
    def seconds_until(self, count: int) -> float: ...
    @property
    def arrived(self) -> int: ...
    @property
    def bytes_read(self) -> int: ...

def hash_ngrams(
    out: int,
    ids: Sequence[int],
    multipliers: Sequence[int],
    sizes: Sequence[int],
    offsets: Sequence[int],
    layers: int,
    boundary: int,
    cuts: bool,
) -> None: ...
def row_table_bytes(row_bytes: int, cached_rows: int, batch_rows: int) -> int: ...

MIXED_STREAMS: int = 4

STREAM_WEIGHTS: int = 24

ROW_TOKEN_OFFSET: int = 72

def pack_column_copy(
    *, target: int, source: int, target_pitch: int, source_pitch: int
) -> bytes: ...
def copy_columns(cpu: Cpu, rows: int, columns: int, packed: bytes) -> None: ...
def pack_stream_weighing(
    *, weights: int, scale: int, base: int, width: int, iterations: int, epsilon: float
) -> bytes: ...
def weigh_streams(cpu: Cpu, rows: int, columns: int, packed: bytes) -> None: ...
def pack_stream_sum(
    *, out: int, streams: int, weights: int, width: int, pitch: int, weights_pitch: int
) -> bytes: ...
def sum_streams(cpu: Cpu, rows: int, columns: int, packed: bytes) -> None: ...
def pack_stream_mixing(
    *, streams: int, result: int, weights: int, width: int, pitch: int
) -> bytes: ...
def mix_streams(cpu: Cpu, rows: int, columns: int, packed: bytes) -> None: ...
def pack_token_routing(
    *, logits: int, tokens: int, table: int, experts: int, used: int, pitch: int
) -> bytes: ...
def route_by_token(cpu: Cpu, rows: int, columns: int, packed: bytes) -> None: ...

RUN_ENTRIES: int = 8

MOST_INDEX_HEADS: int = 64

INDEX_HEAD_GROUP: int = 32

ENTRY_SCORE_THREADS: int = 128

ENTRY_SCORE_TILE: int = 512

OPEN_POOLS_FLOATS: int = 6

def pack_entries(
    *,
    width: int,
    ratio: int,
    format: int,
    offset: int,
    ring_pages: int,
    ring_page_bytes: int,
    staged_ring: int,
) -> bytes: ...
def pack_pooling(
    *,
    rows: int,
    out: int,
    values: int,
    gates: int,
    bias: int,
    width: int,
    ratio: int,
    halves: int,
    state_offset: int,
) -> bytes: ...
def pool_tokens(cpu: Cpu, rows: int, columns: int, packed: bytes) -> None: ...
def pack_entry_store(*, rows: int, x: int, frequencies: int) -> bytes: ...
def store_entries(cpu: Cpu, rows: int, columns: int, packed: bytes) -> None: ...
def pack_head_turn(
    *,
    rows: int,
    x: int,
    frequencies: int,
    heads: int,
    width: int,
    runs: int,
    spread: int,
    back: int,
) -> bytes: ...
def turn_heads(cpu: Cpu, rows: int, columns: int, packed: bytes) -> None: ...
def pack_entry_choice(
    *,
    rows: int,
    queries: int,
    weights: int,
    chosen: int,
    runs: int,
    count: int,
    heads: int,
    pitch: int,
    kept: int,
    kept_runs: int,
    rates_runs: int,
) -> bytes: ...
def choose_entries(cpu: Cpu, packed: bytes) -> None: ...
def pack_entry_attention(
    *,
    rows: int,
    q: int,
    sinks: int,
    chosen: int,
    count: int,
    heads: int,
    window: int,
    pitch: int,
    kept: int,
    scale: float,
) -> bytes: ...
def attend_entries(cpu: Cpu, packed: bytes) -> None: ...

SECTOR: int = 4096

SHARD_STRIDE: int = 17592186044416

class ReadError(Exception):
    pass

class Reader:
    def __init__(self, paths: Sequence[bytes], threads: int, try_direct: bool) -> None: ...
    def read(self, ranges: Sequence[tuple[int, int, int]]) -> None:
        """Reads the whole sectors around each (offset, length, buffer)."""

    @property
    def direct(self) -> bool: ...
    @property
    def bytes_read(self) -> int: ...
    @property
    def busy_seconds(self) -> float: ...

def reading_seconds() -> float: ...

class Tier(enum.Enum):
    VRAM = 0

    RAM = 1

ONLY_IN_RAM: int = 2

class Move:
    @property
    def expert(self) -> int: ...
    @property
    def source(self) -> Tier: ...
    @property
    def target(self) -> Tier: ...
    @property
    def source_slot(self) -> int: ...
    @property
    def target_slot(self) -> int: ...

class ExpertCache:
    def __init__(
        self,
        pool_of_layer: Sequence[int],
        slot_bytes: Sequence[int],
        experts_per_layer: int,
        working_slots: int,
    ) -> None: ...
    def slot(self, tier: Tier, expert: int) -> int: ...
    def slot_count(self, tier: Tier) -> int: ...
    def cached_count(self, tier: Tier) -> int: ...
    def next_step(self) -> None: ...
    def touch(self, experts: Sequence[int]) -> None: ...
    def seed(self, recent: Sequence[Sequence[int]]) -> None: ...
    def prefer(self, experts: Sequence[int]) -> None: ...
    def worth_loading(self, most: int) -> list[int]: ...
    def hold(self, expert: int) -> None: ...
    def release(self, expert: int) -> None: ...
    def spare_holds(self, expert: int) -> int: ...
    def admit(self, tier: Tier, expert: int, passed: int = -1) -> int: ...
    def start_moves(self, bytes_up: float, bytes_down: float) -> list[Move]: ...
    def finish_moves(self) -> None: ...
    def resize(self, tier: Tier, pool: int, slots: int) -> list[Move]: ...
    def consistent(self) -> bool: ...

class Split:
    def __init__(self, fixed_share: float) -> None: ...
    def restart(self, fixed_share: float) -> None: ...
    def uploads(self, misses: int) -> int: ...
    def record_bus(self, nbytes: float, seconds: float) -> None: ...
    def record_cpu(self, nbytes: float, seconds: float) -> None: ...
    @property
    def bus_rate(self) -> float: ...
    @property
    def cpu_rate(self) -> float: ...

class Part:
    def __init__(
        self,
        format: int,
        rows: int,
        width: int,
        file_offset: int,
        file_stride: int,
        nbytes: int,
        slot_offset: int,
    ) -> None: ...

class LayerLayout:
    def __init__(self, pool: int, parts: Sequence[Part], activation: int) -> None: ...

class Hits:
    @property
    def vram(self) -> int: ...
    @property
    def ram(self) -> int: ...
    @property
    def disk(self) -> int: ...

class Location:
    @property
    def in_vram(self) -> bool: ...
    @property
    def slot(self) -> int: ...
    @property
    def offsets(self) -> list[int]: ...

class ExpertStore:
    def __init__(
        self,
        reader: Reader,
        layers: Sequence[LayerLayout],
        slot_bytes: Sequence[int],
        experts_per_layer: int,
        working_slots: int,
    ) -> None: ...
    @property
    def cache(self) -> ExpertCache: ...
    @property
    def hits(self) -> Hits: ...
    @property
    def uses(self) -> list[int]: ...
    @property
    def tracing(self) -> bool: ...
    @tracing.setter
    def tracing(self, arg: bool, /) -> None: ...
    def take_journal(self) -> list[int]: ...
    def cached(self, expert: int) -> bool: ...
    def places(self, layer: int) -> bytes: ...
    def acquire(self, experts: Sequence[int]) -> None: ...
    def read_ahead(self, experts: Sequence[int], layer: int, most: int) -> None: ...
    def stop_reading_ahead(self) -> None: ...
    @property
    def held_ahead(self) -> int: ...
    def release(self, experts: Sequence[int]) -> None: ...
    def locate(self, experts: Sequence[int]) -> list[Location]: ...
    def warm(self, most: int) -> int: ...
    def start_moves(
        self, bytes_up: float, bytes_down: float
    ) -> list[tuple[bool, tuple[int, int, int]]]:
        """
        Gives the copies to start, each as (goes to RAM, (target, source, bytes)).
        """

    def grow(self, tier: Tier, pool: int, added: Sequence[tuple[int, int]]) -> None:
        """Adds slots, each as (address, address on the GPU)."""

    def shrink(self, tier: Tier, pool: int, slots: int) -> list[tuple[int, int, int]]:
        """Gives the copies to make at once, each as (target, source, bytes)."""

class Prefetcher:
    def set_router(
        self,
        layer: int,
        weights: int,
        format: int,
        rows: int,
        width: int,
        bias: int,
        score: int,
        choice_bias: int,
    ) -> None: ...
    def set_input_factors(self, layer: int, factors: int) -> None: ...
    @property
    def depth(self) -> int: ...
    @depth.setter
    def depth(self, arg: int, /) -> None: ...
    @property
    def guesses(self) -> int: ...
    @property
    def right(self) -> int: ...
    @property
    def kept_share(self) -> float: ...
    @kept_share.setter
    def kept_share(self, arg: float, /) -> None: ...
    @property
    def wrong_share(self) -> float: ...
    @wrong_share.setter
    def wrong_share(self, arg: float, /) -> None: ...

class ExpertCompute:
    def __init__(self, cpu: Cpu, store: ExpertStore, used: int, required: int) -> None: ...
    def add_experts(
        self,
        layer: int,
        total: int,
        u: int,
        rows: int,
        chosen: int,
        weights: int,
        scale: float,
        decoding: bool,
    ) -> None: ...
    def compute_some(
        self, experts: Sequence[int], u: int, rows: int, chosen: int, out: int
    ) -> int: ...
    @property
    def prefetcher(self) -> Prefetcher: ...
    @property
    def skipped(self) -> int: ...
    @property
    def decode_bytes(self) -> int: ...
    @property
    def decode_seconds(self) -> float: ...

class StallError(Exception):
    pass

class EarlyUploads:
    @property
    def count(self) -> int: ...
    @property
    def right(self) -> int: ...
    @property
    def nbytes(self) -> int: ...

class ExpertService:
    def __init__(
        self,
        cpu: Cpu,
        store: ExpertStore,
        compute: ExpertCompute,
        mailbox: int,
        used: int,
        upload_share: float,
        timeout_seconds: float,
    ) -> None: ...
    def begin(self, rows: int, layers: int, may_upload_early: bool) -> bool: ...
    def await_copy(self) -> tuple[int, int, int] | None:
        """
        The next early upload, once the last has ended. None when the step has.
        """

    def finish(self) -> None: ...
    @property
    def split(self) -> Split: ...
    @property
    def early(self) -> EarlyUploads: ...
    @property
    def uploads(self) -> int: ...
    @property
    def bus_bytes(self) -> int: ...
    @property
    def bus_seconds(self) -> float: ...

def merge_tokens(tokens: bytes, starts: int, merges: int) -> list[int]:
    """`tokens` is int32, and all of them are in the table."""
