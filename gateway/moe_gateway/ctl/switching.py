"""`moe-ctl use` and `stop`."""

from typing import Annotated
from urllib.parse import urlencode

from typer import Argument

from moe_gateway.client.control import Control
from moe_gateway.client.library_wording import STOP_SECONDS, USE_SECONDS, switch_outcome
from moe_gateway.ctl.options import AsJson, Port
from moe_gateway.ctl.output import print_json
from moe_gateway.json_input import Json


def use(
    name: Annotated[str, Argument(help="A name from `moe-ctl list`.")],
    port: Port = None,
    as_json: AsJson = False,
) -> None:
    """Load a model, and make it the running gateway's default."""
    query = urlencode({"name": name}, errors="replace")
    answer = Control(port).ask("POST", f"/models/use?{query}", seconds=USE_SECONDS)
    _report(answer, as_json)


def stop(port: Port = None, as_json: AsJson = False) -> None:
    """Unload the model to free its memory. The next request loads one again."""
    answer = Control(port).ask("POST", "/models/stop", seconds=STOP_SECONDS)
    _report(answer, as_json)


def _report(answer: Json, as_json: bool) -> None:
    if as_json:
        return print_json(answer)
    print(switch_outcome(answer))
