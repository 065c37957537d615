"""Gathers the engine's figures for the gateway's status."""

from __future__ import annotations

import msgspec

from moe_engine._native import reading_seconds
from moe_engine.backends.loader import Engine
from moe_engine.checkpoints.cache import PromptCache
from moe_engine.checkpoints.report import prompt_stats
from moe_engine.protocol import DraftStats, Stats
from moe_engine.scheduler.admission import Admission
from moe_engine.scheduler.stepper import DecodeTotals


def engine_stats(
    engine: Engine,
    cache: PromptCache,
    admission: Admission,
    decoded: DecodeTotals,
    drafts: DraftStats | None,
    warming: bool,
) -> Stats:
    ram = engine.ram
    vram = engine.vram
    return Stats(
        running=sum(1 for running in admission.running if not running.active.finished),
        queued=len(admission.waiting),
        warming=warming,
        decode_steps=decoded.steps,
        decode_rows=decoded.rows,
        decode_seconds=decoded.seconds,
        decode_disk_seconds=decoded.disk_seconds,
        reading_seconds=reading_seconds(),
        decode_reading_seconds=decoded.reading_seconds,
        expert_map=engine.runner.experts.places(),
        experts=engine.runner.expert_stats(),
        prompts=msgspec.structs.replace(prompt_stats(cache), parkings=admission.preemptions),
        drafts=drafts,
        ram_limit=ram.limit,
        ram_use=ram.use,
        given_back=ram.given_back,
        unpinned=ram.memory.unpinned_bytes,
        vram_withheld=vram.withheld_bytes if vram else 0,
        shares_ram=bool(engine.plan.vram and engine.plan.vram.shares_ram),
        vram_limit=vram.limit if vram else 0,
        vram_use=vram.use if vram else {},
    )
