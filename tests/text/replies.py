"""Runs the reply parser as the gateway does, and checks the rules that its events must keep."""

import codecs
import json

import pytest

from moe_gateway.replies import (
    FORMATS,
    CallArguments,
    CallEnd,
    CallStart,
    Content,
    Reasoning,
    new_parser,
)

TAGGED = [name for name, format in FORMATS.items() if not format.channels]


def parse(format, tools, pieces, thinking=False, cut_off=False):
    parser = new_parser(FORMATS[format], tools, thinking)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish(cut_off)
    texts = {Reasoning: [], Content: []}
    started, calls = [], []
    for event in events:
        match event:
            case Reasoning(text) | Content(text):
                assert text
                texts[type(event)].append(text)
            case CallStart(index, name):
                assert index == len(started)
                started.append({"name": name, "parts": [], "ended": False})
            case CallArguments(index, text):
                assert text and index == len(started) - 1 and not started[index]["ended"]
                started[index]["parts"].append(text)
            case CallEnd(index, name, arguments):
                assert (name, arguments) == (started[-1]["name"], "".join(started[index]["parts"]))
                started[index]["ended"] = True
                calls.append({"name": name, "arguments": json.loads(arguments.encode())})
    for call in started:
        if not call["ended"]:  # no client may be able to run it
            assert call["parts"]
            with pytest.raises(json.JSONDecodeError):
                json.loads("".join(call["parts"]))
    return {
        "reasoning": "".join(texts[Reasoning]) or None,
        "content": "".join(texts[Content]) or None,
        "tool_calls": calls,
        "finish_reason": parser.finish_reason,
    }


def splits(text):
    """Whole, byte by byte, and in two at every byte."""
    data = text.encode()
    halves = ([data[:at], data[at:]] for at in range(1, len(data)))
    for pieces in ([data], [bytes([b]) for b in data], *halves):
        yield list(codecs.iterdecode(pieces, "utf-8"))


def exactly(value):
    """For comparing: in Python, True == 1 == 1.0."""
    return json.dumps(value, sort_keys=True, indent=1)
