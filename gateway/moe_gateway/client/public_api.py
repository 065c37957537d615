"""Asks a server's HTTP API, as any client would. It needs only the standard library."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any, ClassVar
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from moe_engine.errors import UserError


class ErrorStatus(UserError):
    """The server has answered with an error status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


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
        self._headers = {"Content-Type": "application/json"}
        if api_key := api_key.strip():
            if not (api_key.isascii() and api_key.isprintable()):
                raise UserError("the API key holds characters that HTTP cannot send; check it")
            self._headers["Authorization"] = f"Bearer {api_key}"

    def contexts(self) -> dict[str, int]:
        """The context of each of a gateway's models, by its name. The default model comes first."""
        with self.open("/v1/models") as response:
            models = json.load(response)["data"]
            default = int(models[0]["context_length"])
            return {str(m["id"]): int(m.get("context_length") or default) for m in models}

    def seeing_models(self) -> list[str]:
        """The names of those of a gateway's models that read images."""
        with self.open("/v1/models") as response:
            models = json.load(response)["data"]
            inputs = {
                m["id"]: m.get("architecture", {}).get("input_modalities", ()) for m in models
            }
            return [str(name) for name, kinds in inputs.items() if "image" in kinds]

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


def listed_name(name: str, listed: Mapping[str, int]) -> str:
    """Finds a model in a gateway's list. The gateway itself would answer for an unknown name with
    its default model."""
    for spelling in (str, str.lower):
        for known in listed:
            if spelling(known) in (spelling(name), spelling(f"{name}:latest")):
                return known
    raise UserError(f"there is no model {name!r}; choose one of {', '.join(map(repr, listed))}")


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
