"""`moe-ctl status`."""

import json
from typing import Annotated

from typer import Option

from moe_gateway.control.client import Control
from moe_gateway.status.report import report
from moe_gateway.status.single import single_snapshot


def status(
    port: Annotated[int | None, Option(help="Which gateway, if several run.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print it for a program to read.")] = False,
) -> None:
    """Show what the gateway is doing, and what limits its speed."""
    snapshot = single_snapshot(Control(port))
    print(json.dumps(snapshot, indent=2) if as_json else "\n".join(report(snapshot)))
