"""The one event stream that every API renders: a reply, as it comes out of the engine."""

from collections.abc import Iterator
from dataclasses import dataclass
from io import StringIO

import msgspec

from moe_engine import protocol
from moe_engine.text.stop_strings import AnswerStops
from moe_engine.text.tokenizer import StreamDecoder
from moe_engine.text.vocabulary import Vocabulary
from moe_gateway.replies import Content, FinishReason, ReplyEvent, ToolCall, finish_reason
from moe_gateway.replies.schemas.validation import Validator
from moe_gateway.serving.line_limits import LineScanner
from moe_gateway.serving.prepared_request import PreparedRequest
from moe_gateway.workers.record import JobEvent, RequestRecord


@dataclass(frozen=True)
class Sampled:
    """One generated token, before the parser. End and stop tokens are counted but not shown."""

    token: int
    logprobs: protocol.Logprobs | None
    text: str  # what became safe to show with it


@dataclass(frozen=True)
class Done:
    reason: FinishReason
    stop_string: str | None
    prompt_tokens: int  # the cached ones included
    cached_tokens: int
    output_tokens: int  # the reasoning included
    reasoning_tokens: int
    prompt_seconds: float
    decode_seconds: float
    dropped_call: bool = False  # the tokens hold a call, or a part of one, that was not sent

    def timings(self) -> dict[str, float]:
        """The timings under llama-server's names. Prefill yields the first token, so the decode
        rate leaves it out."""
        prefilled = self.prompt_tokens - self.cached_tokens
        steps = max(self.output_tokens - 1, 0)
        return {
            "cache_n": self.cached_tokens,
            "prompt_n": prefilled,
            **_rates("prompt", prefilled, self.prompt_seconds),
            "predicted_n": self.output_tokens,
            **_rates("predicted", steps, self.decode_seconds),
        }


@dataclass(frozen=True)
class Failed:
    message: str
    refused: bool = False
    detail: str = ""  # follows the message for the client, but not in the log: it may quote keys


Event = protocol.Progress | Sampled | ReplyEvent | Done | Failed


