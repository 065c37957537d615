"""`moe-ctl sessions`."""

import json
import time
from typing import Annotated, Any
from urllib.parse import urlencode

from typer import Argument, Option

from moe_engine.errors import UserError
from moe_gateway.config.sizes import format_size
from moe_gateway.control.client import Control
from moe_gateway.terminal import printable

Json = dict[str, Any]

ACTIONS = ("list", "show", "cancel", "drop")
DROP_SECONDS = 330  # a drop waits for the prompt pass that is under way
_UNITS = ((86_400, "d"), (3600, "h"), (60, "m"))
_COLUMNS = ("ID", "CLIENT", "STATE", "REQUESTS", "TOKENS", "CACHED", "HELD IN", "LAST MISS")


def sessions(
    action: Annotated[str, Argument(help=", ".join(ACTIONS))] = "list",
    id: Annotated[str, Argument(help="A session's id, the client's own, or their start.")] = "",
    everything: Annotated[bool, Option("--all", help="Drop all, other models' too.")] = False,
    port: Annotated[int | None, Option(help="Which gateway, if several run.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print it for a program to read.")] = False,
) -> None:
    """List sessions, show one, cancel its requests, or drop it and erase its files."""
    action = action.strip().lower()
    if action not in ACTIONS:
        raise UserError(f"there is no action {action!r}; choose one of {', '.join(ACTIONS)}")
    if everything and (id or action != "drop"):
        raise UserError("--all goes with `moe-ctl sessions drop`, in place of an id")
    if action != "list" and not id and not everything:
        raise UserError(f"name a session, as in `moe-ctl sessions {action} ID`")
    control = Control(port)
    query = urlencode({"all": 1} if everything else {"id": id} if id else {}, errors="replace")
    if action in ("list", "show"):
        answer = control.ask("GET", f"/sessions?{query}")
    else:
        answer = control.ask("POST", f"/sessions/{action}?{query}", seconds=DROP_SECONDS)
    if as_json:
        print(json.dumps({"version": 1, **answer}, indent=2))
    else:
        print(*map(printable, _lines(action, answer)), sep="\n")


def _lines(action: str, answer: Json) -> list[str]:
    if action == "cancel":
        return [f"Cancelled {_count(answer['cancelled'], 'request')}."]
    if action == "drop":
        return [f"Dropped {_count(len(answer['dropped']), 'session')}, and erased the files."]
    if action == "show":
        return [f"{name:<14}{value}" for name, value in details(answer["sessions"][0]).items()]
    if not answer["sessions"]:
        return ["No sessions yet."]
    rows = [_COLUMNS, *(tuple(map(printable, _row(session))) for session in answer["sessions"])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _row(session: Json) -> tuple[str, ...]:
    last, total, miss = session["last"], session["total"], session["last_miss"]
    return (
        session["id"],
        (session["client"].partition("/")[0] or "-") + " (sub)" * bool(session["parent"]),
        _state(session),
        str(session["requests"]),
        f"{last['prompt_tokens'] + last['output_tokens']:,}",
        f"{total['cached_tokens'] / total['prompt_tokens']:.0%}" if total["prompt_tokens"] else "-",
        session["held"]["tier"] if session["held"] else "-",
        miss["reason"] if miss else "-",
    )


def details(session: Json) -> dict[str, str]:
    held, miss = session["held"], session["last_miss"]
    facts = {
        "Session": session["id"],
        "Client": session["client"] or "-",
        "Client's id": session["name"] or "none; known by its prefix",
        "Subagent of": session["parent"],
        "State": _state(session),
        "Requests": f"{session['requests']}, of which {session['side_requests']} side requests",
        "Last request": _usage(session["last"]),
        "In all": _usage(session["total"]),
        "Held": "nothing, or the engine is not loaded",
        "Last miss": "none",
    }
    if held:
        facts["Held"] = (
            f"{held['tokens']:,} tokens in {held['tier']}, {held['saved_tokens']:,} of them saved; "
            f"{_count(held['checkpoints'], 'checkpoint')}, {format_size(held['vram_bytes'])} in "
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


def _state(session: Json) -> str:
    return f"idle {_age(session['used_at'])}" if session["state"] == "idle" else session["state"]


def _age(at: float) -> str:
    seconds = max(time.time() - at, 0)
    size, unit = next(((s, u) for s, u in _UNITS if seconds >= s), (1, "s"))
    return f"{seconds // size:.0f}{unit}"


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
