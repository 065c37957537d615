"""Where the bytes go. Arithmetic on a model's header; it allocates nothing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

from moe_engine._native import DELTA_CHUNK, PAGE_TOKENS
from moe_engine.arithmetic import ceil_div, round_up
from moe_engine.errors import UserError
from moe_engine.host.cores import auto_threads, leaves_a_cpu
from moe_engine.memory.base import MIB, mebibytes
from moe_engine.memory.scratch import SMALLEST_BLOCK
from moe_engine.models.base import Model
from moe_engine.ops.phase import SHORT_PREFILL_TOKENS, Phase
from moe_engine.ops.tensors import KV_FORMATS
from moe_engine.protocol import EngineSettings
from moe_engine.runner.dry_run import (
    CountingOps,
    CpuCountingOps,
    GpuCountingOps,
    measure_decode,
    measure_prefill,
)
from moe_engine.runner.embedding import CACHED_ROWS
from moe_engine.runner.ngram_rows import ngram_ram_bytes
from moe_engine.runner.prefetch_routers import routers_bytes
from moe_engine.runner.sequences import pages_for, pages_per_block
from moe_engine.runner.spill import NO_SPILL, Spill, choose_spill

LEAST_CONTEXT = 1024
SPILL_CONTEXT = 32_768  # that a spill makes room for
SMALLEST_CHUNK = 64
# Where each chunk of a prompt sweeps the disk, a spill makes room for one of these lengths. It is
# chosen for a coding agent's first prompt, on a laptop.
SPILL_CHUNKS = (512, 1024, 2048, 4096)
AGENT_PROMPT_TOKENS = 16_384
AGENT_DECODE_STEPS = 2048  # for each such amount of prompt
BUS_PER_DISK_RATE = 4
CHECKPOINT_BUFFER_BYTES = 16 * MIB  # that their files are written and read through
GRAPH_BYTES = 28 * MIB
PINNED_BYTES_PER_TABLE_BYTE = 512  # the card maps each 4 KiB page with 8 bytes
SMALL_BUFFERS = 12 * MIB  # the link, a step's inputs, masks
DECODE_TABLE_BYTES = MIB  # the rows' tables, which the CPU keeps in scratch
# The VRAM that stays free: with `auto`, with `auto` beside a display, and under a stated limit.
AUTO_HEADROOM = 256 * MIB
DISPLAY_HEADROOM = 1024 * MIB
LEAST_HEADROOM = 128 * MIB
SHARED_RAM_PART = 8  # where the card shares RAM, the CPU keeps an eighth for checkpoints and misses
PREFETCH_PART = 8  # its routers may take an eighth of the RAM that experts would have
# llguidance keeps 143 MiB for Qwen3.6's 248,320 tokens, and takes 170 MiB while it builds them.
GRAMMAR_BYTES_PER_TOKEN = 720


@dataclass(frozen=True)
class Pacing:
    """How a device cuts its work into pieces. None of it changes a result."""

    largest_chunk: int  # of a prefill, in tokens; they share one sweep through the experts
    tile_rows: int  # a multiple of `cut_tokens`
    on_gpu: bool = False
    attention_splits: int = 0  # of each row at most, when decoding
    disk_factor: int = 1  # chunks may be this much longer where each would sweep the disk

    @property
    def largest_disk_chunk(self) -> int:
        return self.disk_factor * self.largest_chunk


CPU_PACING = Pacing(largest_chunk=1024, tile_rows=128)
GPU_PACING = Pacing(
    largest_chunk=16_384, tile_rows=2048, on_gpu=True, attention_splits=128, disk_factor=2
)


@dataclass(frozen=True)
class Budget:
    """A limit, and the part of it that is taken before the model is loaded."""

    limit: int
    runtime: int
    shares_ram: bool = False  # of a card: its limit and RAM's are one sum, which the plan divides


@dataclass(frozen=True)
class MemoryPlan:
    context: int
    embedding_rows: int  # that RAM holds; 0 where the output matrix is the table
    notes: tuple[str, ...]
    ram: Budget
    vram: Budget | None
    ram_needs: dict[str, int]  # the least, by purpose
    vram_needs: dict[str, int]
    spill: Spill = NO_SPILL
    lacking_vram: int = 0  # with which a start would keep this context, and spill nothing


class DoesNotFit(UserError):
    def __init__(
        self, key: str, limit: int, needs: dict[str, int], remedy: str = "choose a smaller model"
    ) -> None:
        parts = ", ".join(f"{name} {mebibytes(size)}" for name, size in needs.items() if size)
        least = round_up(sum(needs.values()) + 8 * MIB, 32 * MIB) // MIB
        super().__init__(
            f"{key} allows {mebibytes(limit)}, and this model needs "
            f"{mebibytes(sum(needs.values()))} ({parts}); "
            f"set {key} to {least}MiB or more, or {remedy}"
        )
        self.key = key
        self.least_bytes = least * MIB


def vram_headroom(asked: int | None, drives_display: bool) -> int:
    """The VRAM that is kept free for other programs, under this `limits.vram`."""
    if asked:
        return LEAST_HEADROOM
    return DISPLAY_HEADROOM if drives_display else AUTO_HEADROOM


def vram_limit(asked: int | None, usable: int, drives_display: bool) -> int:
    """`limits.vram` as a figure. `usable` is the VRAM that other programs do not hold."""
    return min(asked or usable - vram_headroom(None, drives_display), usable)


def driver_headroom(model: Model, ram_limit: int) -> int:
    """The VRAM that the driver takes later on its own: for graphs, and to map pinned RAM."""
    pinned = min(ram_limit, model.experts.nbytes + model.embedding.nbytes + ram_limit // 6)
    return GRAPH_BYTES + round_up(pinned // PINNED_BYTES_PER_TABLE_BYTE, 2 * MIB)


def grammar_bytes(model: Model) -> int:
    """The RAM of constrained decoding. Experts have it until a request first brings a grammar."""
    return model.vocab * GRAMMAR_BYTES_PER_TOKEN


def prompts_ram(model: Model, settings: EngineSettings, context: int, ram_limit: int) -> int:
    """`cache.prompts_ram` as a figure. Experts have whatever part of it is not in use."""
    if settings.prompts_ram is not None:
        return settings.prompts_ram
    page_bytes = model.page_bytes(KV_FORMATS[settings.kv_type])
    longest = pages_for(context) * page_bytes + 3 * model.state_bytes
    return max(ram_limit // 12, min(longest, ram_limit // 6))


@lru_cache(maxsize=4)
def decode_scratch_bytes(model: Model, pacing: Pacing) -> int:
    """The block of scratch that stays, and that every decode step fits."""
    return measure_decode(model, counting_ops(model, pacing)) + DECODE_TABLE_BYTES


@lru_cache(maxsize=64)  # the scheduler asks for the same few lengths between decode steps
def chunk_scratch_bytes(model: Model, pacing: Pacing, tokens: int) -> int:
    """The most scratch that a prefill chunk of this many tokens borrows."""
    runs = [(Phase.PREFILL, tokens)]
    if pacing.on_gpu:
        runs.append((Phase.SHORT_PREFILL, min(tokens, SHORT_PREFILL_TOKENS)))
    most = 0
    for phase, rows in runs:
        # A tensor goes in the first block that has room, so what the decode block takes in can
        # raise the total as well as lower it. Both cases count, since a real chunk's page table
        # is shorter than the dry run's, and the CPU rounds its blocks more finely.
        for decode_bytes in (0, decode_scratch_bytes(model, pacing)):
            ops = counting_ops(model, pacing, decode_bytes)
            use = measure_prefill(model, ops, phase, rows, pacing.tile_rows)
            most = max(most, use.blocks, use.peak + SMALLEST_BLOCK)
    return most


def counting_ops(model: Model, pacing: Pacing, decode_bytes: int = 0) -> CountingOps:
    if pacing.on_gpu:
        return GpuCountingOps(model.experts, decode_bytes, pacing.attention_splits)
    return CpuCountingOps(model.experts, decode_bytes)


def cut_tokens(model: Model, pacing: Pacing) -> int:
    """A prefill keeps its bits if it is cut at multiples of this many tokens from its start."""
    return DELTA_CHUNK if pacing.on_gpu and model.has_delta_net else 1


def even_chunk(left: int, largest: int, cut: int) -> int:
    """The length of the next chunk, such that `left` tokens take the fewest, of about equal length.
    All but the last are multiples of `cut`."""
    if left <= largest:
        return left
    even = ceil_div(left, ceil_div(left, largest))
    return (even + cut // 2) // cut * cut


def fitting_chunk(
    model: Model, pacing: Pacing, room: int, left: int, largest: int | None = None
) -> int:
    """The length of the next prefill chunk, when `left` tokens remain and scratch may take `room`
    bytes. The chunks are about equally long."""

    def fits(tokens: int) -> bool:
        return chunk_scratch_bytes(model, pacing, tokens) <= room

    def even(most: int) -> int:
        return even_chunk(left, most, cut_tokens(model, pacing))

    def allows(most: int) -> bool:
        # Fewer tokens can fill the blocks less well, and so take more.
        return fits(min(most, left)) and fits(even(most))

    most = largest = largest or pacing.largest_chunk
    while most > SMALLEST_CHUNK and not allows(most):
        most //= 2
    if most < largest:  # a length between the last two may save a sweep through the experts
        for longer in (most * quarters // 4 for quarters in (7, 6, 5)):
            if ceil_div(left, longer) < ceil_div(left, most) and allows(longer):
                return even(longer)
    return even(most)


def make_plan(
    model: Model,
    settings: EngineSettings,
    ram: Budget,
    vram: Budget | None,
    loaded: MemoryPlan | None = None,
) -> MemoryPlan:
    """Fits the model into the limits, shortening the context if it must, or raises DoesNotFit.
    Where even the shortest would not fit a card, part of the trunk stays in RAM. It also does
    where prompts would otherwise sweep the disk in short chunks.

    Experts get what is left over, so the plan lists only their minimum. `loaded` is the plan
    of an engine that already runs, whose embedding rows, routers and spill cannot change.
    """
    pacing = GPU_PACING if vram else CPU_PACING
    page_bytes = model.page_bytes(KV_FORMATS[settings.kv_type])
    block_pages = pages_per_block(page_bytes)
    block_tokens = block_pages * PAGE_TOKENS
    block_bytes = round_up(block_pages * page_bytes, 2 * MIB)
    asked = min(settings.context, model.trained_context)

    def kv_bytes(tokens: int) -> int:
        return ceil_div(tokens, block_tokens) * block_bytes

    rows = 0 if model.tied and not vram else min(CACHED_ROWS, model.vocab)
    rows = loaded.embedding_rows if loaded else rows
    in_ram = {
        "runtime": ram.runtime + (CHECKPOINT_BUFFER_BYTES if settings.checkpoint_dir else 0),
        "grammars": grammar_bytes(model),
        "experts": model.experts.least_ram_bytes,
        "embeddings": rows * model.embedding.row_bytes,
    }
    if model.ngram_table:
        in_ram["n-grams"] = ngram_ram_bytes(model.ngram_table, pacing.largest_disk_chunk)
    if loaded and "prefetch" in loaded.ram_needs:
        in_ram["prefetch"] = loaded.ram_needs["prefetch"]
    on_device = {
        "trunk": round_up(model.weights.nbytes, 2 * MIB),
        "state": round_up(model.state_bytes, 2 * MIB),
        "drafts": (model.draft_tokens or 0) * round_up(model.draft_state_bytes, 2 * MIB),
        "scratch": decode_scratch_bytes(model, pacing)
        + chunk_scratch_bytes(model, pacing, SMALLEST_CHUNK),
        "context": kv_bytes(min(asked, LEAST_CONTEXT)),
    }
    notes = []
    spill = NO_SPILL
    needed = lacking = 0  # more VRAM: for the whole trunk to fit, and for a start to spill none
    if vram:
        in_vram = {"CUDA": vram.runtime} | on_device
        key = "limits.vram"
        if vram.shares_ram:
            whole = ram.limit + vram.limit
            both = _spare("limits.ram", whole, in_ram | in_vram)
            most = sum(in_vram.values()) + both - both // SHARED_RAM_PART
            key = key if (settings.vram_limit or most) < most else "limits.ram"
            vram = replace(vram, limit=min(settings.vram_limit or most, most))
            ram = replace(ram, limit=whole - vram.limit)
            notes.append(
                f"the card shares the machine's RAM, so limits.ram ({mebibytes(whole)}) "
                f"includes the card's {mebibytes(vram.limit)}"
            )
        else:
            needed = lacking = sum(in_vram.values()) - vram.limit
            before_context = needed - in_vram["context"]
            if (on_disk := model.experts.nbytes - ram.limit) > 0:
                lacking = before_context + kv_bytes(min(asked, AGENT_PROMPT_TOKENS))
                lacking += _scratch_worth_a_spill(model, on_disk)
            wanted = max(lacking, before_context + kv_bytes(min(asked, SPILL_CONTEXT)))
            if loaded:
                spill = loaded.spill
            elif lacking > 0:
                spill = choose_spill(model, needed, wanted, ram.limit - sum(in_ram.values()))
        if spill.matrices:
            in_vram["trunk"] = spill.vram_bytes(model)
            in_ram["trunk"] = spill.ram_bytes
        spare = _spare("limits.vram", vram.limit, in_vram)
        spare_ram = _spare("limits.ram", ram.limit, in_ram)
    else:
        in_vram = {}
        in_ram = in_ram | on_device
        key = "limits.ram"
        spare = _spare("limits.ram", ram.limit, in_ram)
        spare_ram = spare

    context = min(asked, (spare + on_device["context"]) // block_bytes * block_tokens)

    def lacking_for(tokens: int) -> int:
        for_context = needed + kv_bytes(tokens) - on_device["context"]
        return max(0, lacking, for_context) if spill.matrices else 0

    if spill.matrices:
        notes.append(_spill_note(spill, lacking_for(context)))
    if context < asked:
        more = kv_bytes(asked) - on_device["context"] - spare
        if vram and key == "limits.ram":  # the card gets only its part of a raise
            more = ceil_div(more * SHARED_RAM_PART, SHARED_RAM_PART - 1)
        if spill.matrices and not loaded:  # a start would give a raise to the trunk first
            more = lacking_for(asked)
        notes.append(
            f"the context is {context:,} tokens instead of {asked:,}; for all of it, "
            f"raise {key} by {mebibytes(round_up(more, MIB))}"
        )
    everything = model.experts.nbytes + model.embedding.nbytes + (0 if vram else kv_bytes(context))
    if rows and not loaded and spare_ram >= everything:
        rows = model.vocab
        in_ram["embeddings"] = model.embedding.nbytes
    has_misses = spare_ram < everything or _leaves_some_out(model, settings.experts_ram)
    if vram and not vram.shares_ram:
        has_misses |= _leaves_some_out(model, spare, settings.experts_vram)
    # Reading a guess takes CPU time, which cost the CPU back end 4% where it had none to spare.
    may_prefetch = vram or leaves_a_cpu(settings.threads or auto_threads(on_gpu=False))
    if may_prefetch and has_misses and not loaded:
        beyond_context = spare_ram - (0 if vram else kv_bytes(asked) - on_device["context"])
        if 0 < (routers := routers_bytes(model)) <= min(spare_ram // PREFETCH_PART, beyond_context):
            in_ram["prefetch"] = routers
    return MemoryPlan(
        context, rows, tuple(notes), ram, vram, in_ram, in_vram, spill, lacking_for(context)
    )


def _leaves_some_out(model: Model, *limits: int | None) -> bool:
    """Whether any of these limits on a tier is too low for all the experts."""
    return any(limit is not None and limit < model.experts.nbytes for limit in limits)


def _scratch_worth_a_spill(model: Model, on_disk: int) -> int:
    """Beyond the smallest chunk's. More saves sweeps of the disk, but what is spilled for it
    crosses the bus at every decode step."""

    def scratch(tokens: int) -> int:
        return chunk_scratch_bytes(model, GPU_PACING, tokens)

    def cost(tokens: int) -> int:
        swept = AGENT_PROMPT_TOKENS // tokens * on_disk
        return BUS_PER_DISK_RATE * swept + AGENT_DECODE_STEPS * scratch(tokens)

    return scratch(min(SPILL_CHUNKS, key=cost)) - scratch(SMALLEST_CHUNK)


def _spill_note(spill: Spill, lacking: int) -> str:
    remedy = "restart the engine to move them to the card"
    if lacking:
        remedy = (
            f"to avoid that, start with {mebibytes(round_up(lacking, MIB))} more in limits.vram, "
            "or choose a smaller file"
        )
    return (
        f"{mebibytes(spill.ram_bytes)} of the trunk are in RAM, and slow decoding by crossing PCIe "
        f"at each step; {remedy}"
    )


def _spare(key: str, limit: int, needs: dict[str, int]) -> int:
    if sum(needs.values()) > limit:
        raise DoesNotFit(key, limit, needs)
    return limit - sum(needs.values())
