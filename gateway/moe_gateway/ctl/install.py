"""`moe-ctl install`."""

from typing import Annotated

from typer import Option

from moe_engine.errors import UserError
from moe_gateway.terminal import printable


def install(
    model: Annotated[
        str | None, Option(metavar="PATH|NAME", help="The model to serve; sets model.path.")
    ] = None,
    models: Annotated[
        list[str] | None,
        Option(metavar="FOLDER", help="Another folder that the service may read; may be repeated."),
    ] = None,
    uninstall: Annotated[
        bool, Option("--uninstall", help="Remove the unit and the config, and keep the data.")
    ] = False,
) -> None:
    """Write the systemd user unit and a commented config."""
    from moe_gateway.systemd import installation

    if uninstall and (model or models):
        raise UserError("--uninstall takes no other option; leave out --model and --models")
    try:
        lines = installation.uninstall() if uninstall else installation.install(model, models or ())
    except OSError as error:
        raise UserError(printable(f"{error.filename}: {error.strerror}; check it")) from None
    except UserError as error:
        raise UserError(printable(str(error))) from None
    if model:
        lines += _warnings_about_the_start()
    print(*map(printable, lines), sep="\n")


def _warnings_about_the_start() -> list[str]:
    """A config that was kept may have limits or a suite that suit only the model before."""
    from moe_gateway.config.sources import load_settings
    from moe_gateway.ctl.plan.next_start import check_start

    try:
        check_start(load_settings(environment={}))
    except UserError as error:
        return [f"the next start would fail: {error}"]
    return []
