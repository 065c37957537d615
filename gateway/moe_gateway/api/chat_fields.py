"""What the three chat APIs have in common: content parts, tools, formats and reasoning effort."""

import json
from collections.abc import Iterable
from typing import Any

from moe_gateway.api.bodies import Fields
from moe_gateway.api.errors import Json, invalid
from moe_gateway.conversation import Call, Message, Role, Thinking, ToolSpec
from moe_gateway.json_input import parse_json
from moe_gateway.replies.schemas import usable_schema

MAX_TOOLS = 1024

_EFFORT_BUDGETS = {"minimal": 512, "low": 2048}  # tokens; higher efforts keep the configured one
_MEDIA = ("image", "audio", "video", "file", "document")
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class Part(Fields, kw_only=True):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: Any = None
    image_url: Any = None

    def __post_init__(self) -> None:
        if self.image_url and not self.text:
            self.type = "image"


class SchemaFormat(Fields, kw_only=True):
    schema: Any = None


class Format(SchemaFormat, kw_only=True):
    type: str = "text"
    json_schema: SchemaFormat | None = None

    def response_schema(self, where: str) -> Json | None:
        if self.type == "text":
            return None
        if self.type not in ("json_object", "json_schema"):
            raise invalid(f"{where}.type", "use text, json_object or json_schema")
        schema = (self.json_schema or self).schema
        if schema is None and self.type == "json_schema" and not self.json_schema:
            raise invalid(where, "json_schema needs a schema")
        if schema is None:
            return {"type": "object"}
        return usable_schema(schema, f"{where}.schema")


def role_of(name: str, where: str) -> Role:
    if name not in _ROLES:
        raise invalid(f"{where}.role", "use system, developer, user, assistant or tool")
    return _ROLES[name]


def message_of(role: Role, content: str | Iterable[str | Part] | None) -> Message:
    """Parts are joined by line breaks, and those that are not text become placeholders."""
    texts, thoughts, media = [], [], []
    for part in [content] if isinstance(content, str) else content or ():
        text = part if isinstance(part, str) else part.text or part.refusal
        if text or isinstance(part, str) or part.type.endswith(("text", "refusal")):
            texts.append(text)
            continue
        if isinstance(part.thinking, str):
            thoughts.append(part.thinking)
            continue
        kind = next((kind for kind in _MEDIA if kind in part.type), part.type[:40])
        media.append(kind)
        texts.append(f"[{kind} omitted: this model reads only text]")
    return Message(role, "\n".join(filter(None, texts)), "\n".join(thoughts), media=tuple(media))


def result_parts(content: Any) -> list[Any]:
    """A tool's result may be any JSON. What is not text or content parts is shown as JSON."""
    if content is None or isinstance(content, str):
        return [content or ""]
    if isinstance(content, list) and any(map(_is_part, content)):
        return [part if _is_part(part) else _as_json(part) for part in content if part is not None]
    if isinstance(content, dict) and content.keys() == {"type", "text"}:
        return [content]
    return [] if content == [] else [_as_json(content)]


def _is_part(value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(value.get("type"), str) or value.keys() == {"text"}
    return isinstance(value, str)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def call_of(call_id: str | None, name: str, arguments: Any) -> Call:
    """A call from the history. One that was cut off still shows the model what it wrote."""
    value = arguments
    try:
        for _ in range(2):  # some clients encode the arguments twice
            if isinstance(value, str):
                value = parse_json(value.strip() or "{}")
    except ValueError:
        value = arguments
    if not isinstance(value, dict):
        value = {} if value is None else {"unparsed_arguments": arguments}
    return Call(call_id or "", name, value)


def tool_of(
    name: str | None,
    description: str | None,
    parameters: Any,
    where: str,
    strict: bool | None = False,
    deferred: bool | None = False,
) -> ToolSpec:
    if not name or not name.strip():
        raise invalid(where, "a tool needs a name")
    if parameters is None:
        parameters = {"type": "object", "properties": {}}
    parameters = usable_schema(parameters, f"the schema of {where}")
    return ToolSpec(name, description or "", parameters, bool(strict), bool(deferred))


def only_allowed(tools: list[ToolSpec], names: list[str]) -> list[ToolSpec]:
    if unknown := set(names) - {tool.name for tool in tools}:
        raise invalid("tool_choice", f"it allows {min(unknown)!r}, which is not in tools")
    return [tool for tool in tools if tool.name in names]


def thinking_for(effort: str | None) -> Thinking:
    if not effort:
        return Thinking()
    return Thinking(effort not in ("none", "off"), _EFFORT_BUDGETS.get(effort), effort)
