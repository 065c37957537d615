"""A session as a row. Its client chose some of the text, so all of it is made printable."""

from collections.abc import Callable
from typing import Any, NamedTuple

from moe_gateway.client.session_wording import cached_share, client_name, latest_tokens
from moe_gateway.json_input import Json
from moe_gateway.terminal import printable

_STATES = ("decoding", "reading", "queued", "idle")


class Column(NamedTuple):
    width: int  # 0 takes what is left
    text: Callable[[Json], str]
    order: Callable[[Json], Any] | None = None  # the text's, unless given
    narrow: bool = True  # it shows in a narrow terminal too


def _client(session: Json) -> str:
    name = client_name(session)
    return f"↳{name}" if session["parent"] else name


COLUMNS = {
    "session": Column(8, lambda s: s["id"]),
    "client": Column(10, _client),
    "name": Column(20, lambda s: s["name"] or "-", narrow=False),
    "state": Column(8, lambda s: s["state"], lambda s: (_STATES.index(s["state"]), -s["used_at"])),
    "requests": Column(9, lambda s: f"{s['requests']:,}", lambda s: -s["requests"], narrow=False),
    "tokens": Column(
        7,
        lambda s: f"{latest_tokens(s):,}" if latest_tokens(s) else "-",
        lambda s: -latest_tokens(s),
    ),
    "cached": Column(
        7,
        lambda s: f"{cached_share(s):.0%}" if latest_tokens(s) else "-",
        lambda s: -cached_share(s),
    ),
    "held in": Column(8, lambda s: s["held"]["tier"] if s["held"] else "-", narrow=False),
    "last miss": Column(
        0,
        lambda s: s["last_miss"]["reason"] if s["last_miss"] else "-",
        lambda s: -s["last_miss"]["at"] if s["last_miss"] else 0,
    ),
}


def cells(session: Json) -> list[str]:
    return [printable(column.text(session)) for column in COLUMNS.values()]
