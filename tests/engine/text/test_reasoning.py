"""Where a reply's reasoning ends, for stop strings and for end tokens."""

import pytest

from moe_gateway.replies import FORMATS, Demands, Tool, guide
from tests.support.replies.constraints import Bench
from tests.support.replies.harmony import ANALYSIS, FINAL, NEXT
from tests.support.replies.vocabularies import small_vocabulary

TAGS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
BENCH = Bench(small_vocabulary(control=[*TAGS, "｜DSML｜"]))
CLOSING = "\n</think>\n\n"
CALL = "\n<tool_call>\n<function=ls>\n</function>\n"


def written(script, format="qwen-xml", thinking=True, budget=None, **fields):
    """What the reply holds when a model samples the script."""
    demands = Demands([Tool("ls", {})], reasoning_budget=budget)
    guidance = guide(FORMATS[format], BENCH.tokenizer, demands, thinking)
    constraints = BENCH.start(reasoning=guidance.reasoning, **fields)
    sampled = BENCH.tokenizer.encode(script, special=True)
    tokens = []
    while sampled:
        forced = constraints.constraint().forced
        tokens.append(constraints.in_place_of(sampled.pop(0) if forced is None else forced))
        if constraints.accept(tokens[-1]):
            break
    return BENCH.tokenizer.decode(tokens)


def test_an_end_token_inside_reasoning_closes_it():
    assert written("Hm<|im_end|>Hi<|im_end|>!") == f"Hm{CLOSING}Hi<|im_end|>"
    assert written("<think>Hm<|im_end|>Hi", thinking=False) == f"<think>Hm{CLOSING}Hi"
    assert written(f"{ANALYSIS}Hm<|return|>!", "harmony", False) == f"{ANALYSIS}Hm<|end|>!"


@pytest.mark.parametrize(
    ("format", "reply"),
    [
        ("qwen-xml", "Hm</think>Hi<|im_end|>"),
        ("qwen-xml", "A ` stray</think>\n`Hi`<|im_end|>"),
        ("qwen-xml", f"Hm{CALL}</tool_call>\n<|im_end|>"),
        ("qwen-xml", f"Hm{CALL}<|im_end|>"),
        ("harmony", f"{ANALYSIS}Hm<|channel|>commentary to=ls<|message|>{{}}<|call|>"),
    ],
)
def test_it_ends_a_reply_that_has_an_answer_or_a_call(format, reply):
    assert written(f"{reply}more", format, thinking=format != "harmony") == reply


@pytest.mark.parametrize("format", ["qwen-xml", "hermes-json", "glm-xml", "dsml", "dsml-v4"])
def test_calls_in_the_reasoning_put_off_its_budget_and_may_end_the_reply(format):
    calls = "Hm\n" + FORMATS[format].render_calls([("ls", {"path": "a"})])
    closing = FORMATS[format].answer_opening(thinking=True)
    assert written(f"{calls}\n<|im_end|>more", format) == f"{calls}\n<|im_end|>"
    assert written(f"{calls} No<|im_end|>!", format) == f"{calls} No{closing}!"
    assert written(f"{calls}!", format, budget=20) == f"{calls}{closing}!"


@pytest.mark.parametrize(
    ("format", "thinking", "reply"),
    [
        ("qwen-xml", True, f"a.\n\nb.{CLOSING}c."),
        ("qwen-xml", True, "It is `</think>`. Yes.</think>c."),
        ("qwen-xml", True, "It is \"</think>\". Or r'a</think>'.</think>c."),
        ("qwen-xml", True, 'Say "a"</think>"c.'),
        ("qwen-xml", True, 'A "stray</think>c.'),
        ("qwen-xml", False, "<think>a.</think>c."),
        ("qwen-xml", False, "c."),
        ("harmony", False, f"{ANALYSIS}a.{NEXT}{FINAL}c."),
        ("harmony", False, f"{FINAL}c."),
    ],
)
def test_stop_strings_apply_only_to_the_answer(format, thinking, reply):
    stops = [".", "\n\n", "final", "think>"]
    assert written(f"{reply}more", format, thinking, stop_strings=stops) == reply
