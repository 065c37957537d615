"""Asks a server's HTTP API, as any client would. It needs only the standard library."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any, ClassVar, NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from moe_engine.errors import UserError


class ErrorStatus(UserError):
    """The server has answered with an error status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class ListedModel(NamedTuple):
    name: str
    context: int
    sees: bool = False  # it reads images
    aliases: tuple[str, ...] = ()


class PublicApi:
    remedies: ClassVar[Mapping[int, str]] = {  # by status
        400: "",
        401: "give its key with --api-key",
        403: "",
        404: "check the URL",
        503: "",
    }

    def __init__(self, url: str, api_key: str = "", silence_seconds: float = 1800) -> None:
        url = url.strip()
        self.root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self.root)
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UserError(f"{url!r} is no web address; write it like http://127.0.0.1:8090")
        self.is_local = parts.hostname in ("127.0.0.1", "localhost", "::1")
        self._opener = build_opener(ProxyHandler({} if self.is_local else None))
        self._silence_seconds = silence_seconds
        self._headers = {"Content-Type": "application/json", "User-Agent": "moe-ctl"}
        if api_key := api_key.strip():
            if not (api_key.isascii() and api_key.isprintable()):
                raise UserError("the API key holds characters that HTTP cannot send; check it")
            self._headers["Authorization"] = f"Bearer {api_key}"

    def models(self) -> list[ListedModel]:
        """A gateway's models, the default first."""
        with self.open("/v1/models") as response:
            models = json.load(response)["data"]
            default_context = int(models[0]["context_length"])
            return [
                ListedModel(
                    name=str(model["id"]),
                    context=int(model.get("context_length") or default_context),
                    sees="image" in model.get("architecture", {}).get("input_modalities", ()),
                    aliases=tuple(map(str, model.get("aliases", ()))),
                )
                for model in models
            ]

    @contextmanager
    def open(self, path: str, body: object = None) -> Iterator[HTTPResponse]:
        """Opens a request. Whatever goes wrong, while reading the reply too, becomes a
        UserError."""
        url = self.root + path
        data = None if body is None else json.dumps(body).encode()
        try:
            request = Request(url, data)
            for name, value in self._headers.items():
                request.add_unredirected_header(name, value)  # the key is for this server alone
            with self._opener.open(request, timeout=self._silence_seconds) as response:
                yield response
        except HTTPError as error:
            with error:
                said = f"{url} answered {error.code}: {error_message(error.read(4096))}"
            remedy = self.remedies.get(error.code, "see its log")
            raise ErrorStatus(f"{said}; {remedy}" if remedy else said, error.code) from None
        except (OSError, HTTPException) as error:
            why = str(getattr(error, "reason", error))
            raise UserError(f"{url} gave no answer ({why!r}); start it or check the URL") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UserError(f"{url} does not answer as OpenAI's API does; check the URL") from None


def choose_model(name: str, listed: Sequence[ListedModel]) -> ListedModel:
    """Finds a model in a gateway's list, or the default for no name. The gateway itself would
    answer for an unknown name with its default model."""
    if not name:
        return listed[0]
    names = [(model.name, model) for model in listed]
    names += [(alias, model) for model in listed for alias in model.aliases]
    for spelling in (str, str.lower):
        for known, model in names:
            if spelling(known) in (spelling(name), spelling(f"{name}:latest")):
                return model
    choices = ", ".join(repr(model.name) for model in listed)
    raise UserError(f"there is no model {name!r}; choose one of {choices}")


def events(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    for line in response:
        field, _, data = line.strip().partition(b":")
        if field == b"data" and data.strip() != b"[DONE]":
            yield json.loads(data)


def error_message(reply: Any) -> str:
    """Extracts a server's error message, quoted so that it stays one harmless line."""
    try:
        reply = json.loads(reply) if isinstance(reply, bytes) else reply
        reply = reply["error"]["message"]
    except (ValueError, LookupError, TypeError):
        pass
    return repr((reply.decode(errors="replace") if isinstance(reply, bytes) else str(reply))[:300])
