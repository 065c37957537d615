"""A forecast as JSON, and that as text."""

from collections.abc import Iterator, Mapping

from moe_engine.memory.base import mebibytes
from moe_engine.planning.forecast import Forecast
from moe_gateway.json_input import Json
from moe_gateway.terminal import table

_TIERS = {"vram": "VRAM", "ram": "RAM", "disk": "disk"}
_NAMES = _TIERS | {"bus": "bus", "gpu": "GPU", "cpu": "CPU"}
_DRAFT_CASES = {"head": "if the MTP head is {:.0%} right", "lookup": "while a reply copies text"}
_PURPOSES = (
    "runtime",
    "CUDA",
    "trunk",
    "embeddings",
    "n-grams",
    "prefetch",
    "state",
    "drafts",
    "context",
    "scratch",
    "experts",
)


def describe(name: str, forecast: Forecast) -> Json:
    placement = forecast.placement
    hardware = forecast.hardware
    speed = forecast.speed
    plan = placement.plan
    total = forecast.expert_count
    use = {"vram": placement.vram, "ram": placement.ram, "disk": placement.disk}
    slots = {
        tier: total * sizes.get("experts", 0) // forecast.expert_bytes
        for tier, sizes in use.items()
    }
    paths = ("disk", "ram", "bus", "vram") if plan.vram else ("disk", "ram")
    return {
        "version": 1,
        "model": name,
        "device": "cuda" if plan.vram else "cpu",
        "context": plan.context,
        "tokens": placement.tokens,
        "limits": {"vram": plan.vram.limit if plan.vram else 0, "ram": plan.ram.limit},
        "bytes": use,
        "lent_bytes": placement.lent,
        "experts": {"total": total} | slots,
        "rates": {p: {"bytes_s": hardware.rates[p], "origin": hardware.origins[p]} for p in paths},
        "card": _card(forecast) if plan.vram else None,
        "hit_shares": speed.hits,
        "token_seconds": speed.token_seconds,
        "prompt_seconds": speed.prompt_seconds,
        "decode_tok_s": 1 / sum(speed.token_seconds.values()),
        "prompt_tok_s": placement.tokens / sum(speed.prompt_seconds.values()),
        "drafts": {
            each.source: {"right": each.chance, "decode_tok_s": 1 / each.token_seconds}
            for each in speed.drafting
        },
        "notes": list(placement.notes),
    }


def _card(forecast: Forecast) -> Json:
    card = forecast.hardware.card_speed
    return {
        "multiprocessors": card.multiprocessors,
        "clock_hz": card.clock_hz,
        "origin": card.origin,
    }


def lines(forecast: Json) -> Iterator[str]:
    on_card = forecast["device"] == "cuda"
    tiers = [tier for tier in _TIERS if on_card or tier != "vram"]
    yield (
        f"{forecast['model']} on the {'GPU' if on_card else 'CPU'}, with {forecast['tokens']:,} of "
        f"{forecast['context']:,} tokens of context in use"
    )
    yield ""
    yield from table(list(_rows(forecast, tiers)), left=1)
    lent = (f"{name} {mebibytes(size)}" for name, size in forecast["lent_bytes"].items() if size)
    rates = (
        f"{_NAMES[path]} {rate['bytes_s'] / 1e9:,.1f} GB/s ({rate['origin']})"
        for path, rate in forecast["rates"].items()
    )
    yield ""
    yield f"Borrowed while needed, up to: {', '.join(lent)}"
    yield f"Rates:  {', '.join(rates)}"
    if card := forecast["card"]:
        count = f"{card['multiprocessors']} multiprocessors ({card['origin']})"
        yield f"Card:   {count} at {card['clock_hz'] / 1e6:,.0f} MHz"
    for label, speed, parts, unit, scale in (
        ("Decode", "decode_tok_s", "token_seconds", "ms", 1000),
        ("Prompt", "prompt_tok_s", "prompt_seconds", "s", 1),
    ):
        yield f"{label}: {_about(forecast[speed])} ({_times(forecast[parts], unit, scale)})"
    if drafts := forecast["drafts"]:
        cases = (
            f"{_about(case['decode_tok_s'])} {_DRAFT_CASES[source].format(case['right'])}"
            for source, case in drafts.items()
        )
        yield f"Drafts: {', '.join(cases)}"
    yield from (f"Note: {note}" for note in forecast["notes"])


def speeds(forecast: Json) -> str:
    decode, prompt = (_about(forecast[f"{part}_tok_s"]) for part in ("decode", "prompt"))
    return f"{decode} in replies and {prompt} in prompts"


def _about(tokens_a_second: float) -> str:
    return f"about {float(f'{tokens_a_second:.2g}'):,g} tok/s"


def _rows(forecast: Json, tiers: list[str]) -> Iterator[list[str]]:
    use = forecast["bytes"]
    limits = forecast["limits"]
    sizes = {name: [use[tier].get(name, 0) for tier in tiers] for name in _PURPOSES}
    sizes["unused"] = [max(0, limits.get(t, 0) - sum(use[t].values())) for t in tiers]
    sizes["limit"] = [limits.get(tier, 0) for tier in tiers]
    yield ["", *(_TIERS[tier].upper() for tier in tiers)]
    for name, row in sizes.items():
        if any(row):
            yield [name, *(mebibytes(size) if size else "-" for size in row)]
    yield ["expert slots", *(f"{forecast['experts'][tier]:,}" for tier in tiers)]
    yield ["expected hits", *(f"{forecast['hit_shares'][tier]:.1%}" for tier in tiers)]


def _times(seconds: Mapping[str, float], unit: str, scale: int) -> str:
    shown = {name: s * scale for name, s in seconds.items() if s > sum(seconds.values()) / 20}
    return ", ".join(f"{_NAMES[name]} {time:,.1f} {unit}" for name, time in shown.items())
