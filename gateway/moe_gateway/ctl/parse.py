"""`moe-ctl parse`: shows what the gateway makes of a model's output."""

from __future__ import annotations

import codecs
import json
import sys
from typing import Any

from moe_engine.errors import UserError
from moe_gateway.terminal import ascii_json


def parse() -> None:
    """Parse model outputs, one JSON line each from standard input, and print the replies.

    Each line has "output" and "format": qwen-xml, hermes-json, granite, harmony, glm-xml, gemma4,
    dsml or dsml-v4. It may have "tools", "thinking", "continues" (the answer's start, if the prompt
    had it) and "ended" (eos, length or stop_string).
    """
    bad = 0
    for number, line in enumerate(_read_input().split("\n"), 1):
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            print(_reply(_case(line)))
        except UserError as error:
            print(f"moe-ctl: line {number}: {error}", file=sys.stderr)
            bad += 1
    if bad:
        sys.exit(1)


def _read_input() -> str:
    data = sys.stdin.buffer.read()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8")
    except UnicodeDecodeError as error:
        raise UserError(f"byte {error.start} of the input is not UTF-8; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _case(line: str) -> dict[str, Any]:
    from moe_gateway.replies import FORMATS

    try:
        case = json.loads(line)
    except (ValueError, RecursionError):
        case = None
    if not isinstance(case, dict):
        raise UserError("this is not a JSON object; give each case on one line")
    given = {key: value for key, value in case.items() if value is not None}
    case = {"thinking": False, "tools": [], "continues": "", "ended": "eos"} | given
    checks = {
        "format": (case.get("format") in list(FORMATS), f"one of {', '.join(FORMATS)}"),
        "output": (isinstance(case.get("output"), str), "a string"),
        "thinking": (isinstance(case["thinking"], bool), "true or false"),
        "tools": (isinstance(case["tools"], list), "a list"),
        "continues": (isinstance(case["continues"], str), "a string"),
        "ended": (case["ended"] in ("eos", "length", "stop_string"), "eos, length or stop_string"),
    }
    for key, (good, expected) in checks.items():
        if not good:
            raise UserError(f'"{key}" must be {expected}')
    return case


def _reply(case: dict[str, Any]) -> str:
    from moe_gateway import replies
    from moe_gateway.replies.loose_json import dump_object
    from moe_gateway.replies.schemas.tools import usable_schema

    tools = []
    for number, entry in enumerate(case["tools"]):
        tool = entry.get("function", entry) if isinstance(entry, dict) else None
        if not isinstance(tool, dict) or not isinstance(tool.get("name"), str):
            raise UserError(f"tools[{number}] must be a function with a name")
        schema = tool.get("parameters") or tool.get("input_schema") or {}
        schema = usable_schema(schema, f"tools[{number}].function.parameters")
        tools.append(replies.Tool(tool["name"], schema, alias=str(tool.get("alias") or "")))
    reply_format = replies.FORMATS[case["format"]]
    parser = reply_format.new_parser(tools, case["thinking"], case["continues"])
    events = parser.feed(case["output"]) + parser.finish(cut_off=case["ended"] != "eos")
    calls = [event for event in events if isinstance(event, replies.ToolCall)]
    reasoning = "".join(event.text for event in events if isinstance(event, replies.Reasoning))
    content = "".join(event.text for event in events if isinstance(event, replies.Content))
    shown_calls = (
        dump_object({"name": json.dumps(call.name), "arguments": ascii_json(call.arguments)})
        for call in calls
    )
    reason = replies.finish_reason(case["ended"] == "length", bool(calls))
    return dump_object(  # from JSON text, so that numbers keep their digits
        {
            "reasoning": json.dumps(reasoning or None),
            "content": json.dumps(content or None),
            "tool_calls": f"[{', '.join(shown_calls)}]",
            "finish_reason": json.dumps(reason),
        }
    )
