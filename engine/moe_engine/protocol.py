"""The messages between the gateway and the engine worker, and their framing.

The gateway starts `python -m moe_engine.worker FD` with one end of a stream socket pair and sends
`Load`. The worker begins with its `greeting`, and answers with `Loading`s, then `Ready` or `Fatal`.
Each `Generate` then gets `Progress`es, `Token`s and exactly one `Finished`. Meanwhile the worker
may ask for an image with `WantPixels`, and gets `Pixels` or a `Cancel`. When the socket closes, the
worker saves its checkpoints and exits.
"""

from __future__ import annotations

import struct
import zlib
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, Literal, TypeVar

import msgspec

from moe_engine.host.file_stamp import FileStamp

Device = Literal["auto", "cpu", "cuda"]
KvType = Literal["q8_0", "f16", "f32", "q4_0", "fp4", "tq3"]
Storage = Literal["auto", "direct", "kvikio"]
UpstreamApi = Literal["auto", "vllm", "sglang", "llamacpp"]
FinishReason = Literal["eos", "stop_string", "length", "cancelled", "error"]

MAX_RUNNING = 4  # requests in one decode step, and how many start without having waited
MAX_TOP_LOGPROBS = 20
MAX_IMAGE_TOKENS = 4096  # of one image
MAX_DRAFTS = 7  # with the token before them, they fill a decode step


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """A part of a message."""