class ReplyStream:
    """Translates one job's events. The last result is `Done` or `Failed`."""

    def __init__(
        self, prepared: PreparedRequest, record: RequestRecord, vocabulary: Vocabulary
    ) -> None:
        demands = prepared.demands
        self._record = record
        self._parser = prepared.parser
        self._demands = demands
        self._stop_tokens = prepared.options.stop_tokens
        self._has_grammar = prepared.guidance.grammar is not None
        self._strict_tools = {tool.name for tool in demands.tools if tool.strict}
        self._end_tokens = vocabulary.end_tokens
        self._decoder = StreamDecoder(vocabulary)
        self._scanner = AnswerStops(prepared.options.stop_strings, prepared.guidance.reasoning)
        self._lines = prepared.line_limits and LineScanner(prepared.line_limits)
        self._answer = StringIO()  # kept only to be checked against a response schema
        self._reasoning_tokens = 0
        self._saw_end_token = False
        self._has_calls = False
        self._dropped_call = False
        self._failed = False

    @property
    def is_complete(self) -> bool:
        """Whether a limit that the engine knows nothing of has ended the reply."""
        return bool(self._lines and self._lines.has_ended)

    def feed(self, event: JobEvent) -> Iterator[Event]:
        if self._failed:
            return
        for result in self._translate(event):
            yield result
            if isinstance(result, Failed):
                self._failed = True
                return

    def _translate(self, event: JobEvent) -> Iterator[Event]:
        match event:
            case protocol.Token():
                yield from self._token(event)
            case protocol.Progress():
                yield event
            case protocol.Finished(reason="error" | "cancelled"):
                yield Failed(event.detail or "the request was cancelled", event.refused)
            case protocol.Finished():
                yield from self._finish(event)

    def _token(self, event: protocol.Token) -> Iterator[Event]:
        self._saw_end_token = event.token in self._end_tokens
        if self._saw_end_token or event.token in self._stop_tokens or self.is_complete:
            return
        text = self._limited(self._scanner.feed(event.token, self._decoder.feed(event.token)))
        yield Sampled(event.token, event.logprobs, text)
        if self._parser:
            if self._parser.in_reasoning:
                self._reasoning_tokens += 1
            yield from self._checked(self._parser.feed(text))
        else:
            self._keep(text)

    def _finish(self, event: protocol.Finished) -> Iterator[Event]:
        tail = self._limited(self._scanner.finish(self._decoder.flush()))
        if self.is_complete:
            event = msgspec.structs.replace(event, reason="length")
        complete = event.reason == "eos" and self._scanner.found is None
        if self._parser:
            cut_off = not complete or self._grammar_cut_in()
            yield from self._checked(self._parser.feed(tail) + self._parser.finish(cut_off))
            self._dropped_call |= self._parser.dropped_call
        elif tail:
            yield from self._checked([Content(tail)])
        # A stop string ends the reply with the same finish reason as the model does.
        looks_whole = event.reason != "length"
        if looks_whole and (failure := self._unmet_demand(complete)):
            yield failure
            return
        yield Done(
            reason=finish_reason(event.reason == "length", self._has_calls),
            stop_string=event.detail if event.reason == "stop_string" else None,
            prompt_tokens=self._record.prompt_tokens,
            cached_tokens=self._record.cached_tokens,
            output_tokens=self._record.output_tokens,
            reasoning_tokens=self._reasoning_tokens,
            prompt_seconds=self._record.prefill_seconds,
            decode_seconds=self._record.decode_seconds,
            dropped_call=self._dropped_call,
        )

    def _limited(self, text: str) -> str:
        seconds = self._record.advanced_at - self._record.first_token_at
        return self._lines.feed(text, seconds) if self._lines else text

    def _grammar_cut_in(self) -> bool:
        """Whether a grammar ended free text after a call, which may have been a mere mention."""
        free_text = not self._demands.must_call and self._demands.response_schema is None
        return free_text and self._has_grammar and not self._saw_end_token

    def _checked(self, events: list[ReplyEvent]) -> Iterator[Event]:
        """Passes on the events, and drops or fails calls that break the request's demands. No
        grammar shapes a call in the reasoning, and none enforces every schema."""
        several = self._demands.parallel_calls and self._demands.tool_name is None
        for event in events:
            if isinstance(event, Content):
                self._keep(event.text)
            if not isinstance(event, ToolCall):
                yield event
            elif self._has_calls and not several:
                self._dropped_call = True
            elif failure := self._fault(event):
                yield failure
            else:
                self._has_calls = True
                yield event

    def _keep(self, text: str) -> None:
        if self._demands.response_schema is not None:
            self._answer.write(text)

    def _fault(self, call: ToolCall) -> Failed | None:
        if self._demands.tool_name not in (None, call.name):
            return Failed("the model called another tool than tool_choice names; try again")
        if call.problem and call.name in self._strict_tools:
            return Failed(
                "the model's call does not fit the schema of its strict tool; try again, or "
                "simplify the schema",
                detail=f" (in the arguments of {call.name!r}, {call.problem})",
            )
        return None

    def _unmet_demand(self, ended_by_itself: bool) -> Failed | None:
        if self._has_calls:
            return None
        if self._demands.must_call and ended_by_itself:
            return Failed("the model made no valid call, which tool_choice requires; try again")
        schema = self._demands.response_schema
        if schema is not None and (problem := Validator().problem(schema, self._answer.getvalue())):
            return Failed(
                "the model's reply does not fit the response format; try again, or simplify the "
                "schema",
                detail=f" ({problem})",
            )
        return None


def _rates(name: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{name}_ms": seconds * 1000,
        f"{name}_per_token_ms": seconds * 1000 / tokens if tokens else 0.0,
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }
