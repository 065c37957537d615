"""DeepSeek's calls, in V4.1's spelling and in V4's."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from moe_gateway.conversation import Message
from moe_gateway.replies.calls import Calls
from moe_gateway.replies.formats.bare_values import as_text
from moe_gateway.replies.formats.base import NamedArguments
from moe_gateway.replies.formats.dsml.grammar import DsmlGrammar
from moe_gateway.replies.formats.dsml.reader import InvokeReader
from moe_gateway.replies.formats.dsml.tags import ASSISTANT, IS_STRING, MARK, USER, DsmlTags
from moe_gateway.replies.formats.tagged.format import TaggedFormat
from moe_gateway.replies.scanner import Scanner


class Dsml(TaggedFormat):
    name = "dsml"
    precedence = 7
    tags: DsmlTags = DsmlTags.spelled(" ", "calls")
    grammar = DsmlGrammar
    turn_starts = (USER, ASSISTANT)
    user_opening = USER

    def is_taught_by(self, template_source: str) -> bool:
        return self.tags.list_start in template_source

    def new_call_reader(self, scanner: Scanner, calls: Calls) -> InvokeReader:
        return InvokeReader(scanner, calls, self.tags)

    def render_calls(self, calls: Sequence[NamedArguments]) -> str:
        tags = self.tags
        lines = []
        for name, arguments in calls:
            pairs = (self._pair(key, value) for key, value in arguments.items())
            lines += [f'{tags.call_start}{name}">', "\n".join(pairs), tags.call_end]
        return "\n".join([tags.list_start, *lines, tags.list_end]) if calls else ""

    def call_tokens(self, special: Mapping[str, int]) -> list[int]:
        return [special[MARK]] if MARK in special else []

    def answer_opening(self, thinking: bool) -> str:
        return self.tags.think_end if thinking else ""

    def around_reasoning(self, thinking: bool) -> tuple[str, str]:
        return "" if thinking else self.tags.think_start, self.tags.think_end

    def fit_turns(self, messages: list[Message]) -> list[Message]:
        """Puts an empty message from the user wherever the assistant would speak unasked. V4.1's
        template writes the token that starts the assistant's turn only after another's turn."""
        fitted: list[Message] = []
        for message in [*messages, Message("assistant")]:  # the last stands for the reply
            roles = [earlier.role for earlier in fitted[-2:]]
            is_unasked = roles in ([], ["system"]) or roles[-1] == "assistant"
            if message.role == "assistant" and is_unasked:
                fitted.append(Message("user"))
            fitted.append(message)
        return fitted[:-1]

    def fit_variables(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"drop_thinking": not variables.get("preserve_thinking"), **variables}

    def _pair(self, key: str, value: object) -> str:
        head = f'{self.tags.value_start}{key}{IS_STRING}{json.dumps(isinstance(value, str))}">'
        return f"{head}{as_text(value)}{self.tags.value_end}"


class DsmlV4(Dsml):
    name = "dsml-v4"
    precedence = 6
    tags = DsmlTags.spelled("", "tool_calls")

    def is_taught_by(self, template_source: str) -> bool:
        """Its templates join the tags from their parts."""
        return MARK in template_source and "tool_calls>" in template_source