class WireMessage(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """A command or an event. It travels with its class's name as its tag."""


class Upstream(Record, frozen=True, kw_only=True):
    """Another serving engine, for the gateway's relay to use."""

    url: str
    api: UpstreamApi = "auto"
    api_key: str = ""
    model: str = ""  # needed only if it serves several
    timeout: float = 0  # seconds of silence; 0 is unlimited


class EngineSettings(Record, frozen=True, kw_only=True):
    """Sizes are in bytes. None stands for `auto`."""

    model_path: str
    model_stamps: list[FileStamp] = []  # of its files as the gateway read them; empty takes any
    projector_path: str | None = None  # of the image encoder's file
    cache_dir: str | None = None  # for compiled kernels; None keeps nothing on disk
    checkpoint_dir: str | None = None  # None keeps them in memory only
    device: Device = "auto"
    sandbox: bool = True
    ram_limit: int | None = None
    vram_limit: int | None = None
    gateway_ram: int = 0  # the part of `ram_limit` that the gateway's own process needs
    experts_ram: int | None = None
    experts_vram: int | None = None
    suite: list[tuple[int, int]] = []  # layer and expert, the best first
    learned_dir: str | None = None  # for the suite learned from use; None learns nothing
    prompts_ram: int | None = None
    prompts_disk: int | None = None
    context: int = 65_536
    kv_type: KvType = "q8_0"
    experts_used: int | None = None  # for each token; None is the model's own number
    experts_required: int | None = None  # of a token's best; the rest are skipped if on disk
    draft_tokens: int | None = 0  # the most in a step; None is as many as spare memory allows
    storage: Storage = "auto"
    threads: int | None = None
    read_threads: int | None = None
    upload_share: float | None = None  # of experts missed in VRAM; None follows measured rates
    bus_limit: float | None = None  # bytes a second; imitates a slower link, for benchmarks
    multiprocessor_limit: int | None = None  # imitates a smaller card, for benchmarks
    prefetch_limit: float | None = None  # imitates a trained model's guesses on a stand-in
    upstream: Upstream | None = None


class Sampling(Record, frozen=True, kw_only=True):
    """Applied in this order: bias and penalties, top_k, top_p, min_p, temperature."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # over the generated tokens
    frequency_penalty: float = 0.0  # over the generated tokens
    repeat_penalty: float = 1.0  # over the last `repeat_last_n` tokens, the prompt's included
    repeat_last_n: int = 64
    logit_bias: dict[int, float] = {}
    seed: int | None = None


class ReasoningSpec(Record, frozen=True, kw_only=True):
    """How to tell a reply's reasoning, which has a budget and which no grammar applies to."""

    open: bool  # the prompt ends inside it
    start_token: int | None = None  # opens it, as the reply's first token
    start_text: str = ""  # or the reply's first text does, which a grammar must allow
    end_text: str
    budget: int | None = None  # tokens
    closing: list[int] = []  # forced once the budget is spent; they spell `end_text`
    call_starts: list[str] = []  # models also call tools without ending their reasoning
    call_end: str = ""


class Owner(Record, frozen=True, kw_only=True):
    """Whose request it is. Only `scope` limits which checkpoints it may resume from."""

    scope: str = ""  # stands for the API key
    session: str = ""
    parent: str = ""  # a session whose latest checkpoint this request must not evict
    side: bool = False  # a title or a summary, which no request is likely to continue
    # A keystroke in an editor. It has a scope of its own, and takes only memory that costs no other
    # checkpoint its place. Its own checkpoints go first, and are never written.
    disposable: bool = False


class PromptImage(Record, frozen=True, kw_only=True):
    """An image that takes the place of `rows * columns` of a prompt's tokens."""

    start: int
    rows: int
    columns: int
    digest: bytes  # of its pixels, as resized


class Load(WireMessage, frozen=True, kw_only=True):
    settings: EngineSettings
    gpu_failure: str = ""  # an earlier worker's; if there is one, this worker takes the CPU


class Generate(WireMessage, frozen=True, kw_only=True):
    id: int
    prompt: Sequence[int]  # a list on the wire; held as an array, which takes a tenth of the RAM
    max_tokens: int  # 0 only prefills the prompt
    sampling: Sampling = Sampling()
    stop_strings: list[str] = []
    stop_tokens: list[int] = []  # each ends the reply as a "stop_string", and is not shown
    ignore_eos: bool = False  # end tokens cannot be sampled
    forced: list[int] = []  # the reply begins with these, as if they had been sampled
    grammar: str | None = None  # llguidance's Lark; the reply ends, as "eos", when it is complete
    reasoning: ReasoningSpec | None = None
    top_logprobs: int | None = None  # None: no log-probabilities; 0: only the chosen token's
    score_prompt: bool = False  # also report the log-probabilities of prompt[1:]
    cached: bool = True  # False leaves no checkpoint; its owner then has a scope of its own
    snapshots: list[int] = []  # prefix lengths from which later requests are likely to resume
    preamble: int = 0  # the length of the system prompt and tools, which others may share
    owner: Owner = Owner()
    images: list[PromptImage] = []  # in order; the prompt's last token is no image's


class ExpectImage(WireMessage, frozen=True, kw_only=True):
    """The gateway has begun to decode an image, which the worker will probably have to encode."""


class WantPixels(WireMessage, frozen=True, kw_only=True):
    id: int
    index: int  # in the request's `images`


class Pixels(WireMessage, frozen=True, kw_only=True):
    id: int
    index: int
    rgb: bytes  # [y, x, channel], with 32 pixels for each row and column of tokens


class Cancel(WireMessage, frozen=True, kw_only=True):
    id: int


class GetStats(WireMessage, frozen=True, kw_only=True):
    pass


class GetHoldings(WireMessage, frozen=True, kw_only=True):
    id: int


class Drop(WireMessage, frozen=True, kw_only=True):
    """Cancels a session's requests and erases its checkpoints. `Holdings` says that it is done."""

    id: int
    session: str | None  # None stands for all


class Configure(WireMessage, frozen=True, kw_only=True):
    """Changes limits, caches, the suite, threads and the bus's settings. A new `ram_limit` must be
    a figure. `Configured` comes once the memory has been returned."""

    id: int
    settings: EngineSettings
    caps: list[str] = []  # the shares that need not fit, as at a start


class SetAside(WireMessage, frozen=True, kw_only=True):
    """Has the worker leave this much of `ram_limit` to the gateway's decoder of images, in place
    of what it left before. `Configured` comes once the memory is free, or with a refusal."""

    id: int
    nbytes: int


class Configured(WireMessage, frozen=True, kw_only=True):
    id: int
    context: int
    notes: list[str] = []
    refusal: str = ""  # why nothing has changed


class Trace(WireMessage, frozen=True, kw_only=True):
    """Starts, continues or stops the recording of routing. `RoutingTrace` has what is new."""

    id: int
    on: bool


class ExpertShape(Record, frozen=True, kw_only=True):
    """An expert's id is layer * per_layer + its index."""

    per_layer: int
    expert_bytes: list[int]  # by layer, in the file
    slot_bytes: list[int]  # by layer, in a cache
    working_slots: int


class Step(WireMessage, frozen=True, kw_only=True):
    experts: list[int]  # ids, ascending


class Sweep(WireMessage, frozen=True, kw_only=True):
    """One layer of a prefill step."""

    layer: int
    counts: list[int]  # tokens, for each of the layer's experts
    recent: list[list[int]]  # the ids that the last tokens chose, the latest first


class RoutingTrace(WireMessage, frozen=True, kw_only=True):
    id: int
    shape: ExpertShape
    records: list[Step | Sweep] = []


class Loading(WireMessage, frozen=True, kw_only=True):
    stage: str
    fraction: float
    release: str = ""  # only in the greeting


class Ready(WireMessage, frozen=True, kw_only=True):
    device: str  # "cpu", or the GPU's name
    context: int  # lower than asked where the model or the memory limits require it
    notes: list[str]  # lines for the log, such as why a GPU goes unused
    confinement: list[str] = []  # those of "landlock" and "seccomp" that are in force
    # After a fall-back to the CPU, or to a trunk partly in RAM, whose cause may pass: a new worker
    # is worth trying once CUDA starts with this many bytes free.
    awaited_vram: int | None = None


class Fatal(WireMessage, frozen=True, kw_only=True):
    """The worker's last message. Requests in flight get no `Finished`."""

    message: str
    gpu_fault: bool = False


class Outdated(WireMessage, frozen=True, kw_only=True):
    """Asks for a fresh worker once no request is in flight. This one goes on serving."""

    reason: str


class Logprobs(Record, frozen=True, kw_only=True):
    """From the model's own distribution, before any sampling setting."""

    chosen: float
    top: list[tuple[int, float]]


class Progress(WireMessage, frozen=True, kw_only=True):
    id: int
    cached_tokens: int
    done_tokens: int  # the cached ones included
    scores: list[Logprobs] = []  # with `score_prompt`: of the next prompt tokens, in order


class Token(WireMessage, frozen=True, kw_only=True):
    """Every generated token is sent, an end token and those that spell a stop string too."""

    id: int
    token: int
    logprobs: Logprobs | None = None


class Finished(WireMessage, frozen=True, kw_only=True):
    id: int
    reason: FinishReason
    detail: str = ""  # the stop string, or the error's message
    refused: bool = False  # the error is the request's own, so trying again would not help
    cached_tokens: int = 0
    prompt_seconds: float = 0.0  # from leaving the queue to the first token
    decode_seconds: float = 0.0  # from the first token to the last


class ExpertStats(Record, frozen=True, kw_only=True):
    """Counters run from the worker's start. Hits count the experts that decoding selected."""

    total: int = 0
    vram_slots: int = 0
    ram_slots: int = 0
    in_vram: int = 0
    in_ram: int = 0  # some of these may be in VRAM too
    vram_hits: int = 0
    ram_hits: int = 0
    disk_hits: int = 0
    skipped: int = 0  # under `experts_required`; they are no hits
    uploads: int = 0  # RAM hits that the GPU fetched; the CPU computed the other misses
    promotions: int = 0  # experts that moved to VRAM in the background
    disk_bytes: int = 0
    disk_seconds: float = 0.0  # with at least one read in flight
    bus_bytes: int = 0  # uploads that decoding waited for
    bus_seconds: float = 0.0
    cpu_bytes: int = 0  # weights that CPU threads went through while decoding
    cpu_seconds: float = 0.0


class PromptStats(Record, frozen=True, kw_only=True):
    """The memory figures leave out what running requests read."""

    checkpoints: int = 0
    vram_bytes: int = 0
    ram_bytes: int = 0
    ram_budget: int = 0
    disk_bytes: int = 0
    disk_budget: int = 0
    written_bytes: int = 0
    read_bytes: int = 0
    parkings: int = 0  # preemptions: times that a request gave up its memory to others


class DraftStats(Record, frozen=True, kw_only=True):
    tokens: int  # the most in a step
    paying: bool  # False while steps without drafts are faster, or drafts find no memory
    drafted: int
    accepted: int


class Holding(Record, frozen=True, kw_only=True):
    """A session's checkpoints. Its bytes include pages that other sessions share."""

    tokens: int  # of its latest checkpoint
    tier: str  # the slowest that it needs: "vram", "ram" or "disk"
    saved_tokens: int  # those of them that would survive a crash
    checkpoints: int
    vram_bytes: int
    ram_bytes: int
    disk_bytes: int
    scope: str = ""
    parent: str = ""  # of a subagent's session


class Holdings(WireMessage, frozen=True, kw_only=True):
    id: int  # of the `GetHoldings` or the `Drop`
    sessions: dict[str, Holding] = {}


class Stats(WireMessage, frozen=True, kw_only=True):
    running: int = 0
    queued: int = 0
    warming: bool = False  # free expert slots are still being filled
    decode_steps: int = 0  # an accepted draft counts as one more
    decode_rows: int = 0  # the requests in those steps
    decode_seconds: float = 0.0
    decode_disk_seconds: float = 0.0  # of those, with an expert's read in flight
    reading_seconds: float = 0.0  # with any read of the model in flight, the n-grams' included
    decode_reading_seconds: float = 0.0  # of those, in decode steps
    expert_map: list[bytes] = []  # a layer each, a byte an expert: bit 0 is VRAM, bit 1 RAM
    experts: ExpertStats = ExpertStats()
    prompts: PromptStats = PromptStats()
    drafts: DraftStats | None = None
    ram_limit: int = 0
    vram_limit: int = 0
    ram_use: dict[str, int] = {}  # bytes by purpose
    vram_use: dict[str, int] = {}
    given_back: int = 0  # bytes of the expert cache, while the system is short of RAM
    vram_withheld: int = 0  # bytes of `vram_limit`, while other programs need the card
    unpinned: int = 0  # bytes of RAM that the driver has refused to pin
    shares_ram: bool = False  # `limits.ram` is then the sum of the two limits


Command = (
    Load
    | Configure
    | SetAside
    | Trace
    | Generate
    | ExpectImage
    | Pixels
    | Cancel
    | GetStats
    | GetHoldings
    | Drop
)
Event = (
    Loading
    | Ready
    | Outdated
    | Fatal
    | Configured
    | RoutingTrace
    | WantPixels
    | Progress
    | Token
    | Finished
    | Stats
    | Holdings
)
Send = Callable[[Event], None]

_LENGTH = struct.Struct("<I")
M = TypeVar("M")


def installed_release() -> str:
    """Names the release that is on disk now: its version, and a checksum of this file, which
    tells apart two builds of one version whose messages differ."""
    from importlib import metadata  # slow to import, and few commands need it

    return f"{metadata.version('moe-gateway')}+{zlib.crc32(Path(__file__).read_bytes()):08x}"


def greeting() -> Loading:
    """A worker's first message. Every release must be able to decode it, so its shape is fixed."""
    return Loading(stage="starting", fraction=0.0, release=installed_release())


def encode(message: WireMessage) -> bytes:
    body = msgspec.msgpack.encode(message, enc_hook=array.tolist)
    return _LENGTH.pack(len(body)) + body


class Decoder(Generic[M]):
    """Turns a byte stream back into messages; `kinds` is `Command` or `Event`."""

    def __init__(self, kinds: object) -> None:
        self._decoder = msgspec.msgpack.Decoder(kinds)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[M]:
        self._buffer += data
        messages: list[M] = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(self._decoder.decode(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages
