"""`moe-ctl connect`."""

import contextlib
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moe_engine.errors import UserError
from moe_engine.model_file.shards import is_model_name, model_in, model_name
from moe_gateway.client.control import Control
from moe_gateway.client.locate import Location, configured_gateway, running_gateway
from moe_gateway.client.public_api import ErrorStatus, ListedModel, PublicApi, choose_model
from moe_gateway.config.model_names import may_be_name
from moe_gateway.ctl.connect.agents import AGENT_SETUPS
from moe_gateway.ctl.connect.editors import EDITOR_SETUPS
from moe_gateway.ctl.connect.setup import Endpoint
from moe_gateway.ctl.options import ApiKey, Port, Url
from moe_gateway.ctl.output import print_json
from moe_gateway.terminal import printable

SETUPS = AGENT_SETUPS | EDITOR_SETUPS
NO_KEY = "no-key-needed"  # clients insist on one
ANSWER_SECONDS = 10
_OTHER_NAMES = {"claudecode": "claude", "qwencode": "qwen", "hermesagent": "hermes"}
_OTHER_NAMES |= {"piagent": "pi", "code": "vscode", "copilot": "vscode"}


def _client_names() -> list[str]:
    return list(SETUPS)


def connect(
    client: Annotated[str, Argument(help=", ".join(SETUPS), autocompletion=_client_names)],
    model: Annotated[str, Option("--model", "-m", help="Default: the gateway's.")] = "",
    port: Port = None,
    url: Url = "",
    api_key: ApiKey = "",
    config: Annotated[Path | None, Option(help="The gateway's config file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print it for a program to apply.")] = False,
) -> None:
    """Print the configuration that points a coding client or an editor at the gateway."""
    names = {_letters(name): name for name in SETUPS} | _OTHER_NAMES
    if not (name := names.get(_letters(client))):
        raise UserError(f"there is no client {client!r}; choose one of {', '.join(SETUPS)}")
    if url:
        server = PublicApi(url, api_key, ANSWER_SECONDS)
        endpoint = _endpoint(server.root, api_key, model, server.models())
    else:
        endpoint = _local_endpoint(_locate(port, config), api_key, model)
    setup = SETUPS[name](endpoint)
    if as_json:
        print_json(asdict(setup))
        return
    parts = ["# " + note.replace("\n", "\n# ") for note in setup.notes]
    parts += [f"# Add to {path}:\n{text}" for path, text in setup.files.items()]
    print(*parts, f"# Start it with:\n{setup.launch_line()}", sep="\n\n")


def _letters(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _locate(port: int | None, config: Path | None) -> Location:
    """The running gateway. Failing that, or with `config`, the one that is configured."""
    ports = [] if config else [path.stem for path in Control().sockets()]
    if ports if port is None else str(port) in ports:
        return running_gateway(port)
    return configured_gateway(config, port)


def _local_endpoint(gateway: Location, key: str, model: str) -> Endpoint:
    key = key or gateway.key
    try:
        listed = PublicApi(gateway.url, key, ANSWER_SECONDS).models()
    except UserError as error:
        if isinstance(error, ErrorStatus) and error.status == 401:
            raise
        print(
            f"moe-ctl: no gateway is ready at {gateway.url}, so this uses the configured context; "
            "run it again once the gateway serves, since the model or memory can lower that",
            file=sys.stderr,
        )
        name = model or gateway.alias or _configured_name(gateway.model_path) or "local"
        listed = [ListedModel(name, gateway.context)]
    return _endpoint(gateway.url, key, model, listed)


def _endpoint(url: str, key: str, model: str, listed: list[ListedModel]) -> Endpoint:
    chosen = choose_model(model, listed)
    library = {printable(each.name): each.context for each in listed}
    seeing = frozenset(printable(each.name) for each in listed if each.sees)
    return Endpoint(url, key or NO_KEY, printable(chosen.name), chosen.context, library, seeing)


def _configured_name(path: str) -> str:
    if may_be_name(path, Path()) and not is_model_name(path):
        return path
    with contextlib.suppress(UserError):
        return model_name(model_in(Path(path))) if path else ""
    return ""
