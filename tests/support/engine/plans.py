"""What follows from a memory plan."""

from moe_engine.ops.tensors import KV_FORMATS
from moe_engine.runner.memory_plan import GPU_PACING, decode_scratch_bytes, fitting_chunk
from moe_engine.runner.sequences import pages_for


def kv_bytes(model, tokens):
    return pages_for(tokens) * model.page_bytes(KV_FORMATS["q8_0"])


def first_chunk(model, plan, tokens):
    """Its length on the card, once a prompt of this many tokens has taken its pages."""
    taken = plan.vram_needs | {
        "scratch": decode_scratch_bytes(model, GPU_PACING),
        "context": kv_bytes(model, tokens),
    }
    return fitting_chunk(model, GPU_PACING, plan.vram.limit - sum(taken.values()), tokens)
