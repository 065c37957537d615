"""A session in words, for `moe-ctl sessions` and `moe-top`."""

import time

from moe_gateway.config.sizes import format_size
from moe_gateway.json_input import Json

_UNITS = ((86_400, "d"), (3600, "h"), (60, "m"))


def details(session: Json) -> dict[str, str]:
    held = session["held"]
    miss = session["last_miss"]
    facts = {
        "Session": session["id"],
        "Client": session["client"] or "-",
        "Client's id": session["name"] or "none; known by its prefix",
        "Subagent of": session["parent"],
        "Model": session["model"],
        "State": state(session),
        "Requests": f"{session['requests']}, of which {session['side_requests']} side requests",
        "Last request": _usage(session["last"]),
        "In all": _usage(session["total"]),
        "Held": "nothing, or the engine is not loaded",
        "Last miss": "none",
    }
    if held:
        facts["Held"] = (
            f"{held['tokens']:,} tokens in {held['tier']}, {held['saved_tokens']:,} of them saved; "
            f"{counted(held['checkpoints'], 'checkpoint')}, {format_size(held['vram_bytes'])} in "
            f"VRAM, {format_size(held['ram_bytes'])} in RAM, "
            f"{format_size(held['disk_bytes'])} on disk"
        )
    if miss:
        facts["Last miss"] = f"{miss['reason']} ({miss['tokens']:,} tokens, {_age(miss['at'])} ago)"
    return {name: value for name, value in facts.items() if value}


def _usage(usage: Json) -> str:
    return (
        f"{usage['prompt_tokens']:,} tokens in ({usage['cached_tokens']:,} cached), "
        f"{usage['output_tokens']:,} out; {usage['queue_seconds']:.1f} s to start, "
        f"{usage['prompt_seconds']:.1f} s to the first token, {usage['decode_seconds']:.1f} s after"
    )


def client_name(described: Json) -> str:
    """Of a session or a request, without its version."""
    return str(described["client"].partition("/")[0] or "-")


def latest_tokens(session: Json) -> int:
    return int(session["last"]["prompt_tokens"] + session["last"]["output_tokens"])


def cached_share(session: Json) -> float:
    return float(session["total"]["cached_tokens"] / max(session["total"]["prompt_tokens"], 1))


def state(session: Json) -> str:
    return f"idle {_age(session['used_at'])}" if session["state"] == "idle" else session["state"]


def _age(at: float) -> str:
    seconds = max(time.time() - at, 0)
    size, unit = next(((s, u) for s, u in _UNITS if seconds >= s), (1, "s"))
    return f"{seconds // size:.0f}{unit}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
