"""The time of a prompt."""

from moe_engine.arithmetic import ceil_div
from moe_engine.planning import calibration as fit
from moe_engine.planning import work
from moe_engine.planning.hardware import Hardware
from moe_engine.planning.placement import Placement
from moe_engine.runner.memory_plan import GPU_PACING


def prompt_seconds(placement: Placement, hardware: Hardware) -> dict[str, float]:
    """By what they go to. The bus works while experts are computed. So does the disk, and during
    the rest of a layer too if it reads ahead."""
    model = placement.model.headless
    rates = hardware.rates
    tokens = placement.tokens
    experts, rest = _computing(placement, hardware)
    device = placement.vram or placement.ram
    kept = max(0, device["experts"] - placement.lent["prompt scratch"])
    seconds = {"gpu" if placement.vram else "cpu": experts + rest}
    cached = kept
    uploading = 0.0
    if placement.vram:
        cached += placement.ram["experts"]
        uploading = placement.chunks * max(0, model.experts.nbytes - kept) / rates["bus"]
        seconds["bus"] = max(0.0, uploading - experts)

    ngrams = work.chunk_ngram_seconds(model, tokens / placement.chunks, rates["disk"])
    reading = placement.chunks * max(0, model.experts.nbytes - cached) / rates["disk"]
    wait = _first_ngrams_wait(placement, ngrams, experts, rest, uploading)
    hidden = sum(seconds.values())
    if placement.reads_ahead:
        reading /= fit.READ_AHEAD_SHARE
    else:
        hidden -= rest
    reading += (placement.chunks - 1) * ngrams  # later chunks' are read ahead
    seconds["disk"] = max(0.0, reading - hidden) + wait
    if spilled := placement.plan.spill.nbytes:  # it crosses for each tile, while nothing computes
        seconds["bus"] += _tiles(placement) * spilled / rates["bus"]
    return seconds


def _first_ngrams_wait(
    placement: Placement, ngrams: float, experts: float, rest: float, uploading: float
) -> float:
    """What the first chunk's n-grams add, if they take `ngrams` seconds to read. The other times
    are the whole prompt's. Once the first tile's have come, tiles run ahead, and each sweeps the
    experts."""
    if not placement.vram or placement.disk["experts"]:
        return ngrams
    tiles = _tiles(placement)
    sweep = uploading / placement.chunks
    running_ahead = ngrams * (1 - placement.chunks / tiles)
    spared = rest + (experts if experts > uploading else 0)
    return ngrams - running_ahead * spared / (rest + max(experts, tiles * sweep))


def _computing(placement: Placement, hardware: Hardware) -> tuple[float, float]:
    """The seconds for the routed experts, and for all else."""
    model = placement.model.headless
    tokens = placement.tokens
    routed = tokens * model.experts.used * work.expert_products(model.experts.layers)
    trunk = tokens * (work.trunk_products(model) - work.output_products(model))
    expanded_for = GPU_PACING.tile_rows if placement.vram else 0
    attention = tokens * work.attention_products(model, tokens // 2, expanded_for)
    if not placement.vram:
        rate = fit.CPU_PRODUCTS_PER_BYTE * hardware.rates["ram"]
        return routed / rate, (trunk + attention) / rate
    card = hardware.card_speed
    int8, f16 = card.prompt_rates()
    layers = len(model.layers)
    clocks = model.recurrent_bytes / fit.PROMPT_STATE_BYTES + layers * model.hidden / fit.ROW_VALUES
    clocks += work.stream_values(model) / fit.STREAM_VALUES
    rest = trunk / int8 + attention / f16 + tokens * clocks / card.clocks
    return routed / int8, rest + layers * _tiles(placement) * fit.TILE_SECONDS


def _tiles(placement: Placement) -> int:
    return placement.chunks * ceil_div(placement.tokens, placement.chunks * GPU_PACING.tile_rows)
