"""An agent's turn: the model calls a tool, and reads its result in a follow-up."""

import json
from collections.abc import Iterator

from moe_gateway.ctl.check.own_gateway import OwnGateway
from moe_gateway.ctl.check.result import Result
from moe_gateway.json_input import Json

CITY = "Lisbon"
DEGREES = "23"
TOOL = {
    "name": "get_weather",
    "description": "Gets the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "The city's name."}},
        "required": ["city"],
    },
}
MOST_TOKENS = 128  # with room for the reasoning of a model that cannot do without
# From the last snapshot to a prompt's end: the reply's header, and a message too short for its own.
MOST_AFTER_SNAPSHOT = 32


def check_agent_turn(gateway: OwnGateway) -> Iterator[Result]:
    """A small model may miss a call and still be sound, so nothing here fails."""
    messages = [{"role": "user", "content": f"What is the weather in {CITY} right now?"}]
    first = _chat(gateway, messages)
    turn = first["choices"][0]["message"]
    calls = turn.get("tool_calls") or []
    weather = json.dumps({"temperature_celsius": int(DEGREES), "sky": "clear"})
    results = [{"role": "tool", "tool_call_id": call["id"], "content": weather} for call in calls]
    second = _chat(
        gateway, [*messages, turn, *(results or [{"role": "user", "content": "Go on."}])]
    )
    yield _judge_call(calls, second["choices"][0]["message"]["content"] or "")
    was_cut = first["choices"][0]["finish_reason"] == "length"
    yield judge_reuse(first["usage"], second["usage"], was_cut)


def _chat(gateway: OwnGateway, messages: list[Json]) -> Json:
    body = {
        "messages": messages,
        "tools": [{"type": "function", "function": TOOL}],
        "temperature": 0,
        "max_tokens": MOST_TOKENS,
        "reasoning_effort": "none",
    }
    return gateway.post("/v1/chat/completions", body)


def _judge_call(calls: list[Json], answer: str) -> Result:
    if not calls:
        return Result("tool_call", "warn", "the model did not call the tool")
    function = calls[0]["function"]
    if function["name"] != TOOL["name"] or CITY not in function["arguments"]:
        return Result("tool_call", "warn", "the model's call had the wrong name or arguments")
    if DEGREES not in answer:
        return Result("tool_call", "warn", "the call was right, but the answer ignored its result")
    return Result("tool_call", "ok", "the model called the tool, and answered from its result")


def judge_reuse(first: Json, second: Json, was_cut: bool) -> Result:
    """A reply that was cut comes back changed, and so resumes from the last snapshot."""
    cached = second["prompt_tokens_details"]["cached_tokens"]
    total = second["prompt_tokens"]
    detail = f"{cached:,} of the follow-up's {total:,} tokens came from the cache"
    read_again = MOST_AFTER_SNAPSHOT if was_cut else 1  # the last of a prompt is decoded
    reused = cached >= first["prompt_tokens"] - read_again
    figures = {"cached_tokens": cached, "prompt_tokens": total}
    return Result("follow_up", "ok" if reused else "warn", detail, figures)
