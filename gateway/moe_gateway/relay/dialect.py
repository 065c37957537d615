"""What the relay needs of a serving engine's API: token ids in, token ids out."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

import msgspec

from moe_engine.protocol import Logprobs, Sampling
from moe_engine.vocabulary import Vocabulary
from moe_gateway.relay.link import Json, UpstreamError

T = TypeVar("T")


@dataclass(frozen=True)
class Ask:
    """One request to the upstream. A reply that is steered takes several."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    ignore_eos: bool
    top_logprobs: int | None
    scope: str  # requests with different ones must not share the upstream's prompt cache


@dataclass(frozen=True)
class Chunk:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs | None] = field(default_factory=list)  # empty, or one for each token
    cached_tokens: int | None = None
    done_tokens: int | None = None  # of the prompt
    finish: Literal["stop", "length"] | None = None


class Dialect(ABC):
    name: ClassVar[str]
    route: ClassVar[str]
    spare_tokens: ClassVar[int] = 0  # of the context that it states, but will not fill

    def __init__(self, model: str, vocabulary: Vocabulary) -> None:
        self.model, self.vocabulary = model, vocabulary

    @abstractmethod
    def body(self, ask: Ask) -> Json:
        """States every sampling setting, since each engine has its own defaults."""

    @abstractmethod
    def chunk(self, event: Json, seen: int) -> Chunk:
        """`seen` tokens came before this event. Raises UpstreamError."""

    def tokenize_body(self, text: str) -> Json:
        return {"model": self.model, "prompt": text, "add_special_tokens": False}

    def read(self, event: Json, kind: type[T]) -> T:
        try:
            return msgspec.convert(event, kind)
        except msgspec.ValidationError as error:
            raise UpstreamError(
                f"does not answer as {self.name} does ({error}); check engine.api"
            ) from None

    def stop_tokens(self, ask: Ask) -> list[int]:
        return [] if ask.ignore_eos else sorted(self.vocabulary.end_tokens)


def shared_sampling(sampling: Sampling) -> dict[str, Any]:
    """The fields that all three spell alike."""
    return {
        "temperature": sampling.temperature,
        "top_k": sampling.top_k or -1,
        "top_p": max(sampling.top_p, 1e-6),  # vLLM and SGLang refuse 0
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
    }


def clamped_bias(sampling: Sampling) -> dict[str, float]:
    """JSON has no infinity, and vLLM takes no more than this."""
    return {
        str(token): max(-100.0, min(bias, 100.0)) for token, bias in sampling.logit_bias.items()
    }


def finish_of(reason: str | None, message: str | None = None) -> Literal["stop", "length"] | None:
    match reason:
        case None:
            return None
        case "stop":
            return "stop"
        case "length":
            return "length"
    raise UpstreamError(f"gave up the reply ({ascii(message or reason)[1:-1][:300]}); try again")
