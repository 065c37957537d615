"""A reply as chat completion chunks, and as one completion."""

from collections.abc import Iterator
from io import StringIO

from moe_gateway.api.exchange import new_id
from moe_gateway.api.logprobs import LogprobTable, UnsentLogprobs
from moe_gateway.api.openai_stream import ChoiceFramer, ChoiceWriter, StreamOptions
from moe_gateway.json_input import Json
from moe_gateway.replies import Content, Reasoning, ToolCall
from moe_gateway.serving.model import ServedModel
from moe_gateway.serving.reply_stream import Done, Event, Sampled


class ChatFramer(ChoiceFramer):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"

    def start(self) -> Iterator[Json]:
        yield self.chunk({"delta": {"role": "assistant", "content": ""}})

    def heartbeat(self) -> Iterator[Json]:
        yield self.chunk({"delta": {}})


class ChatWriter(ChoiceWriter, ChatFramer):
    body_object = "chat.completion"

    def __init__(self, model: ServedModel, options: StreamOptions, shows_reasoning: bool) -> None:
        super().__init__(model, options)
        self._shows_reasoning = shows_reasoning
        self._call_count = 0
        self._unsent_logprobs = UnsentLogprobs(self.vocabulary)
        # For `body` alone.
        self._reasoning = StringIO()
        self._content = StringIO()
        self._calls: list[Json] = []
        self._logprobs = LogprobTable(self.vocabulary)

    def heartbeat(self) -> Iterator[Json]:
        yield self.chunk(self._delta())

    def feed(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Reasoning) and not self._shows_reasoning:
            return
        if self.keeps_body:
            self._keep(event)
        match event:
            case Sampled() if event.logprobs:
                if self._unsent_logprobs.full:
                    yield self.chunk(self._delta())
                self._unsent_logprobs.append(event.token, event.logprobs)
            case Reasoning():
                yield self.chunk(self._delta(reasoning_content=event.text))
            case Content():
                yield self.chunk(self._delta(content=event.text))
            case ToolCall():
                call = {"index": self._call_count, **_call(event)}
                self._call_count += 1
                yield self.chunk(self._delta(tool_calls=[call]))
            case Done():
                yield from self.last_chunks(self._delta(), event)

    def body(self, done: Done) -> Json:
        content = self._content.getvalue() or (None if self._calls else "")
        message: Json = {"role": "assistant", "content": content}
        if reasoning := self._reasoning.getvalue():
            message["reasoning_content"] = reasoning
        if self._calls:
            message["tool_calls"] = self._calls
        logprobs = {"content": self._logprobs.entries()} if self._logprobs else None
        return self.whole({"message": message, "logprobs": logprobs}, done)

    def _keep(self, event: Event) -> None:
        match event:
            case Sampled() if event.logprobs:
                self._logprobs.append(event.token, event.logprobs)
            case Reasoning():
                self._reasoning.write(event.text)
            case Content():
                self._content.write(event.text)
            case ToolCall():
                self._calls.append(_call(event))

    def _delta(self, **delta: object) -> Json:
        unsent = self._unsent_logprobs.take()
        return {"delta": delta, "logprobs": {"content": unsent}} if unsent else {"delta": delta}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": new_id("call_"), "type": "function", "function": function}
