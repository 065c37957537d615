"""Replies and stream events, validated strictly by the SDKs' own types."""

import base64
import json

import pytest
from anthropic import types as anthropic
from anthropic.types import beta
from openai import types as openai
from openai.types import chat, responses
from pydantic import TypeAdapter

from tests.support.fixtures.gateways import CONTEXT
from tests.support.gateway.harness import (
    CHAT,
    HELLO,
    MESSAGES,
    RESPONSES,
    THOUGHT,
    WRITE_SCHEMA,
    xml_call,
)

COMPLETIONS = "/v1/completions"
CALL = f"{THOUGHT}Écrit.\n" + xml_call("write", path="a")
FUNCTION = {"name": "write", "parameters": WRITE_SCHEMA}
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION}],
    RESPONSES: [{"type": "function", **FUNCTION}],
    MESSAGES: [{"name": "write", "input_schema": WRITE_SCHEMA}],
}
TYPES = {  # of a whole reply, and of an event
    CHAT: [(chat.ChatCompletion, chat.ChatCompletionChunk)],
    RESPONSES: [(responses.Response, responses.ResponseStreamEvent)],
    MESSAGES: [
        (anthropic.Message, anthropic.RawMessageStreamEvent),
        (beta.BetaMessage, beta.BetaRawMessageStreamEvent),
    ],
}
OMITTED = {"thinking": {"type": "adaptive", "display": "omitted"}}
ADAPTERS = {}  # building one takes up to a second


def check(kind, *values):
    if id(kind) not in ADAPTERS:
        ADAPTERS[id(kind)] = TypeAdapter(kind)
    assert values
    for value in values:
        ADAPTERS[id(kind)].validate_json(json.dumps(value), strict=True)


def check_both(gateway, path, **fields):
    body, events = gateway.ask(path, **fields), gateway.stream(path, **fields)
    for whole, event in TYPES[path]:
        check(whole, body)
        check(event, *events)
    return body, events


@pytest.mark.parametrize("path", TYPES)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"max_tokens": 3},
        {"stop": "rit"},
        {"stream_options": {"include_usage": True}, "reasoning": {"summary": "auto"}},
    ],
)
def test_reasoning_text_and_a_call(gateway, path, fields):
    gateway.will_say(CALL)
    check_both(gateway, path, tools=TOOLS[path], **fields)


