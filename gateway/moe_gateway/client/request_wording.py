"""A logged request in words, for `moe-ctl requests` and `moe-top`."""

import time

from moe_gateway.client.session_wording import client_name
from moe_gateway.json_input import Json
from moe_gateway.status.wording import duration

COLUMNS = ("ID", "TIME", "CLIENT", "ROUTE", "STATUS", "IN", "CACHED", "OUT", "FIRST", "TOTAL")


def row(request: Json) -> tuple[str, ...]:
    """The cells under `COLUMNS`."""
    counts = (request[f"{kind}_tokens"] for kind in ("prompt", "cached", "output"))
    first = request["first_token_seconds"]
    return (
        str(request["id"] or "-"),
        time.strftime("%H:%M:%S", time.localtime(request["at"])),
        client_name(request),
        request["route"],
        str(request["status"] or "-"),
        *("-" if count is None else f"{count:,}" for count in counts),
        "-" if first is None else duration(first),
        duration(request["seconds"]),
    )


def result(request: Json) -> str:
    return ": ".join(filter(None, (request["state"], request["cause"])))


def details(request: Json) -> dict[str, str]:
    facts = {
        "Request": f"{request['id']}, {request['method']} {request['route']}",
        "Arrived": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(request["at"])),
        "Client": request["client"] or "-",
        "Session": request["session"],
        "Model": request["model"],
        "Status": str(request["status"] or "none sent"),
        "Result": result(request),
        "Tokens": _tokens(request),
        "Time": _times(request),
    }
    return {name: value for name, value in facts.items() if value}


def _tokens(request: Json) -> str | None:
    if request["prompt_tokens"] is None:
        return None
    return (
        f"{request['prompt_tokens']:,} in ({request['cached_tokens']:,} cached), "
        f"{request['output_tokens']:,} out"
    )


def _times(request: Json) -> str:
    parts = {
        "in all": request["seconds"],
        "in the queue": request["queue_seconds"],
        "to the first token": request["first_token_seconds"],
        "decoding": request["decode_seconds"],
    }
    return ", ".join(f"{duration(s)} {name}" for name, s in parts.items() if s is not None)
