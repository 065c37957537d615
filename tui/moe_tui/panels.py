"""What each panel shows: from a snapshot and a size to a title and lines.

Text is always `rich.text.Text`, never a string, so that nothing is read as markup.
"""

from rich.text import Text

from moe_gateway.json_input import Json
from moe_gateway.status import wording
from moe_gateway.status.wording import MISSING, bandwidth, duration, figure, size
from moe_gateway.terminal import printable
from moe_tui.drawing import (
    AMBER,
    BLUE,
    FAINT,
    GREEN,
    RED,
    STAGES,
    TIERS,
    VIOLET,
    flow,
    graph,
    meter,
    pair,
    stack,
)

Drawn = tuple[Text, list[Text]]

_PARTS = {"disk": AMBER, "cpu": BLUE, "bus": VIOLET, "rest": GREEN}
_USES = {"experts": GREEN, "trunk": BLUE, "kv": AMBER, "state": RED, "prompts": VIOLET}
_UNKNOWN = [Text(MISSING, FAINT)]


def heading(status: Json, width: int, _: int) -> Drawn:
    state = printable(wording.state(status))
    facts = [(state, GREEN if status["state"] == "ready" else AMBER)]
    if any(note.startswith("approximate") for note in status["notes"]):
        facts.append(("approximate", RED))
    if any(note.startswith("storage: GPUDirect") for note in status["notes"]):
        facts.append(("GDS", ""))
    if any(note.startswith("storage: kvikio") for note in status["notes"]):
        facts.append(("kvikio", ""))
    if waiting := status["waiting_for_model"]:
        facts.append((f"{waiting} waiting for a model", AMBER))
    if status["restarts"]:
        facts.append((f"restarts {status['restarts']}", RED))
    if status["device"]:
        device = status["device"].removeprefix("NVIDIA ").removeprefix("GeForce ")
        facts.append((printable(device), ""))
    if status["context"] and width >= 110:
        facts.append((f"context {status['context']:,}", FAINT))
    facts.append((f"up {duration(status['uptime_seconds'])}", FAINT))
    right = Text("  ").join(Text(*fact) for fact in facts)
    name = Text(printable(status["model"]["name"]), "bold")
    name.truncate(max(width - len(right) - 2, 12), overflow="ellipsis", pad=True)
    return Text(), [Text.assemble(name, "  ", right)]


def speed(kind: str, status: Json, width: int, height: int) -> Drawn:
    figures = status["activity"][f"{kind}_speed"]
    colour = GREEN if kind == "decode" else BLUE
    now = figures["now"]
    last = figures["last"]
    peak = max(figures["history"][-width:])
    title = Text.assemble(kind, " ", (wording.speed(now), colour if now else FAINT))
    if now is None and last:
        title = Text.assemble(kind, (f" last {wording.speed(last)}", FAINT))
    if peak:
        peak = max(peak, now or last or 0)  # a burst within a second is faster than its column
        title.append(f"  peak {peak:,.0f}", FAINT)
    if kind == "decode" and status["engine"]:
        shown = [pair(*item) for item in wording.shortcuts(status["engine"]).items()]
        lines = flow(shown, width) if shown else []
        return title, lines + graph(figures["history"], width, max(height - len(lines), 1), colour)
    return title, graph(figures["history"], width, height, colour)


def requests(status: Json, width: int, height: int) -> Drawn:
    activity = status["activity"]
    first = pair("first token", duration(activity["first_token_seconds"]))
    title = Text.assemble(f"requests: {wording.queue(status)}  ", first)
    order = ("reading", "decoding", "queued")
    listed = sorted(activity["requests"], key=lambda request: order.index(request["stage"]))
    if len(listed) > height:
        title.append(f"  {len(listed) - height} not shown", FAINT)
    return title, [_request(request, width) for request in listed] or [Text("none", FAINT)]


