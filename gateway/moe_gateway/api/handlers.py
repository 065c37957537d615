"""The kinds of POST route, by what each needs of its model."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from moe_gateway.api.exchange import Framer, Reply
from moe_gateway.api.fields.bodies import Fields
from moe_gateway.json_input import Json
from moe_gateway.library.entry import Entry
from moe_gateway.serving.deployments import Deployments
from moe_gateway.serving.model import ServedModel
from moe_gateway.serving.request_builder import ContextOverflow, RequestBuilder

F = TypeVar("F", bound=Fields)


def refuse_as_overflow(tokens: int, context: int) -> Json:
    raise ContextOverflow(tokens, context)


@dataclass(frozen=True)
class PromptHandler(Generic[F]):
    """A route that makes a prompt of its request."""

    kind: type[F]
    handle: Callable[[RequestBuilder, F], Reply | Json]
    # Answers in its place, from an estimate of the tokens and the context, if the text is past
    # its limit.
    if_too_long: Callable[[int, int], Json] = refuse_as_overflow
    # From the model's name, what writes a stream while the model is not loaded.
    waiting: Callable[[str, F], Framer] | None = None
    # Runs before the request joins the queue for its model. It may answer in `handle`'s place.
    shortcut: Callable[[Deployments, Entry, F], Awaitable[Json | None]] | None = None


@dataclass(frozen=True)
class TokenizerHandler(Generic[F]):
    """A route that needs only the model's tokenizer. Its fields have limits of their own."""

    kind: type[F]
    handle: Callable[[ServedModel, F], Json]


@dataclass(frozen=True)
class LibraryHandler(Generic[F]):
    """A route that tells of a model, and does not load it."""

    kind: type[F]
    handle: Callable[[Deployments, Entry, F], Awaitable[Json]]


Handler = PromptHandler[Any] | TokenizerHandler[Any] | LibraryHandler[Any]
