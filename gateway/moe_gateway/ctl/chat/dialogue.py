"""One conversation with the gateway, which is kept in memory only."""

import contextlib
import time
from collections.abc import Generator
from dataclasses import dataclass, field

from moe_engine.errors import UserError
from moe_gateway.client.public_api import (
    ErrorStatus,
    ListedModel,
    PublicApi,
    choose_model,
    error_message,
    events,
)
from moe_gateway.ctl.chat.screen import Screen, notice
from moe_gateway.json_input import Json

POLL_SECONDS = 0.5


@dataclass
class Dialogue:
    server: PublicApi
    system: str = ""
    think: bool | None = None
    model: str = ""
    turns: list[Json] = field(default_factory=list)

    def models(self) -> list[ListedModel]:
        """The gateway's models, once it has loaded its first."""
        told = False
        while True:
            try:
                return self.server.models()
            except ErrorStatus as refusal:
                if refusal.status != 503:
                    raise
                if not told:
                    notice(f"Waiting, since {refusal}")
                told = True
            time.sleep(POLL_SECONDS)

    def choose(self, name: str) -> None:
        """Chooses a model by its name, or the default one for none."""
        self.model = choose_model(name, self.models()).name

    def ask(self, text: str) -> None:
        """Shows the reply. Whatever was shown of an answer stays in the conversation, also when it
        fails or is interrupted. A question without any answer does not."""
        question = {"role": "user", "content": text}
        reply = {"role": "assistant", "content": "", "reasoning_content": ""}
        screen = Screen()
        ending = None
        try:
            with contextlib.closing(self._choices(question)) as choices:
                for choice in choices:
                    delta = choice["delta"]
                    for name in ("reasoning_content", "content"):
                        reply[name] += delta.get(name) or ""
                    screen.reasoning(delta.get("reasoning_content") or "")
                    screen.answer(delta.get("content") or "")
                    ending = choice.get("finish_reason") or ending
        finally:
            if reply["content"]:
                self.turns += [question, reply]
            screen.end()
        if ending is None:
            raise UserError("the gateway broke off the reply; see its log")
        if ending == "length":
            notice("The reply is cut off, by sampling.max_tokens or by a full context.")

    def _choices(self, question: Json) -> Generator[Json, None, None]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        body: Json = {"model": self.model, "messages": [*system, *self.turns, question]}
        if self.think is not None:
            body["enable_thinking"] = self.think
        with self.server.open("/v1/chat/completions", body | {"stream": True}) as response:
            for event in events(response):
                if "error" in event:
                    raise UserError(f"the reply failed: {error_message(event)}")
                yield from event["choices"]
