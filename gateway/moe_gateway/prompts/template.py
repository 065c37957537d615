"""A model's Jinja chat template, in Jinja's sandbox, with the extensions of transformers."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moe_engine.errors import UserError

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\n' }}"
)


class TemplateRefusal(UserError):
    """The template raised on this conversation."""


class _Generation(Extension):
    """`{% generation %}` marks spans for training; here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, it keeps key order and escapes no HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Template:
    def __init__(self, source: str, origin: str, mark: Callable[[str], str]) -> None:
        """`mark` rewrites each string literal. `origin` names the source in messages."""
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _tojson
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            tree = environment.parse(source)
            for constant in tree.find_all(nodes.Const):
                if isinstance(constant.value, str):
                    constant.value = mark(constant.value)
            for text in tree.find_all(nodes.TemplateData):
                text.data = mark(text.data)
            self._template = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"the chat template in {origin} has an error at line {error.lineno} "
                f"({error.message}); point model.chat_template at a working one"
            ) from None

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except Exception as error:  # a template is a program, and can fail in any way
            why = str(error).encode(errors="ignore").decode()
            raise TemplateRefusal(f"the chat template refuses these messages: {why}") from None