@pytest.mark.parametrize(
    ("tool", "call"),
    [
        ({"type": "custom", "name": "run"}, xml_call("run", input="x")),
        ({"type": "shell"}, xml_call("shell", commands='["ls"]')),
        ({"type": "local_shell"}, xml_call("local_shell", command='["ls"]')),
        ({"type": "apply_patch"}, xml_call("apply_patch", type="create_file", path="a", diff="+x")),
        ({"type": "tool_search", "execution": "client"}, xml_call("tool_search")),
        (
            {"type": "namespace", "name": "n", "description": "", "tools": TOOLS[RESPONSES]},
            xml_call("n__write", path="a"),
        ),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_each_kind_of_responses_call(gateway, tool, call):
    gateway.will_say(THOUGHT + call)
    body, _ = check_both(gateway, RESPONSES, tools=[tool])
    assert body["output"][-1]["type"].endswith("_call")


def test_chat_logprobs(gateway):
    check_both(gateway, CHAT, logprobs=True, top_logprobs=2)


def test_text_completions(gateway):
    """The type demands a finish_reason, which an unfinished chunk cannot have."""
    check(openai.Completion, gateway.ask(COMPLETIONS), gateway.ask(COMPLETIONS, logprobs=2))
    chunks = gateway.stream(COMPLETIONS, logprobs=1, stream_options={"include_usage": True})
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        choice["finish_reason"] = choice["finish_reason"] or "stop"
    check(openai.Completion, *chunks)


def test_failures(gateway):
    gateway.will_say("Hm", then="error")
    check(responses.ResponseStreamEvent, *gateway.stream(RESPONSES))
    check(anthropic.ErrorResponse, gateway.stream(MESSAGES)[-1])
    check(openai.ErrorObject, gateway.stream(CHAT)[-1]["error"])
    check(openai.ErrorObject, gateway.post(CHAT, temperature=-1).json()["error"])
    for refused in (gateway.post(MESSAGES, temperature=-1), gateway.post(f"{MESSAGES}/batches")):
        check(anthropic.ErrorResponse, refused.json())


def test_the_list_of_models(gateway):
    listed = gateway.http.get("/v1/models").json()
    models = [*listed["data"], gateway.http.get("/v1/models/scripted").json()]
    for kind in (openai.Model, anthropic.ModelInfo, beta.BetaModelInfo):
        check(kind, *models)
    assert models[0]["max_input_tokens"] == CONTEXT


def test_token_counts(gateway):
    counted = gateway.ask(f"{RESPONSES}/input_tokens", input=HELLO, tools=TOOLS[RESPONSES])
    check(responses.InputTokenCountResponse, counted)
    used = gateway.ask(RESPONSES, tools=TOOLS[RESPONSES])["usage"]
    assert counted["input_tokens"] == used["input_tokens"]
    check(anthropic.MessageTokensCount, gateway.ask(f"{MESSAGES}/count_tokens", messages=HELLO))


@pytest.mark.parametrize("said", [f"{THOUGHT}Écrit.", CALL], ids=["text", "text and a call"])
def test_responses_logprobs_spell_the_messages_text(gateway, said):
    gateway.will_say(said)
    body, events = check_both(gateway, RESPONSES, top_logprobs=2, tools=TOOLS[RESPONSES])
    deltas = [e for e in events if e["type"] == "response.output_text.delta"]
    (entries,) = (part["logprobs"] for part in body["output"][1]["content"])
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "Écrit."
    assert [top["logprob"] for top in entries[0]["top_logprobs"]] == [-0.195, -9999]
    assert [entry for delta in deltas for entry in delta["logprobs"]] == entries
    assert events[-1]["response"]["output"][1]["content"][0]["logprobs"] == entries


def test_omitted_thinking_is_not_shown_and_still_comes_back(gateway):
    body, events = check_both(gateway, MESSAGES, **OMITTED)
    assert "Hmm" not in json.dumps([body, events])
    thinking, text = body["content"]
    assert (thinking["thinking"], text["text"]) == ("", "Hello!")
    signatures = [e["delta"]["signature"] for e in events if "signature" in e.get("delta", ())]
    assert signatures == [thinking["signature"]]
    turns = [*HELLO, {"role": "assistant", "content": body["content"]}, *HELLO]
    gateway.ask(MESSAGES, system="No session has this.", messages=turns, **OMITTED)
    assert "Hmm." in gateway.prompt


@pytest.mark.slow
def test_a_full_context_is_told_from_the_token_limit(start_gateway):
    gateway = start_gateway("-c", "100").wait_until_ready()
    gateway.will_say("x" * 200)
    body, events = check_both(gateway, MESSAGES)
    assert body["stop_reason"] == "model_context_window_exceeded"
    assert events[-2]["delta"]["stop_reason"] == body["stop_reason"]
    assert gateway.ask(MESSAGES, max_tokens=5)["stop_reason"] == "max_tokens"


def attached(path, media_type, content):
    data = base64.b64encode(content).decode()
    file = {"filename": "a.txt", "file_data": f"data:{media_type};base64,{data}"}
    source = {"type": "base64", "media_type": media_type, "data": data}
    part = {
        CHAT: {"type": "file", "file": file},
        RESPONSES: {"type": "input_file", **file},
        MESSAGES: {"type": "document", "title": "a.txt", "source": source},
    }[path]
    return {"input" if path == RESPONSES else "messages": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize("path", TYPES)
def test_an_attached_text_file_is_read(gateway, path):
    for media_type, encoding in [
        ("text/plain", "utf-8-sig"),
        ("text/plain", "utf-16"),
        ("text/csv;charset=iso-8859-1", "latin-1"),
        ("application/octet-stream", "utf-8"),
    ]:
        gateway.ask(path, **attached(path, media_type, "Grüße".encode(encoding)))
        assert "a.txt\nGrüße<" in gateway.prompt
    for media_type, content in [("application/pdf", b"%PDF-1.4"), ("text/plain", b"\x89\0")]:
        assert "only text" in gateway.post(path, **attached(path, media_type, content)).text
