"""A Responses request, and the conversation that it describes."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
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
)
from moe_gateway.api.errors import Json, invalid
from moe_gateway.api.responses.tools import Toolbox, flat_name
from moe_gateway.api.sampling_fields import Count, SamplingFields
from moe_gateway.conversation import Conversation, Message
from moe_gateway.prompts.history import describe_tools

_STATELESS = "nothing is stored here; send the whole history in `input`, with store: false"


class Item(Fields, kw_only=True):
    type: str | None = None
    role: str | None = None
    content: str | list[str | Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    output: Any = None
    tools: Any = None

    def message(self, toolbox: Toolbox, where: str) -> Message | None:
        match self.type:
            case None | "message":
                return message_of(role_of(self.role or "", where), self.content)
            case "reasoning":
                text = message_of("assistant", self.content or self.summary).text
                return Message("assistant", reasoning=text)
            case "function_call" | "custom_tool_call" | "tool_search_call":
                name = flat_name(self.namespace, self.name or "tool_search")
                custom = self.type == "custom_tool_call"
                arguments = {"input": self.input} if custom else self.arguments
                return Message("assistant", calls=(call_of(self.call_id, name, arguments),))
            case "function_call_output" | "custom_tool_call_output":
                parts = convert(result_parts(self.output), list[str | Part], f"{where}.output")
                return replace(message_of("tool", parts), call_id=self.call_id or "")
            case "tool_search_output":
                found = toolbox.add(self.tools, f"{where}.tools", found=True)
                return Message("tool", describe_tools(found), call_id=self.call_id or "")
            case "item_reference":
                raise invalid(where, _STATELESS)
        # Hosted tools' items carry no text. Any other that does is kept.
        return message_of("user", self.content) if self.content else None


class NamedChoice(Fields, kw_only=True, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None  # these two are for the type allowed_tools
    tools: "list[NamedChoice] | None" = None

    def flat_name(self, toolbox: Toolbox) -> str:
        origin = toolbox.origin(flat_name(self.namespace, self.name or ""))
        return flat_name(origin.namespace, origin.name)


class ReasoningOptions(Fields, kw_only=True):
    effort: str | None = None
    summary: str | None = None


class TextOptions(Fields, kw_only=True):
    format: Format | None = None


class ResponsesRequest(SamplingFields, kw_only=True):
    input: str | list[Item] = ""
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[Any], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    text: TextOptions = field(default_factory=TextOptions)
    metadata: Json = field(default_factory=dict)
    previous_response_id: str = ""
    conversation_id: Any = field(default=None, name="conversation")
    background: bool = False
    chat_template_kwargs: Json = field(default_factory=dict)

    def conversation(self, toolbox: Toolbox) -> Conversation:
        """Fills `toolbox`."""
        stateful = {
            "previous_response_id": self.previous_response_id,
            "conversation": self.conversation_id,
            "background": self.background,
        }
        for param in filter(stateful.get, stateful):
            raise invalid(param, _STATELESS)
        if not self.input and not self.instructions:
            raise invalid("input", "give a string or at least one item")
        toolbox.add(self.tools, "tools")
        messages = self._messages(toolbox)
        choice, name, tools = self.tool_choice, None, list(toolbox.specs.values())
        if isinstance(choice, NamedChoice) and choice.type == "allowed_tools":
            names = [tool.flat_name(toolbox) for tool in choice.tools or () if tool.name]
            choice, tools = choice.mode or "auto", only_allowed(tools, names)
        if isinstance(choice, NamedChoice):
            if not choice.name:
                raise invalid(
                    "tool_choice", "use auto, none, required, or one tool's type and name"
                )
            name, choice = choice.flat_name(toolbox), "required"
        return Conversation(
            messages=messages,
            tools=tools,
            tool_choice=choice,
            tool_name=name,
            parallel_calls=self.parallel_tool_calls,
            response_schema=(self.text.format or Format()).response_schema("text.format"),
            thinking=thinking_for(self.reasoning.effort),
            template_kwargs=self.chat_template_kwargs,
        )

    def echoed(self) -> Json:
        """The fields that a response object repeats."""
        names = ["instructions", "max_output_tokens", "metadata", "parallel_tool_calls"]
        names += ["reasoning", "tool_choice", "tools"]
        return {name: msgspec.to_builtins(getattr(self, name)) for name in names}

    def _messages(self, toolbox: Toolbox) -> list[Message]:
        messages = [Message("system", self.instructions or "")]
        if isinstance(self.input, str):
            return [*messages, Message("user", self.input)]
        for at, item in enumerate(self.input):
            message = item.message(toolbox, f"input[{at}]")
            if message and message.role == messages[-1].role == "assistant":
                message = _one_turn(messages.pop(), message)
            if message:
                messages.append(message)
        return messages


def _one_turn(first: Message, second: Message) -> Message:
    """A turn comes back as separate items: its reasoning, its text and each call."""
    return Message(
        "assistant",
        text="\n".join(filter(None, (first.text, second.text))),
        reasoning="\n".join(filter(None, (first.reasoning, second.reasoning))),
        calls=first.calls + second.calls,
    )
