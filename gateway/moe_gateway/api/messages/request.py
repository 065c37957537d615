"""A Messages request, and the conversation that it describes."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from moe_gateway.api.bodies import Fields, convert
from moe_gateway.api.chat_fields import (
    MAX_TOOLS,
    Format,
    Part,
    call_of,
    message_of,
    result_parts,
    role_of,
    thinking_for,
    tool_of,
)
from moe_gateway.api.errors import Json, invalid
from moe_gateway.api.sampling_fields import Count, SamplingFields
from moe_gateway.config.settings import ReasoningSection
from moe_gateway.conversation import Conversation, Message, Thinking, ToolSpec
from moe_gateway.prompts.history import describe_tools

# Claude Code's first system line. It changes between requests, which would spoil the whole prefix.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_NOT_CONTENT = ("thinking", "redacted_thinking", "tool_use", "tool_result", "server_tool_use")


class Block(Part, kw_only=True):
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None
    tool_name: str | None = None
    source: Any = None

    def readable(self, tools: dict[str, ToolSpec]) -> str | Part:
        if self.type == "tool_reference":
            tool = tools.get(self.tool_name or "")
            return describe_tools([tool]) if tool else f"[tool {self.tool_name}]"
        if isinstance(self.source, dict) and self.source.get("type") == "text":
            return str(self.source.get("data", ""))
        if self.type == "search_result":
            parts = convert(result_parts(self.content), list[str | Part], "search_result.content")
            return f"{self.source}\n{message_of('tool', parts).text}"
        return self

    def result(self, tools: dict[str, ToolSpec], where: str) -> Message:
        parts = convert(result_parts(self.content), list[str | Block], f"{where}.content")
        text = message_of(
            "tool", [p if isinstance(p, str) else p.readable(tools) for p in parts]
        ).text
        if self.is_error and "error" not in text[:40].lower():
            text = f"Error: {text}"
        return Message("tool", text, call_id=self.tool_use_id or "")


class Turn(Fields, kw_only=True):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[str | Block] | None = None

    def messages(self, tools: dict[str, ToolSpec], where: str) -> Iterator[Message]:
        given = self.content if isinstance(self.content, list) else [self.content or ""]
        blocks = [Block(text=block) if isinstance(block, str) else block for block in given]
        results = [
            block.result(tools, f"{where}.content[{at}]")
            for at, block in enumerate(blocks)
            if block.type == "tool_result"
        ]
        yield from results
        parts = [block.readable(tools) for block in blocks if block.type not in _NOT_CONTENT]
        if parts or not results:
            uses = [block for block in blocks if block.type == "tool_use"]
            yield replace(
                message_of(role_of(self.role, where), parts),
                reasoning="\n".join(block.thinking for block in blocks if block.thinking),
                calls=tuple(call_of(use.id, use.name or "", use.input) for use in uses),
            )


class AnthropicTool(Fields, kw_only=True):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Any = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChoice(Fields, kw_only=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Fields, kw_only=True):
    type: str
    budget_tokens: Count | None = None


class OutputConfig(Fields, kw_only=True):
    effort: str | None = None
    format: Format | None = None


class MessagesRequest(SamplingFields, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: str | list[str | Part] = ""
    stop_sequences: list[str] | None = None
    tools: Annotated[list[AnthropicTool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: Format = field(default_factory=Format)
    chat_template_kwargs: Json = field(default_factory=dict)

    def conversation(self, reasoning: ReasoningSection) -> Conversation:
        tools = [
            tool_of(
                t.name, t.description, t.input_schema, f"tools[{at}]", t.strict, t.defer_loading
            )
            for at, t in enumerate(self.tools)
            if t.type in (None, "custom")  # the others are defined or run by Anthropic
        ]
        by_name = {tool.name: tool for tool in tools}
        system = _BILLING_LINE.sub("", message_of("system", self.system).text)
        messages = [Message("system", system)]
        for at, turn in enumerate(self.messages):
            messages += turn.messages(by_name, f"messages[{at}]")
        prefilled = messages[-1].role == "assistant" and not messages[-1].calls
        prefill = messages.pop().text if prefilled else ""
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise invalid("tool_choice.name", "name the tool to call")
        output_format = self.output_config.format or self.output_format
        return Conversation(
            messages=messages,
            tools=tools,
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            tool_name=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            response_schema=output_format.response_schema("output_config.format"),
            thinking=self._thinking(reasoning),
            template_kwargs=self.chat_template_kwargs,
            prefill=prefill,
        )

    def _thinking(self, settings: ReasoningSection) -> Thinking:
        if self.thinking is None:  # in this API a model thinks only when asked to
            return Thinking(enabled=settings.mode == "on")
        budget = self.thinking.budget_tokens
        if budget is None:
            budget = thinking_for(self.output_config.effort).budget
        return Thinking(self.thinking.type != "disabled", budget, self.output_config.effort)
