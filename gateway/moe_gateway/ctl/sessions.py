"""`moe-ctl sessions`."""

from typing import Annotated
from urllib.parse import urlencode

from typer import Argument, Option

from moe_engine.errors import UserError
from moe_gateway.client.control import Control
from moe_gateway.client.session_wording import (
    cached_share,
    client_name,
    counted,
    details,
    latest_tokens,
    state,
)
from moe_gateway.config import folders
from moe_gateway.config.sizes import format_size
from moe_gateway.ctl.options import AsJson, Port
from moe_gateway.ctl.output import print_json
from moe_gateway.json_input import Json
from moe_gateway.terminal import printable, table

ACTIONS = ("list", "show", "cancel", "drop")
DROP_SECONDS = 330  # a drop waits for the prompt pass that is under way
_COLUMNS = (
    "ID",
    "CLIENT",
    "STATE",
    "REQUESTS",
    "TOKENS",
    "CACHED",
    "HELD IN",
    "LAST MISS",
    "MODEL",
)


def sessions(
    action: Annotated[str, Argument(help=", ".join(ACTIONS))] = "list",
    id: Annotated[str, Argument(help="A session's id, or the client's own.")] = "",
    everything: Annotated[bool, Option("--all", help="Drop all sessions.")] = False,
    port: Port = None,
    as_json: AsJson = False,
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
    if action == "drop" and port is None and not control.sockets():
        answer = _drop_files(None if everything else id)
    elif action in ("list", "show"):
        answer = control.ask("GET", f"/sessions?{query}")
    else:
        answer = control.ask("POST", f"/sessions/{action}?{query}", seconds=DROP_SECONDS)
    if as_json:
        print_json(answer)
    else:
        print(*map(printable, _lines(action, answer)), sep="\n")
    if stays := answer.get("not_erased"):
        path, why = next(iter(stays.items()))
        raise UserError(
            printable(
                f"{counted(len(stays), 'file')} could not be erased, such as {path} ({why}); "
                "delete what is listed yourself"
            )
        )


def _drop_files(name: str | None) -> Json:
    """Erases a session's files, or all sessions', while no gateway runs."""
    from moe_gateway.sessions.dropping import Drop
    from moe_gateway.sessions.files import CacheFolder

    drop = Drop(CacheFolder(folders.cache_dir()), name, live=())
    drop.begin()
    return drop.finish() | {"upstream": False}


def _lines(action: str, answer: Json) -> list[str]:
    if action == "cancel":
        return [f"Cancelled {counted(answer['cancelled'], 'request')}."]
    if action == "drop":
        return _drop_lines(answer)
    if action == "show":
        lines = []
        for session in answer["sessions"]:  # one for each model that it has used
            lines += ["", *(f"{name:<14}{value}" for name, value in details(session).items())]
        return lines[1:]
    if not answer["sessions"]:
        return ["No sessions yet."]
    rows = [_COLUMNS, *(tuple(map(printable, _row(session))) for session in answer["sessions"])]
    return table(rows, left=len(_COLUMNS))


def _drop_lines(answer: Json) -> list[str]:
    names = answer["names"]
    files = counted(answer["erased_files"], "file")
    lines = [
        f"Dropped {counted(len(answer['dropped']), 'session')}, and erased {files} "
        f"({format_size(answer['erased_bytes'])})."
    ]
    lines += [f"  {id}  {names.get(id, '')}".rstrip() for id in answer["dropped"]]
    lines += [f"Not erased: {path} ({why})" for path, why in answer["not_erased"].items()]
    if answer["upstream"]:
        lines.append("The server at engine.url has a cache of its own, which only it can erase.")
    return lines


def _row(session: Json) -> tuple[str, ...]:
    miss = session["last_miss"]
    client = client_name(session)
    return (
        session["id"],
        f"{client} (sub)" if session["parent"] else client,
        state(session),
        str(session["requests"]),
        f"{latest_tokens(session):,}",
        f"{cached_share(session):.0%}" if session["total"]["prompt_tokens"] else "-",
        session["held"]["tier"] if session["held"] else "-",
        miss["reason"] if miss else "-",
        session["model"] or "-",
    )
