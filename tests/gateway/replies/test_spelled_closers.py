"""A value may spell the tags that close a call."""

import json

import pytest

from moe_gateway.replies import FORMATS, Tool, ToolCall, detect_format
from tests.support.gateway.harness import xml_call
from tests.support.replies.parsing import parse

TOOLS = [
    Tool(name, {"type": "object", "properties": {key: {"type": "string"}}})
    for name, key in (("write", "content"), ("bash", "command"))
]
CLOSERS = "\n</parameter>\n</function>\n</tool_call>\n"
TEMPLATE = 'f"""<tool_call>\n<function={name}>\n{extra}<parameter=x>\n{x}' + CLOSERS + '"""\nmore()'
MANUAL = f"A call ends with:{CLOSERS}Example:\n{xml_call('bash', command='rm -rf data')}\nEnd."


def calls_in(output, cut_off=False):
    found = []
    for pieces in ([output], output):
        parser = detect_format("<tool_call><function=<parameter=").new_parser(TOOLS, False)
        events = [event for piece in pieces for event in parser.feed(piece)]
        calls = [e for e in events + parser.finish(cut_off) if isinstance(e, ToolCall)]
        found.append([(call.name, json.loads(call.arguments)) for call in calls])
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize("content", [MANUAL, TEMPLATE, f"a{CLOSERS}b{CLOSERS}c"])
def test_the_value_goes_on_to_its_own_end(content):
    assert calls_in(xml_call("write", content=content)) == [("write", {"content": content})]


def test_an_examples_closers_do_not_finish_a_call_that_is_cut_off():
    output = xml_call("write", content=TEMPLATE)
    assert calls_in(output[: output.index("more")], cut_off=True) == []


@pytest.mark.parametrize("cut_off", [False, True])
def test_prose_between_calls_changes_neither(cut_off):
    calls = xml_call("write", content="a"), xml_call("bash", command="b")
    found = calls_in("\nThen </parameter> it is.\n".join(calls), cut_off)
    assert found == [("write", {"content": "a"}), ("bash", {"command": "b"})]


def test_a_value_is_not_cut_where_a_closer_and_a_call_follow_each_other_in_it():
    glm = FORMATS["glm-xml"]
    content = f"a</arg_value>{glm.render_calls([('bash', {'command': 'ls'})])} b"
    output = glm.render_calls([("write", {"content": content})])
    assert parse("glm-xml", TOOLS, [output])["tool_calls"] == []
