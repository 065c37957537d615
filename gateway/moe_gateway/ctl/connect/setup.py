"""What a client is told of the gateway, and the form of its configuration."""

import json
import shlex
from dataclasses import dataclass, field, replace

PROVIDER = "moe-gateway"


@dataclass(frozen=True)
class Endpoint:
    url: str  # without /v1
    key: str
    model: str
    context: int
    library: dict[str, int] = field(default_factory=dict)  # every model's context, by its name
    seeing: frozenset[str] = frozenset()  # the models that read images

    @property
    def sees(self) -> bool:
        return self.model in self.seeing

    @property
    def output(self) -> int:
        """The tokens of the context that clients reserve for the reply."""
        return min(16_384, self.context // 4)

    def each_model(self) -> list["Endpoint"]:
        """An endpoint for each model, this one's first."""
        contexts = {self.model: self.context} | self.library
        return [replace(self, model=name, context=context) for name, context in contexts.items()]


@dataclass(frozen=True)
class Setup:
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # by path
    notes: list[str] = field(default_factory=list)

    def launch_line(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        return " \\\n  ".join([*variables, shlex.join(self.command)])


def as_json(value: object, indent: int | None = 2) -> str:
    """Spells a value as JSON, whose strings are also strings in TOML and in YAML."""
    return json.dumps(value, indent=indent, ensure_ascii=False)
