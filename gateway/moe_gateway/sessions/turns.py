"""The turns that we generated, so that each comes back as the tokens that were sampled."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import msgspec

from moe_gateway.conversation import Conversation, Message
from moe_gateway.prompts.history import split_inline_reasoning
from moe_gateway.sessions.outline import Outline, digest


class Turn(msgspec.Struct, frozen=True, array_like=True):
    place: bytes  # stands for the turn's text and calls, and for every message before it
    reasoning: bytes  # a digest; empty if it had none
    tokens: bytes  # int32, from the turn's first token up to its end token

    @classmethod
    def of(cls, scope: str, outline: Outline, reasoning: str, tokens: Iterable[int]) -> "Turn":
        """`outline` ends with the turn."""
        *_, place = _places(scope, outline)
        return cls(place, _reasoning_digest(reasoning), array("i", tokens).tobytes())


Recall = Callable[[bytes, bytes], Turn | None]


class TurnIndex:
    """Planning threads may `recall` while the event loop adds."""

    def __init__(self, turns: Iterable[Turn] = ()) -> None:
        self._turns: dict[tuple[bytes, bytes], Turn] = {}
        for turn in turns:
            self.add(turn)

    def add(self, turn: Turn) -> None:
        """A client that returns no reasoning has dropped it, not changed it."""
        self._turns[turn.place, turn.reasoning] = self._turns[turn.place, b""] = turn

    def recall(self, place: bytes, reasoning: bytes) -> Turn | None:
        return self._turns.get((place, reasoning))


def restore_turns(
    conversation: Conversation, outline: Outline, scope: str, recall: Recall, preserve: bool
) -> tuple[Conversation, list[Turn]]:
    """Without `preserve`, reasoning from before the last user message is left to the template."""
    messages, found = list(conversation.messages), []
    last_user = max((at for at, m in enumerate(messages) if m.role == "user"), default=0)
    for at, place in enumerate(_places(scope, outline), len(messages) - len(outline.messages)):
        message = messages[at]
        turn = recall(place, _returned_reasoning(message)) if message.role == "assistant" else None
        if turn and (preserve or at > last_user or not turn.reasoning):
            messages[at] = replace(message, sampled=tuple(array("i", turn.tokens)))
            found.append(turn)
    return replace(conversation, messages=messages), found


def _places(scope: str, outline: Outline) -> Iterator[bytes]:
    place = digest(scope)
    for _, message in outline.messages:
        yield (place := digest((place + message).hex()))


def _returned_reasoning(message: Message) -> bytes:
    return _reasoning_digest(split_inline_reasoning(message).reasoning)


def _reasoning_digest(text: str) -> bytes:
    return digest(text.strip()) if text.strip() else b""
