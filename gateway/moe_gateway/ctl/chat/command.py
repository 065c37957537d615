"""`moe-ctl chat`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moe_engine.errors import UserError
from moe_gateway.client.locate import running_gateway
from moe_gateway.client.public_api import PublicApi
from moe_gateway.config import text_file
from moe_gateway.ctl.chat.dialogue import Dialogue
from moe_gateway.ctl.chat.prompt import converse
from moe_gateway.ctl.options import ApiKey, Port, Url

MAX_INPUT_MIB = 32
COMPLETION_SECONDS = 2


def _model_names(incomplete: str) -> list[str]:
    with contextlib.suppress(UserError):
        gateway = running_gateway(None)
        models = PublicApi(gateway.url, gateway.key, COMPLETION_SECONDS).models()
        names = (model.name for model in models)
        # A shell may evaluate what it is offered, and a file can have any name.
        plain = (name for name in names if all(c.isalnum() or c in "._-:/@+" for c in name))
        return [name for name in plain if name.startswith(incomplete)]
    return []


def chat(
    prompt: Annotated[
        list[str] | None, Argument(help="Answer this and exit. Piped text is added to it.")
    ] = None,
    model: Annotated[
        str, Option("--model", "-m", help="Default: the gateway's.", autocompletion=_model_names)
    ] = "",
    system: Annotated[str, Option("--system", "-s", help="A system prompt.")] = "",
    think: Annotated[bool | None, Option(help="Reason first. Default: as configured.")] = None,
    port: Port = None,
    url: Url = "",
    api_key: ApiKey = "",
) -> None:
    """Chat with a model in the terminal, or answer one prompt."""
    if not url:
        gateway = running_gateway(port)
        url = gateway.url
        api_key = api_key or gateway.key
    dialogue = Dialogue(PublicApi(url, api_key), system, think)
    dialogue.choose(model)
    is_typed = sys.stdin is not None and sys.stdin.isatty()
    if is_typed and not prompt:
        return converse(dialogue)
    parts = [" ".join(prompt or ()), "" if is_typed else _piped_text()]
    if not (text := "\n\n".join(part for part in parts if part.strip())):
        raise UserError("the prompt is empty; give it as arguments, or pipe it in")
    dialogue.ask(text)


def _piped_text() -> str:
    most = MAX_INPUT_MIB << 20
    data = sys.stdin.buffer.read(most + 1) if sys.stdin else b""
    if len(data) > most:
        raise UserError(f"the piped text is over {MAX_INPUT_MIB} MiB; send a part of it")
    return text_file.plain(text_file.decode(data, Path("the piped text")))
