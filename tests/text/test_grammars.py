import json
import random

import jsonschema
import pytest

from moe_engine.errors import UserError
from moe_gateway.replies import FORMATS, Demands, Tool, guide
from tests.text.generation import Bench
from tests.text.replies import TAGGED, parse
from tests.text.vocabularies import small_vocabulary

BENCHES = dict.fromkeys(["qwen-xml", "hermes-json"], Bench(small_vocabulary()))
BENCHES["granite"] = Bench(small_vocabulary(markers=(), control=["<|tool_call|>"]))
EOS = ("eos", "")
END = "<|im_end|>"


def taking(properties, required=None, name="f", strict=True, **more):
    required = list(properties) if required is None else required
    schema = {"type": "object", "properties": properties, "required": required, **more}
    return Tool(name, schema, strict)


TREE = {
    "type": "object",
    "properties": {"l": {"$ref": "#/$defs/Tree"}},
    "additionalProperties": False,
}
TOOLS = [
    taking({"path": {"type": "string"}, "-n": {"type": "integer", "minimum": 3}}, ["path"], "read"),
    taking({}, name='say "é"'),
    taking(
        {
            "mode": {"enum": ["1", "fast", None]},
            "id": {"type": "string", "pattern": "^[a-c]{2}/\\d$"},
            "short": {"type": ["string", "null"], "minLength": 2, "maxLength": 4},
            "either": {"anyOf": [{"const": "all"}, {"type": "array", "items": {"enum": [1, 2]}}]},
            "on": {"type": "boolean"},
        },
        name="mixed",
    ),
    taking(
        {"tree": {"$ref": "#/$defs/Tree"}, "tag": {"$ref": "#/$defs/Tag"}},
        name="refs",
        **{"$defs": {"Tree": TREE, "Tag": {"type": "string", "enum": ["7", "x"]}}},
    ),
]
formats = pytest.mark.parametrize("format", TAGGED)


def guided(format, thinking=False, notes=0, **demands):
    guidance = guide(FORMATS[format], BENCHES[format].tokenizer, Demands(**demands), thinking)
    assert len(guidance.notes) == notes, guidance.notes
    return {"grammar": guidance.grammar, "reasoning": guidance.reasoning}


def ending(format, fields, *calls, before=""):
    return BENCHES[format].run(before + FORMATS[format].render_calls(calls) + END, **fields)[1]


@formats
def test_whatever_the_mask_allows_is_a_valid_call(format):
    rng, called = random.Random(3), set()
    thinking = format == "qwen-xml"
    fields = guided(format, thinking, tools=TOOLS, tool_choice="required")
    for _ in range(40):
        text, end = BENCHES[format].wander(rng, **fields)
        reply = parse(format, TOOLS, [text], thinking)
        assert (end, reply["content"], reply["finish_reason"]) == (EOS, None, "tool_calls"), text
        for call in reply["tool_calls"]:
            [tool] = [tool for tool in TOOLS if tool.name == call["name"]]
            jsonschema.validate(call["arguments"], tool.parameters)
            called.add(tool.name)
    assert len(called) == len(TOOLS)


@formats
def test_whatever_the_mask_allows_fits_the_response_format(format):
    rng = random.Random(4)
    for schema in ({"type": "object"}, *(tool.parameters for tool in TOOLS)):
        for _ in range(4):
            text, end = BENCHES[format].wander(rng, **guided(format, response_schema=schema))
            assert end == EOS
            jsonschema.validate(json.loads(parse(format, [], [text])["content"]), schema)


@formats
def test_required_and_named_calls(format):
    read, other = ("read", {"path": "a <b>\n", "-n": 5}), ('say "é"', {})
    required = guided(format, tools=TOOLS, tool_choice="required")
    assert ending(format, required, read, other) == EOS
    assert ending(format, required) == "refused"
    assert ending(format, required, read, before="Sure. ") == "refused"
    for wrong in ({"-n": 5}, {"path": "a", "-n": 2}, {"path": "a", "new": 1}):
        assert ending(format, required, ("read", wrong)) == "refused"
    named = guided(format, tools=TOOLS, tool_name="read")
    assert ending(format, named, other) == "refused"
    text, _ = BENCHES[format].run(FORMATS[format].render_calls([read, read]), **named)
    assert text.count("read") == 1


