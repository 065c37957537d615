"""gpt-oss's Harmony: a reply is a series of messages, each with a channel in its header."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from moe_engine import protocol
from moe_engine.text.tokenizer import Tokenizer
from moe_gateway.conversation import Message, ToolSpec
from moe_gateway.replies.formats.base import NamedArguments, ReplyFormat
from moe_gateway.replies.formats.harmony import history, signatures
from moe_gateway.replies.formats.harmony.grammar import HarmonyGrammar
from moe_gateway.replies.formats.harmony.parser import HarmonyParser
from moe_gateway.replies.formats.harmony.tags import (
    CALL,
    CHANNEL,
    CONSTRAIN,
    END,
    FUNCTIONS,
    MESSAGE,
    START,
)
from moe_gateway.replies.grammars.lark import Rules
from moe_gateway.replies.schemas.tools import Tool

TEMPLATE = Path(__file__).with_name("template.jinja")  # for files that have none


class Harmony(ReplyFormat):
    name = "harmony"
    precedence = 3
    parallel_calls = False  # a call ends the reply
    has_answer_channel = True
    message_ends = (END,)

    def is_taught_by(self, template_source: str) -> bool:
        return CHANNEL in template_source and MESSAGE in template_source

    def new_parser(
        self, tools: Sequence[Tool], thinking: bool, continues: str = ""
    ) -> HarmonyParser:
        return HarmonyParser(tools, thinking, continues)

    def new_grammar(
        self, special: Mapping[str, int], rules: Rules, thinking: bool, continued: bool
    ) -> HarmonyGrammar:
        return HarmonyGrammar(special, rules, continued)

    def reasoning_delimiters(
        self, tokenizer: Tokenizer, thinking: bool, continued: bool, may_call: bool
    ) -> protocol.ReasoningSpec | None:
        if continued:
            return None
        return protocol.ReasoningSpec(
            open=False,
            start_text=f"{CHANNEL}analysis{MESSAGE}",
            end_text=END,
            closing=tokenizer.encode(END, special=True),
            call_end=CALL,
        )

    def render_calls(self, calls: Sequence[NamedArguments]) -> str:
        messages = []
        for name, arguments in calls:
            header = f"{CHANNEL}commentary to={FUNCTIONS}{name} {CONSTRAIN}json"
            messages.append(header + MESSAGE + json.dumps(arguments, ensure_ascii=False))
        return f"{END}{START}assistant".join(messages)

    def answer_opening(self, thinking: bool) -> str:
        return f"{CHANNEL}final{MESSAGE}"

    def around_reasoning(self, thinking: bool) -> tuple[str, str]:
        return f"{CHANNEL}analysis{MESSAGE}", f"{END}{START}assistant"

    def fit_turns(self, messages: list[Message]) -> list[Message]:
        return history.one_call_a_turn(messages)

    def fit_tool(self, tool: ToolSpec) -> ToolSpec:
        return signatures.legible(tool)

    def flag_turn(self, message: Message, flag: str) -> Message:
        """Keeps only a call or only the text, so that the template writes a single message."""
        calls = tuple(replace(call, arguments={"": flag}) for call in message.calls)
        return replace(message, text="" if calls else flag, reasoning="", calls=calls)
