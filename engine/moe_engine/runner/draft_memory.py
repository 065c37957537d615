"""What `engine.draft_tokens = auto` may take from the experts: copies of the state while it drafts,
and an MTP head, which holds its memory whether or not its guesses are right."""

from __future__ import annotations

from moe_engine.memory.base import mebibytes
from moe_engine.models.base import Model
from moe_engine.ops.tensors import KV_FORMATS
from moe_engine.protocol import MAX_DRAFTS, EngineSettings
from moe_engine.runner.memory_plan import MemoryPlan
from moe_engine.runner.sequences import pages_for

COPIES_PART = 8  # they take at most an eighth of the experts' memory
CONVERSATION_TOKENS = 32_768  # at which the head's keys and values are counted
# The most that it may take of a cache that is too small for all experts. By the hit curves of
# planning/calibration.py, either share slows decoding by about 1%.
MOST_OF_VRAM = 0.04
MOST_OF_BOTH_TIERS = 0.01  # whose misses go to the disk


def most_drafts(model: Model, spare_bytes: int, copy_bytes: int) -> int:
    """How many tokens a step may draft, where each needs a copy of the state."""
    if model.draft_tokens is not None:
        return model.draft_tokens
    if not copy_bytes:
        return MAX_DRAFTS
    return max(min(spare_bytes // COPIES_PART // copy_bytes, MAX_DRAFTS), 0)


def objection_to_head(model: Model, settings: EngineSettings, plan: MemoryPlan) -> str:
    """What speaks against the head of the model that this plan is for. Empty if nothing does."""
    if plan.spill.matrices:
        return "does not fit the card"
    if plan.context < min(settings.context, model.trained_context):
        return "would shorten the context"
    plain = model.headless
    kv = KV_FORMATS[settings.kv_type]
    pages = pages_for(min(plan.context, CONVERSATION_TOKENS))

    def on_device(each: Model) -> int:
        return each.weights.nbytes + each.state_bytes + pages * each.page_bytes(kv)

    taken = on_device(model) - on_device(plain)
    device_needs = plan.vram_needs or plan.ram_needs
    cache = device_needs["context"] - pages * model.page_bytes(kv)  # what the experts keep
    if plan.vram:
        cache += plan.vram.limit - sum(plan.vram_needs.values())
        if cache < plain.experts.nbytes and taken > MOST_OF_VRAM * cache:
            return f"would take {mebibytes(taken)} of VRAM that the experts need"
    pool = sum(p.slot_bytes * p.least_ram_slots for p in model.experts.pools if p.comes_last)
    taken += pool
    cache += plan.ram.limit - sum(plan.ram_needs.values()) + plan.ram_needs["experts"] - pool
    if cache < plain.experts.nbytes and taken > MOST_OF_BOTH_TIERS * cache:
        return f"would take {mebibytes(taken)} of memory that the experts need"
    return ""
