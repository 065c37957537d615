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
    print(*map(printable, lines), sep="\n")
