"""`moe-ctl requests --follow`: prints what the model writes, as it writes it."""

import time

from moe_gateway.client.control import Control, Refusal
from moe_gateway.client.request_wording import result
from moe_gateway.json_input import Json
from moe_gateway.terminal import printable, printable_lines

POLL_SECONDS = 0.1


class Follower:
    """Requests that run together take turns, each under its heading, as files do in `tail -f`."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._positions: dict[int, int] = {}  # in each open request's output, by its id
        self._under_heading: int | None = None
        self._in_line = False

    def follow_one(self, query: str) -> None:
        """Follows the request that the URL query names, until it ends."""
        request = self._control.ask("GET", f"/requests/output?{query}")["request"]
        self._positions[request["id"]] = 0
        while self._print_news():
            time.sleep(POLL_SECONDS)

    def follow_all(self) -> None:
        """Follows the running requests and all later ones, until it is interrupted."""
        listed = self._control.ask("GET", "/requests")["requests"]
        newest = listed[0]["id"] if listed else 0
        self._positions = {r["id"]: 0 for r in reversed(listed) if not r["ended"]}
        while True:
            self._print_news()
            time.sleep(POLL_SECONDS)
            for request in self._control.ask("GET", f"/requests?after={newest}")["requests"][::-1]:
                newest = request["id"]
                self._positions[newest] = 0

    def _print_news(self) -> bool:
        """Returns whether any request is still open."""
        for id, position in list(self._positions.items()):
            try:
                answer = self._control.ask("GET", f"/requests/output?id={id}&from={position}")
            except Refusal:
                self._end(id, "dropped")
                continue
            request = answer["request"]
            self._positions[id] = answer["next"]
            if answer["output"]:
                self._head(request)
                print(printable_lines(answer["output"]), end="", flush=True)
                self._in_line = not answer["output"].endswith("\n")
            if request["ended"] and not answer["more"]:
                self._head(request)
                lost = request["output_tokens"] and not request["has_text"]
                self._end(id, result(request) + (" (its text did not fit)" if lost else ""))
        return bool(self._positions)

    def _head(self, request: Json) -> None:
        if self._under_heading != request["id"]:
            self._under_heading = request["id"]
            self._rule(f"request {request['id']}: {request['client'] or '-'} {request['route']}")

    def _end(self, id: int, how: str) -> None:
        del self._positions[id]
        self._under_heading = None
        self._rule(f"request {id} {how}")

    def _rule(self, words: str) -> None:
        print("\n" * self._in_line + printable(f"--- {words} ---"), flush=True)
        self._in_line = False
