"""The Responses API's kinds of tool, shown to the model as plain functions."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from moe_gateway.api.bodies import Fields, convert
from moe_gateway.api.chat_fields import tool_of
from moe_gateway.api.errors import invalid
from moe_gateway.conversation import ToolSpec

Kind = Literal["function", "custom", "tool_search"]

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputFormat(Fields, kw_only=True):
    syntax: str | None = None
    definition: str | None = None


class ResponsesTool(Fields, kw_only=True):
    type: str = "function"
    name: str | None = None
    description: str | None = None
    parameters: Any = None
    strict: bool | None = None
    defer_loading: bool | None = None
    format: InputFormat | None = None
    execution: str | None = None
    tools: Any = None


@dataclass(frozen=True)
class Origin:
    """A tool as the client knows it."""

    kind: Kind
    name: str
    namespace: str | None = None


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    def __init__(self) -> None:
        self.specs: dict[str, ToolSpec] = {}
        self._origins: dict[str, Origin] = {}

    def add(self, tools: Any, where: str, found: bool = False) -> list[ToolSpec]:
        """`found` tools come from a search result, which describes them where it stands."""
        added = self._read(tools, where, None)
        for spec in added:
            self.specs.setdefault(spec.name, replace(spec, deferred=True) if found else spec)
        return added

    def origin(self, name: str) -> Origin:
        """The namespace may be left out where only one tool has that name."""
        fitting = [origin for origin in self._origins.values() if origin.name == name]
        guess = fitting[0] if len(fitting) == 1 else Origin("function", name)
        return self._origins.get(name, guess)

    def _read(self, tools: Any, where: str, namespace: str | None) -> list[ToolSpec]:
        specs: list[ToolSpec] = []
        for at, tool in enumerate(convert(tools or [], list[ResponsesTool], where)):
            here = f"{where}[{at}]"
            if tool.type == "namespace":
                if not tool.name:
                    raise invalid(here, "a namespace needs a name")
                members = self._read(tool.tools, f"{here}.tools", flat_name(namespace, tool.name))
                if members and tool.description:
                    described = f"{tool.description}\n\n{members[0].description}"
                    members[0] = replace(members[0], description=described)
                specs += members
            elif tool.type in ("function", "custom") or tool.execution == "client":
                specs.append(self._spec(tool, here, namespace))
            # The other tools are hosted by OpenAI, and are ignored.
        return specs

    def _spec(self, tool: ResponsesTool, where: str, namespace: str | None) -> ToolSpec:
        kind: Kind = "function"
        name, description, parameters = tool.name, tool.description or "", tool.parameters
        if tool.type == "tool_search":
            kind = name = "tool_search"
        elif tool.type == "custom":
            kind, parameters = "custom", _FREE_TEXT
            if tool.format and tool.format.definition:
                grammar = f"{tool.format.syntax} grammar:\n{tool.format.definition}"
                description += f"\n\n`input` must follow this {grammar}"
        spec = tool_of(name, description, parameters, where, tool.strict, tool.defer_loading)
        flat = flat_name(namespace, spec.name)
        self._origins[flat] = Origin(kind, spec.name, namespace)
        return replace(spec, name=flat)
