"""A memory plan for stated hardware, with the experts filled in."""

from dataclasses import dataclass

import msgspec

from moe_engine._native import PAGE_TOKENS
from moe_engine.arithmetic import ceil_div, round_up
from moe_engine.backends.cuda.card_traits import speed_notes
from moe_engine.backends.cuda.probe import GpuUnusable
from moe_engine.backends.device_choice import RAM_HEADROOM, GpuBudgets, plan_start
from moe_engine.memory.base import MIB, mebibytes
from moe_engine.model_file import gds
from moe_engine.models.base import Model
from moe_engine.ops.tensors import KV_FORMATS
from moe_engine.planning.hardware import Hardware
from moe_engine.protocol import EngineSettings
from moe_engine.runner.draft_memory import most_drafts
from moe_engine.runner.memory_plan import (
    CPU_PACING,
    GPU_PACING,
    Budget,
    MemoryPlan,
    chunk_scratch_bytes,
    decode_scratch_bytes,
    fitting_chunk,
    prompts_ram,
)

CONVERSATION_TOKENS = 8192  # as in `moe-ctl bench`
# The daemon measures its two processes. These are their sizes with 4,096 and 248,320 tokens.
PROCESS_BYTES = 116 * MIB
PROCESS_BYTES_PER_TOKEN = 330
CUDA_RAM_BYTES = 300 * MIB  # the driver's libraries
KVIKIO_RAM_BYTES = 6 * MIB  # its library; the bounce buffers come out of RAM_HEADROOM


@dataclass(frozen=True)
class Placement:
    """Bytes by purpose, while one conversation of `tokens` is being answered."""

    model: Model  # as it would be loaded
    plan: MemoryPlan
    notes: tuple[str, ...]
    tokens: int
    vram: dict[str, int]  # empty on the CPU
    ram: dict[str, int]
    disk: dict[str, int]  # what is read from the model's file when it is needed
    lent: dict[str, int]  # the most that experts give up, while something else needs it
    chunks: int  # that prefill a prompt of `tokens`
    kv_bytes_per_token: float
    most_drafts: int  # in a step
    reads_ahead: bool  # a prompt's experts, from the disk


def place(
    model: Model, settings: EngineSettings, hardware: Hardware, gateway_headroom: int
) -> Placement:
    """Plans the start as the loader would, and gives the experts what is left. Raises UserError
    if the model would not start."""
    model.experts.numbering.suite_ids(settings.suite)
    if settings.device == "auto" and not hardware.card and not hardware.no_card:
        settings = msgspec.structs.replace(settings, device="cpu")  # which then needs no note
    devices = _EstimatedDevices(model, settings, hardware, gateway_headroom)
    start = plan_start(model, settings, devices)
    model = start.model
    plan = start.memory
    per_token = model.page_bytes(KV_FORMATS[settings.kv_type]) / PAGE_TOKENS
    tokens = min(CONVERSATION_TOKENS, plan.context)
    pacing = GPU_PACING if plan.vram else CPU_PACING
    ram = dict(plan.ram_needs)
    vram = dict(plan.vram_needs)
    device = vram if plan.vram else ram
    device["scratch"] = decode_scratch_bytes(model, pacing)
    device["context"] = round_up(int(tokens * per_token), MIB)
    grammars = ram.pop("grammars")
    least = ram.pop("experts")

    def experts(limit: int, others: dict[str, int], cap: int | None) -> int:
        room = min(limit - sum(others.values()), model.experts.nbytes)
        return max(0, room if cap is None else min(room, cap))

    room = (plan.vram or plan.ram).limit - sum(device.values()) - (0 if plan.vram else least)
    ram["experts"] = max(least, experts(plan.ram.limit, ram, settings.experts_ram))
    if plan.vram:
        vram["experts"] = experts(plan.vram.limit, vram, settings.experts_vram)
    disk = {
        "embeddings": model.embedding.nbytes - ram["embeddings"] if plan.embedding_rows else 0,
        "experts": max(0, model.experts.nbytes - ram["experts"] - vram.get("experts", 0)),
    }
    if model.ngram_table:
        disk["n-grams"] = model.ngram_table.rows.nbytes
    chunk_tokens = fitting_chunk(model, pacing, room, tokens)
    lent = {
        "context": int((plan.context - tokens) * per_token),
        "prompt scratch": chunk_scratch_bytes(model, pacing, chunk_tokens),
        "checkpoints": prompts_ram(model, settings, plan.context, plan.ram.limit),
        "grammars": grammars,
    }
    chunks = ceil_div(tokens, chunk_tokens)
    notes = start.notes
    pinnable = hardware.pinnable_bytes
    if plan.vram and pinnable is not None and pinnable < ram["experts"]:
        notes += (
            f"the driver pins only about {mebibytes(pinnable)} of RAM, and experts in the rest "
            "cross PCIe more slowly than these speeds assume",
        )
    drafts = most_drafts(model, room, round_up(model.draft_state_bytes, 2 * MIB))
    if model.draft_tokens is None:
        lent["drafts"] = drafts * model.draft_state_bytes
    reads_ahead = not (plan.vram and gds.wanted(settings))
    return Placement(
        model, plan, notes, tokens, vram, ram, disk, lent, chunks, per_token, drafts, reads_ahead
    )


@dataclass
class _EstimatedDevices:
    """The budgets that the loader would measure on `hardware`."""

    model: Model
    settings: EngineSettings
    hardware: Hardware
    gateway_headroom: int
    cpu_remedy = "set engine.device to cpu"

    def glance_at_gpu(self, model: Model) -> GpuBudgets:
        return self.open_gpu(model)

    def open_gpu(self, model: Model) -> GpuBudgets:
        hardware = self.hardware
        if not hardware.card:
            raise GpuUnusable(hardware.no_card or "--vram is 0; state a card's size")
        runtime = self.cpu_budget().runtime + CUDA_RAM_BYTES
        notes = [*speed_notes(hardware.card_name), *hardware.card_notes]
        if gds.wanted(self.settings):
            runtime += KVIKIO_RAM_BYTES
            notes.append(
                "storage: planned with kvikio, which reads a prompt's uncached experts into VRAM"
            )
        return GpuBudgets(
            ram=Budget(hardware.ram_limit, runtime),
            vram=hardware.card.budget(model, self.settings, hardware.ram_limit),
            notes=(*notes, *hardware.card.notes(self.settings)),
        )

    def check_gpu_is_faster(self) -> None:
        """A forecast takes the card to be the faster, since its rates may be only assumed."""

    def close_gpu(self) -> None:
        """A forecast holds none open."""

    def cpu_budget(self) -> Budget:
        processes = PROCESS_BYTES + PROCESS_BYTES_PER_TOKEN * self.model.vocab
        return Budget(self.hardware.ram_limit, processes + RAM_HEADROOM + self.gateway_headroom)
