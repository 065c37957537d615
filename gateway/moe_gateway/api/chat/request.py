"""A chat completions request, and the conversation that it describes."""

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
    only_allowed,
    result_parts,
    role_of,
    thinking_for,
    tool_of,
)
from moe_gateway.api.errors import Json, invalid
from moe_gateway.api.openai_stream import StreamOptions
from moe_gateway.api.sampling_fields import Count, SamplingFields, TopLogprobs
from moe_gateway.conversation import Conversation, Message, Thinking, ToolSpec

_MODES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "required": "required",
    "any": "required",
}


class Function(Fields, kw_only=True):
    name: str | None = None
    description: str | None = None
    parameters: Any = None
    strict: bool | None = None
    arguments: Any = None


class Wrapped(Function, kw_only=True):
    """A tool, a call or a named choice. Some clients write the function's fields directly in it."""

    type: str | None = None
    id: str | int | None = None
    function: Function | None = None

    @property
    def inner(self) -> Function:
        return self.function or self


class Allowed(Fields, kw_only=True):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Wrapped]


class Choice(Wrapped, kw_only=True):
    allowed_tools: Allowed | None = None


class ChatMessage(Fields, kw_only=True):
    role: str
    content: Any = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: list[Wrapped] | None = None
    function_call: Function | None = None
    tool_call_id: str | int | None = None

    def message(self, where: str) -> Message:
        calls = [(_text(call.id), call.inner) for call in self.tool_calls or ()]
        calls += [("", self.function_call)] if self.function_call else []
        role = role_of(self.role, where)
        content = result_parts(self.content) if role == "tool" else self.content
        if not isinstance(content, str | None):
            parts = [content] if isinstance(content, dict) and "type" in content else content
            content = convert(parts, list[str | Part], f"{where}.content")
        message = message_of(role, content)
        reasoning = self.reasoning_content or self.reasoning or message.reasoning
        return replace(
            message,
            reasoning=reasoning if isinstance(reasoning, str) else "",
            calls=tuple(call_of(id, f.name or "", f.arguments) for id, f in calls),
            call_id=_text(self.tool_call_id),
        )


class ReasoningOptions(Fields, kw_only=True):
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Count | None = None


class ChatRequest(SamplingFields, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[list[Wrapped], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    functions: list[Any] | None = None
    tool_choice: str | Choice = "auto"
    parallel_tool_calls: bool = True
    response_format: Format = field(default_factory=Format)
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    enable_thinking: bool | None = None
    thinking_budget_tokens: Count | None = None
    chat_template_kwargs: Json = field(default_factory=dict)

    def conversation(self) -> Conversation:
        choice = self.tool_choice
        choice = Choice(type=choice) if isinstance(choice, str) else choice
        tools, name, mode = self._tools(), choice.inner.name, _MODES.get(choice.type or "")
        if allowed := choice.allowed_tools:
            tools = only_allowed(tools, [tool.inner.name or "" for tool in allowed.tools])
            mode = allowed.mode
        if not name and not mode:
            named = '{"type": "function", "function": {"name": …}}'
            raise invalid("tool_choice", f"use auto, none, required or {named}")
        return Conversation(
            messages=[m.message(f"messages[{at}]") for at, m in enumerate(self.messages)],
            tools=tools,
            tool_choice="required" if name or not mode else mode,
            tool_name=name,
            parallel_calls=self.parallel_tool_calls,
            response_schema=self.response_format.response_schema("response_format"),
            thinking=self._thinking(),
            template_kwargs=self.chat_template_kwargs,
        )

    def _tools(self) -> list[ToolSpec]:
        if self.functions:
            raise invalid("functions", "this older field is not supported; use tools")
        tools = []
        for at, tool in enumerate(self.tools):
            if tool.type == "custom":
                raise invalid(f"tools[{at}].type", "custom tools need /v1/responses")
            if tool.type in (None, "function"):
                f, where = tool.inner, f"tools[{at}].function"
                tools.append(tool_of(f.name, f.description, f.parameters, where, f.strict))
        return tools

    def _thinking(self) -> Thinking:
        effort = thinking_for(self.reasoning_effort or self.reasoning.effort)
        switches = (self.enable_thinking, self.reasoning.enabled, effort.enabled)
        budgets = (self.thinking_budget_tokens, self.reasoning.max_tokens, effort.budget)
        return Thinking(
            enabled=next((switch for switch in switches if switch is not None), None),
            budget=next((budget for budget in budgets if budget is not None), None),
            effort=effort.effort,
        )


def _text(call_id: str | int | None) -> str:
    return "" if call_id is None else str(call_id)