def _request(request: Json, width: int) -> Text:
    stage = request["stage"]
    words = wording.progress(request)
    line = Text.assemble((f"{request['session'][:8]}  ", FAINT), (f"{stage:<10}", STAGES[stage]))
    if stage == "reading":
        total = request["prompt_tokens"]
        cached = request["cached_tokens"]
        parts = [(cached / total, VIOLET), ((request["done_tokens"] - cached) / total, BLUE)]
        line += stack(parts, max(width - len(line) - 33, 8)) + " "
    return line + words


def experts(status: Json, width: int, height: int) -> Drawn:
    engine = status["engine"]
    recent = status["recent"]
    if not engine:
        return Text("expert hits"), _UNKNOWN
    hits = recent["hits"] or {}
    on_gpu = bool(engine["vram_limit"])
    lines = []
    tiers = {tier: name for tier, name in wording.TIERS.items() if on_gpu or tier != "vram"}
    for tier, name in tiers.items():
        value = f"{figure(hits.get(tier), '{:.1%}'):>6}"
        lines.append(meter(f"{name:<4}", hits.get(tier, 0), TIERS[tier], value, width))
    links = [("SSD reads", recent["disk"])]
    if on_gpu:
        links.append(("bus", recent["bus"]))
    if len(lines) + len(links) > height:
        return Text("expert hits"), lines + flow(
            [pair(n, bandwidth(v["rate"])) for n, v in links], width
        )
    for name, link in links:
        busy = Text(f"  {bandwidth(link['busy_rate'])} busy", FAINT)
        lines.append(pair(f"{name:<9}", bandwidth(link["rate"])) + busy)
    return Text("expert hits"), lines


def token(status: Json, width: int, _: int) -> Drawn:
    step = status["recent"] and status["recent"]["step_seconds"]
    if not step:
        return Text("a token's time"), _UNKNOWN
    parts = {
        k: v for k, v in wording.STEP_PARTS.items() if k != "bus" or status["engine"]["vram_limit"]
    }
    return Text(f"a token's time: {duration(step['total'])}"), [
        meter(f"{name:<11}", step[k] / step["total"], _PARTS[k], f"{duration(step[k]):>7}", width)
        for k, name in parts.items()
    ]


def memory(status: Json, width: int, height: int) -> Drawn:
    if not (engine := status["engine"]):
        return Text("memory"), _UNKNOWN
    kinds = [kind for kind in ("vram", "ram") if engine[f"{kind}_limit"]]
    lines = []
    for kind in kinds:
        uses = wording.uses(engine, kind)
        value = f" {wording.occupancy(engine, kind):>19}"
        shares = [(nbytes / engine[f"{kind}_limit"], _USES.get(use, FAINT)) for use, nbytes in uses]
        bar = stack(shares, width - 5 - len(value))
        legend = [Text.assemble((f"{use} ", _USES.get(use, FAINT)), size(n)) for use, n in uses]
        lines += [Text.assemble((f"{kind.upper():<5}", FAINT), bar, value)]
        lines += flow(legend, width)[: height // len(kinds) - 1]
    return Text("memory"), lines


def sensors(status: Json, width: int, height: int) -> Drawn:
    readings = wording.readings(status["sensors"])
    warnings = {
        "throttle": readings["throttle"] != "none",
        "power": status["sensors"]["power"] == "battery",
    }
    items = [
        pair(name, value, FAINT if value == MISSING else RED if warnings.get(name) else "")
        for name, value in readings.items()
    ]
    grouped = [
        line
        for group in (items[:3], items[3:4], items[4:5], items[5:])
        for line in flow(group, width)
    ]
    return Text("sensors"), grouped if len(grouped) <= height else flow(items, width)


def prompt_cache(status: Json) -> Text:
    """Draws the line on reuse and checkpoints that heads the table of sessions."""
    text = pair("reuse", wording.reuse(status["activity"]))
    return (
        text + "  " + pair("checkpoints", wording.checkpoints(status["engine"]))
        if status["engine"]
        else text
    )


def verdict(status: Json, _width: int, _height: int) -> Drawn:
    found = status["bottleneck"]
    line = (
        Text(f"▶ {found['advice']}", AMBER) if found else Text("No bottleneck to name yet", FAINT)
    )
    return Text(), [line]
