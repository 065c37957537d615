"""`moe-ctl doctor`."""

import os
from typing import Annotated

from typer import Option

from moe_gateway.ctl.options import AsJson, Port
from moe_gateway.ctl.output import report_checks


def doctor(
    model: Annotated[
        str | None, Option(metavar="PATH|NAME", help="Check this model's disk instead.")
    ] = None,
    port: Port = None,
    as_json: AsJson = False,
) -> None:
    """Check the driver, the disk, the limits, the sandbox and the power state."""
    from moe_gateway.ctl.doctor.checkup import check_all

    report_checks(check_all(model and os.path.expanduser(model.strip()), port), as_json)
