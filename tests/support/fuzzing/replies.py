"""The parsers of what models write."""

import json

from moe_engine.errors import UserError
from moe_gateway.chat_page import markdown
from moe_gateway.json_input import parse_json
from moe_gateway.replies import FORMATS, Tool
from moe_gateway.replies.grammars.lark import Rules
from moe_gateway.replies.schemas.tools import usable_schema
from moe_gateway.replies.schemas.validation import Validator
from standins import gpt_oss, vocab
from tests.support.fuzzing.target import JsonTarget, Target
from tests.support.paths import SUPPORT
from tests.support.replies.parsing import parse

CASES = [
    json.loads(line)
    for path in sorted(SUPPORT.glob("replies/*.jsonl"))
    for line in path.read_text().splitlines()
]
SPECIALS = [*vocab.GLM_SPECIALS, *vocab.DEEPSEEK_SPECIALS, *vocab.GEMMA_CONTROLS]
SPECIALS += [*vocab.GEMMA_MARKERS, *gpt_oss.SPECIAL_TOKENS, "<|tool_call|>"]
PAGE = """\
# A *b* **c** ~~d~~ `e`
> 1. [x] [f](https://example.org/a_(b)) ![g](h) <https://example.org> www.example.org/i.

| j | k |
|:-|-:|
| l\\| | &amp; $m$ |

---
```py
n
```
"""


class Calls(Target):
    """Two bytes choose the format and the tools. Pieces must parse as the whole does."""

    sources = ("gateway/moe_gateway/replies/formats/**/*.py", "standins/vocab.py")

    def __init__(self, folder):
        self.formats = list(FORMATS)
        assert {case["format"] for case in CASES} == set(FORMATS), "a format has no seed"
        self.tools = [_tools_of(_functions_of(case)) for case in CASES]
        self.seeds = [
            bytes([self.formats.index(case["format"]), index]) + case["output"].encode()
            for index, case in enumerate(CASES)
        ]

    def accepts(self, data):
        kind, index = data.ljust(2)[:2]
        text = data[2:].decode(errors="replace")
        given = self.formats[kind % 64 % len(self.formats)], self.tools[index % len(self.tools)]
        states = bool(kind & 64), bool(kind & 128)
        whole = parse(*given, [text], *states)
        assert repr(whole) == repr(parse(*given, text, *states))
        return any(whole[part] for part in ("reasoning", "content", "tool_calls"))


class Schemas(JsonTarget):
    """Tools, through to their grammar in a format, and to reading and checking a call of them."""

    sources = ("gateway/moe_gateway/replies/schemas/*.py",)

    def __init__(self, folder):
        self.special = {text: token for token, text in enumerate(SPECIALS)}
        self.examples = [
            {"format": case["format"], "tools": _functions_of(case), "output": case["output"]}
            for case in CASES
            if case["tools"] and case["expect"].get("tool_calls")
        ]

    def accepts_value(self, given):
        try:
            given = parse_json(json.dumps(given))  # as a request's body is
            format = FORMATS[given["format"]]
            output = given["output"] + ""
            functions = [{**tool, "name": tool["name"].strip()} for tool in given["tools"]]
        except (ValueError, TypeError, KeyError, AttributeError):
            return False
        try:
            tools = _tools_of(functions)
            if not tools or not all(tool.name for tool in tools):
                return False
            for call in parse(format.name, tools, [output])["tool_calls"]:
                Validator().problem(tools[0].parameters, json.dumps(call["arguments"]))
            grammar = format.new_grammar(self.special, Rules(None), False, False)
            grammar.allow_calls([(tool, True) for tool in tools], True)
            return bool(grammar.lark())
        except UserError:
            return False


class Markdown(Target):
    """A reply, as the chat page has it parsed."""

    sources = ("gateway/moe_gateway/chat_page/*.py",)

    def __init__(self, folder):
        self.seeds = [PAGE.encode()]

    def accepts(self, data):
        try:
            return bool(json.loads(markdown.tree_json(data)))
        except UserError:
            return False


def _functions_of(case):
    return [tool["function"] for tool in case["tools"]]


def _tools_of(functions):
    return [Tool(f["name"], usable_schema(f.get("parameters", {}), "tools")) for f in functions]
