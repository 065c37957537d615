"""`moe-ctl requests`."""

import contextlib
import json
from collections.abc import Iterator
from typing import Annotated
from urllib.parse import urlencode

from typer import Argument, Option

from moe_engine.errors import UserError
from moe_gateway.client.control import Control
from moe_gateway.client.request_wording import COLUMNS, details, result, row
from moe_gateway.ctl.options import AsJson, Port
from moe_gateway.ctl.output import JSON_VERSION, print_json
from moe_gateway.ctl.requests.follow import Follower
from moe_gateway.json_input import Json
from moe_gateway.terminal import ascii_json, printable, printable_lines, table

ACTIONS = ("list", "show")


def requests(
    action: Annotated[str, Argument(help=", ".join(ACTIONS))] = "list",
    id: Annotated[str, Argument(help="A request's id, or last.")] = "",
    follow: Annotated[
        bool, Option("--follow", "-f", help="Print the model's output as it is written.")
    ] = False,
    for_parse: Annotated[
        bool, Option("--parse", help="With show: print it as a line for `moe-ctl parse`.")
    ] = False,
    port: Port = None,
    as_json: AsJson = False,
) -> None:
    """List recent requests, or show one with its prompt, raw output and parsed reply."""
    action = action.strip().lower()
    if action not in ACTIONS:
        raise UserError(f"there is no action {action!r}; use list, or `moe-ctl requests show ID`")
    if follow + for_parse + as_json > 1:
        raise UserError("--follow, --parse and --json each choose the output; give one of them")
    if action == "list" and (id or for_parse):
        raise UserError("an id and --parse go with show, as in `moe-ctl requests show last`")
    control = Control(port)
    query = urlencode({"id": id or "last"}, errors="replace")
    if follow:
        with contextlib.suppress(KeyboardInterrupt):
            follower = Follower(control)
            return follower.follow_all() if action == "list" else follower.follow_one(query)
        return None
    if action == "list":
        answer = control.ask("GET", "/requests")
        return print_json(answer) if as_json else print(_table(answer))
    answer = control.ask("GET", f"/requests/show?{query}")
    write = _parse_line if for_parse else _as_json if as_json else _as_text
    return print(write(answer["request"], answer["text"]))


def _table(answer: Json) -> str:
    """The newest comes last, next to the shell's prompt."""
    recent_first = answer["waiting"] + answer["requests"]
    if not recent_first:
        return "No requests yet."
    rows: list[tuple[str, ...]] = [(*COLUMNS, "RESULT")]
    rows += [tuple(map(printable, (*row(r), result(r)))) for r in reversed(recent_first)]
    return "\n".join(table(rows, left=len(rows[0])))


def _as_text(request: Json, text: Json | None) -> str:
    lines = [printable(f"{name:<9}{value}") for name, value in details(request).items()]
    if not text:
        return "\n".join([*lines, "", f"There is no text: {_why_no_text(request)}."])
    for title, body in _sections(text):
        lines += ["", f"--- {title} ---", printable_lines(body)]
    return "\n".join(lines)


def _sections(text: Json) -> Iterator[tuple[str, str]]:
    yield "prompt", text["prompt"]
    yield "output", text["output"]
    if text["reasoning"]:
        yield "reply: reasoning", text["reasoning"]
    if text["content"] or not text["calls"]:
        yield "reply: content", text["content"]
    if text["calls"]:
        yield "reply: tool calls", text["calls"]


def _as_json(request: Json, text: Json | None) -> str:
    """`reply` has the fields that `moe-ctl parse` prints."""
    facts = {"version": JSON_VERSION, **request}
    if not text:
        return json.dumps(facts | dict.fromkeys(("prompt", "output", "reply")))
    reply = {
        "reasoning": text["reasoning"] or None,
        "content": text["content"] or None,
        "finish_reason": request["cause"] if request["state"] == "completed" else None,
    }
    shown_reply = _with_field(reply, "tool_calls", ascii_json(f"[{text['calls']}]"))
    facts |= {"prompt": text["prompt"], "output": text["output"]}
    return _with_field(facts, "reply", shown_reply)


def _with_field(fields: Json, name: str, document: str) -> str:
    """The object's JSON with one more field, given as JSON text, so numbers keep their digits."""
    return f'{json.dumps(fields).removesuffix("}")}, "{name}": {document}}}'


def _parse_line(request: Json, text: Json | None) -> str:
    if not text:
        raise UserError(f"request {request['id']} has no text: {_why_no_text(request)}")
    if not text["parser"]:
        raise UserError(f"request {request['id']} is a text completion, whose output is not parsed")
    output = text["output"][: -text["unparsed"] or None]
    ended = text["ending"] or "length"  # whatever else ended it, it was cut off
    return json.dumps(json.loads(text["parser"]) | {"output": output, "ended": ended})


def _why_no_text(request: Json) -> str:
    if request["state"] == "refused":
        return "it was refused before it reached the model"
    return "it has given way to newer requests, or was too large to keep"