@pytest.mark.parametrize(
    ("limits", "good", "bad"),
    [
        ({"minLength": 1}, "<p>a</p>\n" * 20, ""),
        ({"minLength": 2, "maxLength": 50}, "\nVec<T>", "a" * 51),
        ({"maxLength": 256}, "é" * 256, "é" * 257),
        ({"minLength": 20}, "a" * 20, "a" * 19),
        ({"pattern": "b+", "maxLength": 5}, "abc", "aaaaa"),
    ],
    ids=range(5),
)
def test_limits_on_xml_strings(limits, good, bad, caplog):
    tools = [taking({"v": {"type": "string"} | limits})]
    fields = guided("qwen-xml", tools=tools, tool_name="f")
    assert ending("qwen-xml", fields, ("f", {"v": good})) == EOS
    assert ending("qwen-xml", fields, ("f", {"v": bad})) == "refused"
    rng = random.Random(8)
    for _ in range(10):
        text, _ = BENCHES["qwen-xml"].wander(rng, **fields)
        [call] = parse("qwen-xml", tools, [text])["tool_calls"]
        jsonschema.validate(call["arguments"], tools[0].parameters)
    assert not caplog.text  # the grammar held to the end


def test_xml_parameters_come_in_any_order():
    fields = guided("qwen-xml", tools=TOOLS, tool_name="read")
    assert ending("qwen-xml", fields, ("read", {"-n": 5, "path": "a"})) == EOS


@formats
def test_strict_tools_leave_text_and_other_tools_free(format):
    loose = taking({"n": {"type": "integer"}}, name="loose", strict=False)
    fields = guided(format, tools=[*TOOLS, loose])
    for text in ("", "Sure.\n\n", "Calls start with `<tool_call>` or <tool_call> here, 1 < 2.\n"):
        assert ending(format, fields, before=text) == EOS
        assert ending(format, fields, ("read", {"path": "a"}), before=text) == EOS
        assert ending(format, fields, ("read", {"-n": 5}), before=text) == "refused"
        assert ending(format, fields, ("loose", {"x": "y"}), before=text) == EOS


def test_granites_spelled_marker_is_constrained_too():
    fields = guided("granite", tools=TOOLS)
    call = '<tool_call>[{"name": "read", "arguments": {"path": "a"}}]'
    assert BENCHES["granite"].run(call, **fields)[1] == EOS
    assert BENCHES["granite"].run(call.replace("path", "file"), **fields)[1] == "refused"


@formats
def test_one_call_at_most(format):
    fields = guided(format, tools=[taking({}, strict=False)], parallel_calls=False)
    text, _ = BENCHES[format].run(FORMATS[format].render_calls([("f", {})] * 2), **fields)
    assert text.count("f>") + text.count('"f"') == 1


@formats
def test_a_response_format_leaves_room_for_calls(format):
    fields = guided(format, tools=TOOLS, response_schema={"type": "boolean"})
    assert ending(format, fields, ("read", {"path": "a"})) == EOS
    assert ending(format, fields, before="true") == EOS
    assert ending(format, fields, before="Yes") == "refused"


@formats
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "other.json"}, [1]),
        ({"$ref": "#/properties/a"}, [1]),
        ({"type": "array", "uniqueItems": True}, [1]),
        ({"type": "array", "not": {"maxItems": 0}}, [1]),
        ({"type": "string", "pattern": "^(?!x)(a)\\1$"}, "aa"),
        ({"type": "integer", "minimum": 0, "exclusiveMinimum": True}, 1),
        ({"enum": ["\ud83d", "a"]}, "a"),
    ],
)
def test_a_schema_beyond_the_grammar_still_gives_a_call(format, schema, value):
    demands = Demands(tools=[taking({"a": schema})], tool_choice="required")
    guidance = guide(FORMATS[format], BENCHES[format].tokenizer, demands, False)
    fields = {"grammar": guidance.grammar}
    assert ending(format, fields, ("f", {"a": value})) == EOS
    assert ending(format, fields, before="No") == "refused"


def test_json_may_be_indented_but_not_padded():
    fields = guided("granite", response_schema={"type": "object"})
    for indent in (None, 2, "\t"):
        assert ending("granite", fields, before=json.dumps({"a": [1, {}]}, indent=indent)) == EOS
    for padding in (" " * 100, "\n" * 100):
        assert ending("granite", fields, before="{" + padding + "}") == "refused"


def test_a_gap_is_noted_and_the_rest_is_enforced():
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    fields = guided("granite", notes=1, response_schema=schema)
    assert ending("granite", fields, before="[1, 1]") == EOS
    assert ending("granite", fields, before="[true]") == "refused"


def test_ordinary_requests_get_no_guidance():
    nothing = {"grammar": None, "reasoning": None}
    assert guided("qwen-xml", True, tools=[taking({}, strict=False)]) == nothing
    assert guided("qwen-xml", True, tools=TOOLS, tool_choice="none") == nothing


def test_impossible_choices_are_refused():
    with pytest.raises(UserError, match="tool_choice names 'gone'"):
        guided("granite", tools=TOOLS, tool_name="gone")
    with pytest.raises(UserError, match="tools is empty"):
        guided("granite", tool_choice="required")
