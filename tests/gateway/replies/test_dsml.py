"""DSML as DeepSeek's models miswrite it. The cases are made up after public reports."""

import pytest

from moe_gateway.replies import FORMATS
from tests.support.replies.parsing import parse
from tests.support.replies.sample_calls import LS, TOOLS, F, check

DSML = FORMATS["dsml"]
TAGS = DSML.tags
OPENER = '<｜DSML｜ parameter name="n" string="false">'


def written(*calls, format=DSML):
    return format.render_calls([(call["name"], call["arguments"]) for call in calls])


def f_with(path):
    return {"name": "f", "arguments": {"path": path, "n": 1}}


CALLS = written(F, LS, F)
MISWRITTEN = {
    "V4's spelling": written(F, LS, F, format=FORMATS["dsml-v4"]),
    "V3.2's block": CALLS.replace(" calls", " function_calls"),
    "misspelt block": CALLS.replace(" calls", "toolcalls", 1),
    "doubled block": f"{TAGS.list_start}\n{CALLS}",
    "doubled bars": CALLS.replace("｜", "｜｜"),
    "ASCII bars": CALLS.replace("｜", "|"),
    "doubled bars in closers": CALLS.replace("</｜DSML｜", "</｜｜DSML｜｜"),
    "closers without a word": CALLS.replace(TAGS.value_end, "</｜DSML｜>"),
    "closers without a mark": CALLS.replace(TAGS.value_end, "</parameter>"),
    "closers without a bracket": CALLS.replace(TAGS.value_end, TAGS.value_end[:-1]),
    "no closers": CALLS.replace(TAGS.value_end, ""),
    "repeated tail": f"{CALLS}\n{TAGS.call_end}\n{TAGS.list_end}",
    "closes itself": CALLS.replace(f'"ls">\n\n{TAGS.call_end}', '"ls"/>'),
    "JSON body": CALLS.replace('"ls">\n', '"ls">\n{}'),
    "one line": CALLS.replace("\n", ""),
}


@pytest.mark.parametrize("output", MISWRITTEN.values(), ids=MISWRITTEN)
def test_miswritten_calls_are_read_and_no_markup_is_left(output):
    check("dsml", f"Look.\n\n{output}", F, LS, F, content="Look.")
    check("dsml", f"Hm.\n{output}", F, LS, F, reasoning="Hm.")
    shown = f"```\n{output}\n```"
    check("dsml", shown, content=shown)
    for end in range(0, len(output), 3):
        calls = parse("dsml", TOOLS, [output[:end]], cut_off=True)["tool_calls"]
        assert calls == [F, LS, F][: len(calls)]


def test_arguments_may_come_as_one_object():
    body = '{"path": "a", "n": 1}'
    check("dsml", f'{TAGS.list_start}\n{TAGS.call_start}f">\n{body}\n{TAGS.call_end}', F)
    check("dsml", written({"name": "f", "arguments": {"arguments": body}}), F)


@pytest.mark.parametrize(
    "value",
    [
        f"start = '{TAGS.value_start}'",
        f"a\n{TAGS.call_end}\n{TAGS.list_end}\nb",
        f"a\n{OPENER}7{TAGS.value_end}\n{TAGS.call_end}",
        f"a\n{TAGS.call_end}\n{TAGS.value_start}",
        "a</parameter>",
        "a</｜DSML｜>\n",
        *(MISWRITTEN[name] for name in ("V4's spelling", "doubled bars", "repeated tail")),
        "\n\r\n\u2028\0\U0001f680 ",
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_value_may_hold_markup(value):
    check("dsml", written(f_with(value), LS), f_with(value), LS)


@pytest.mark.parametrize(
    "output",
    [
        written(F).replace(TAGS.value_end, "") + "\nThat is all.",
        written(F).replace(f"a{TAGS.value_end}\n", "a"),
        written(F).replace(f"a{TAGS.value_end}", "a").replace('"n"', '"undeclared"'),
        f"{written(F)}\n{TAGS.value_end}\n{TAGS.call_end}",
    ],
    ids=["prose after", "amid a line", "undeclared", "stray closer"],
)
def test_a_value_whose_end_is_in_doubt_makes_no_call(output):
    check("dsml", output, content=output)


def test_an_unfinished_draft_does_not_swallow_the_call():
    draft = written(F).partition(TAGS.value_end)[0]
    call = {"name": "f", "arguments": {"n": 1}}
    check("dsml", f"{draft}\n</think>\n{written(call)}", call, reasoning=draft)


def test_null_does_not_become_a_string():
    check("dsml", written(f_with(None)), f_with(None))
    check("dsml", written(f_with("null")), f_with("null"))
