"""A chat completions request, and the conversation that it describes."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from moe_gateway.api.bodies import Fields
from moe_gateway.api.chat_fields import (
    MAX_TOOLS,
    Format,
    Part,
    call_of,
    message_of,
    role_of,
    thinking_for,
    tool_of,
)
from moe_gateway.api.errors import Json, invalid
from moe_gateway.api.openai_stream import StreamOptions
from moe_gateway.api.sampling_fields import Count, SamplingFields, TopLogprobs
from moe_gateway.conversation import Conversation, Message, Thinking, ToolSpec


class Function(Fields, kw_only=True):
    name: str | None = None
    description: str | None = None
    parameters: Any = None
    strict: bool | None = None
    arguments: Any = None


class Wrapped(Fields, kw_only=True):
    """A tool, a call or a named choice."""

    type: str | None = None
    id: str | None = None
    function: Function = field(default_factory=Function)


class ChatMessage(Fields, kw_only=True):
    role: str
    content: str | list[str | Part] | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: list[Wrapped] | None = None
    function_call: Function | None = None
    tool_call_id: str | None = None

    def message(self, where: str) -> Message:
        calls = [(call.id, call.function) for call in self.tool_calls or ()]
        calls += [(None, self.function_call)] if self.function_call else []
        reasoning = self.reasoning_content or self.reasoning
        return replace(
            message_of(role_of(self.role, where), self.content),
            reasoning=reasoning if isinstance(reasoning, str) else "",
            calls=tuple(call_of(id, f.name or "", f.arguments) for id, f in calls),
            call_id=self.tool_call_id or "",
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
    tool_choice: Literal["auto", "none", "required"] | Wrapped = "auto"
    parallel_tool_calls: bool = True
    response_format: Format = field(default_factory=Format)
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    enable_thinking: bool | None = None
    thinking_budget_tokens: Count | None = None
    chat_template_kwargs: Json = field(default_factory=dict)

    def conversation(self) -> Conversation:
        choice, name = self.tool_choice, None
        if isinstance(choice, Wrapped):
            name, choice = choice.function.name, "required"
            if not name:
                raise invalid("tool_choice", 'write {"type": "function", "function": {"name": …}}')
        return Conversation(
            messages=[m.message(f"messages[{at}]") for at, m in enumerate(self.messages)],
            tools=self._tools(),
            tool_choice=choice,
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
                f, where = tool.function, f"tools[{at}].function"
                tools.append(tool_of(f.name, f.description, f.parameters, where, f.strict))
        return tools

    def _thinking(self) -> Thinking:
        effort = thinking_for(self.reasoning_effort or self.reasoning.effort)
        switches = (self.enable_thinking, self.reasoning.enabled, effort.enabled)
        budgets = (self.thinking_budget_tokens, self.reasoning.max_tokens, effort.budget)
        return Thinking(
            enabled=next((switch for switch in switches if switch is not None), None),
            budget=next((budget for budget in budgets if budget is not None), None),
        )
