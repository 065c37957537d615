"""`moe-ctl check`."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

from moe_gateway.client.control import Control
from moe_gateway.ctl.options import AsJson, Port
from moe_gateway.ctl.output import report_checks

PAUSE_NOTICE = (
    "The gateway finishes its replies and frees its memory. New requests wait for the check."
)


def check(
    model: Annotated[
        str | None, Option(metavar="PATH|NAME", help="Instead of the model in use.")
    ] = None,
    port: Port = None,
    as_json: AsJson = False,
) -> None:
    """Test that a model gives right answers on this machine, and time it."""
    from moe_gateway.ctl.check.sequence import run_checks
    from moe_gateway.ctl.check.subject import find_subject

    control = Control(port)
    described = control.describe()
    path, settings = find_subject(os.path.expanduser((model or "").strip()), control, described)
    private = (path, path.parent, Path.home(), tempfile.gettempdir())
    with contextlib.ExitStack() as stack:
        if described:  # two engines would not fit
            print(PAUSE_NOTICE, file=sys.stderr)
            stack.enter_context(control.held("moe-ctl check runs"))
        results = (result.without_paths(private) for result in run_checks(path, settings))
        report_checks(results, as_json)
