"""`moe-ctl status`."""

import json

from moe_gateway.control.client import Control
from moe_gateway.ctl.options import AsJson, Port
from moe_gateway.status.report import report
from moe_gateway.status.single import single_snapshot


def status(
    port: Port = None,
    as_json: AsJson = False,
) -> None:
    """Show what the gateway is doing, and what limits its speed."""
    snapshot = single_snapshot(Control(port))
    print(json.dumps(snapshot, indent=2) if as_json else "\n".join(report(snapshot)))
