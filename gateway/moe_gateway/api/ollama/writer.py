"""A reply as lines of JSON, and as one object."""

import re
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from io import StringIO

import msgspec

from moe_gateway.api.errors import ApiError
from moe_gateway.api.exchange import Framer, Writer, new_id
from moe_gateway.api.json_output import json_pieces
from moe_gateway.api.logprobs import LogprobTable, UnsentLogprobs
from moe_gateway.api.ollama.history import History
from moe_gateway.api.ollama.request import GenerateRequest, OllamaRequest
from moe_gateway.json_input import Json
from moe_gateway.replies import Content, Reasoning, ToolCall
from moe_gateway.serving.model import ServedModel
from moe_gateway.serving.reply_stream import Done, Event, Sampled

# JSON allows these inside a string, but Python's clients end a line at each.
_LINE_ENDS = re.compile("\x85|\u2028|\u2029".encode())


def error_body(error: ApiError) -> Json:
    return {"error": error.message}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def tagged(name: str) -> str:
    """A model's name as Ollama lists it. Some clients add the tag before they look a name up."""
    return name if ":" in name else f"{name}:latest"


class LineFramer(Framer):
    """Every line is a whole reply object, since clients decode each into the same type."""

    content_type = b"application/x-ndjson"

    def __init__(self, model_name: str, request: OllamaRequest) -> None:
        self._model_name = request.model if request.model == tagged(model_name) else model_name
        self._is_chat = not isinstance(request, GenerateRequest)

    def heartbeat(self) -> Iterator[Json]:
        yield self.line()

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield error_body(error)

    def encode(self, frames: Iterable[Json]) -> Iterator[bytes]:
        for frame in frames:
            for piece in json_pieces(frame):
                yield _LINE_ENDS.sub(lambda end: b"\\u%04x" % ord(end[0].decode()), piece)
            yield b"\n"

    def line(self, content: str = "", **parts: object) -> Json:
        """`parts` stand beside the content, unless they are empty."""
        parts = {name: part for name, part in parts.items() if part}
        said: Json = {"response": content, **parts}
        if self._is_chat:
            said = {"message": {"role": "assistant", "content": content, **parts}}
        created_at = timestamp(time.time())
        return {"model": self._model_name, "created_at": created_at, **said, "done": False}

    def last_line(self, reason: str, content: str = "", **parts: object) -> Json:
        return self.line(content, **parts) | {"done": True, "done_reason": reason}


class LineWriter(LineFramer, Writer):
    def __init__(
        self,
        model: ServedModel,
        request: OllamaRequest,
        is_raw: bool = False,
        history: History | None = None,
    ) -> None:
        super().__init__(model.name, request)
        vocabulary = model.tokenizer.vocabulary
        self._received_at = request.received_at
        self._shows_reasoning = request.shows_reasoning
        self._is_raw = is_raw
        self._history = history
        self._call_count = 0
        self._unsent_logprobs = UnsentLogprobs(vocabulary)
        self._content = StringIO()  # for `body` and the history
        # For `body` alone.
        self._thinking = StringIO()
        self._calls: list[Json] = []
        self._logprobs = LogprobTable(vocabulary)

    def feed(self, event: Event) -> Iterator[Json]:
        match event:
            case Sampled():
                yield from self._sampled(event)
            case Reasoning() if not self._shows_reasoning:
                pass
            case Reasoning() if self.keeps_body:
                self._thinking.write(event.text)
            case Reasoning():
                yield self._with_logprobs(self.line(thinking=event.text))
            case Content():
                if self.keeps_body or self._history:
                    self._content.write(event.text)
                yield self._with_logprobs(self.line(event.text))
            case ToolCall() if self.keeps_body:
                self._calls.append(self._call(event))
            case ToolCall():
                yield self._with_logprobs(self.line(tool_calls=[self._call(event)]))
            case Done() if not self.keeps_body:
                yield self._with_logprobs(self._ending(event))

    def body(self, done: Done) -> Json:
        content = self._content.getvalue()
        body = self._ending(
            done, content, thinking=self._thinking.getvalue(), tool_calls=self._calls
        )
        return body | {"logprobs": self._logprobs.entries()} if self._logprobs else body

    def _sampled(self, event: Sampled) -> Iterator[Json]:
        if event.logprobs and self.keeps_body:
            self._logprobs.append(event.token, event.logprobs)
        elif event.logprobs:
            if self._unsent_logprobs.full:
                yield self._with_logprobs(self.line())
            self._unsent_logprobs.append(event.token, event.logprobs)
        if self._is_raw and event.text:
            yield from self.feed(Content(event.text))

    def _with_logprobs(self, line: Json) -> Json:
        unsent = self._unsent_logprobs.take()
        return line | {"logprobs": unsent} if unsent else line

    def _call(self, call: ToolCall) -> Json:
        # In valid JSON a line break is only ever white space.
        arguments = msgspec.Raw(re.sub("[\r\n]", " ", call.arguments))
        function = {"index": self._call_count, "name": call.name, "arguments": arguments}
        self._call_count += 1
        return {"id": new_id("call_"), "function": function}

    def _ending(self, done: Done, content: str = "", **parts: object) -> Json:
        line = self.last_line("length" if done.reason == "length" else "stop", content, **parts)
        if self._history:
            line["context"] = self._history.context(self._content.getvalue())
        working = done.prompt_seconds + done.decode_seconds
        total = max(time.monotonic() - self._received_at, working)
        return line | {
            "total_duration": _nanoseconds(total),
            "load_duration": _nanoseconds(total - working),  # all waiting, for a load or a turn
            "prompt_eval_count": done.prompt_tokens,
            "prompt_eval_cached_count": done.cached_tokens,
            "prompt_eval_duration": _nanoseconds(done.prompt_seconds),
            "eval_count": done.output_tokens,
            "eval_duration": _nanoseconds(done.decode_seconds),
        }


def _nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # clients divide by it
