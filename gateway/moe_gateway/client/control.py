"""Asks a running gateway. It needs only the standard library, so that commands start quickly."""

import contextlib
import json
from collections.abc import Iterator
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any, NoReturn

from moe_engine.errors import UserError
from moe_gateway.client.address import SUFFIX, connect, is_live, listener_pid, socket_path
from moe_gateway.config import folders

ANSWER_SECONDS = 10


class Refusal(UserError):
    """The gateway has answered, and done nothing."""


class _Answer(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        raise UserError(f"the running gateway does not tell {key!r}; restart it after an upgrade")


class Control:
    """A client of the control socket. It finds the gateway anew for each request, so that it
    outlives a restart."""

    def __init__(self, port: int | None = None, folder: Path | None = None) -> None:
        self._port = port
        self._folder = folder or folders.runtime_dir()

    @classmethod
    def of_process(cls, pid: int) -> "Control":
        """The client of one gateway, among any others that are running."""
        for path in cls().sockets():
            if listener_pid(path) == pid:
                return cls(int(path.stem))
        raise UserError("the gateway has no control socket; restart it")

    def ask(
        self, method: str, route: str, body: object = None, seconds: float = ANSWER_SECONDS
    ) -> Any:
        """Sends a request and returns the answer's JSON. Raises UserError if the gateway is away or
        refuses."""
        path = self._find()
        with contextlib.closing(HTTPConnection("localhost")) as connection, _explained(path):
            connection.sock = connect(path, seconds)
            return json.load(_exchange(connection, method, route, body), object_hook=_Answer)

    @contextlib.contextmanager
    def held(self, reason: str, urgent: bool = False, only_on_gpu: bool = False) -> Iterator[None]:
        """Enters once the engine has saved its checkpoints and exited. Requests then wait until the
        block or this process ends. `reason` completes "the engine is stopped while …". An urgent
        hold ends the replies in flight, and any other waits for them."""
        path = self._find()
        body = {"reason": reason, "urgent": urgent, "only_on_gpu": only_on_gpu}
        with contextlib.closing(HTTPConnection("localhost")) as connection:
            with _explained(path):
                connection.sock = connect(path, ANSWER_SECONDS)
                connection.sock.settimeout(None)
                response = _exchange(connection, "POST", "/hold", body)
            with response:
                yield

    def describe(self) -> dict[str, Any] | None:
        """What /settings says, or None if no gateway runs and no port was named."""
        if self._port is None and not self.sockets():
            return None
        described: dict[str, Any] = self.ask("GET", "/settings")
        return described

    def sockets(self) -> list[Path]:
        """Lists the control sockets of the gateways that are running."""
        return sorted(filter(is_live, self._folder.glob(f"*{SUFFIX}")))

    def _find(self) -> Path:
        if self._port is not None:
            return socket_path(self._folder, self._port)
        folder = self._folder
        live = self.sockets()
        if not live:
            raise UserError(f"no gateway has a control socket in {folder}; start moe-gateway")
        if len(live) > 1:
            ports = ", ".join(path.stem for path in live)
            raise UserError(f"gateways are running on the ports {ports}; choose one with --port")
        return live[0]


def _exchange(connection: HTTPConnection, method: str, route: str, body: object) -> HTTPResponse:
    connection.request(method, route, None if body is None else json.dumps(body).encode())
    response = connection.getresponse()
    if response.status >= 400:
        raise Refusal(json.load(response)["error"])
    return response


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, HTTPException, ValueError) as error:
        why = getattr(error, "strerror", None) or error
        raise UserError(f"no answer at {path} ({why}); check that moe-gateway runs") from None
