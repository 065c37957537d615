"""`moe-ctl`: a module or folder for each command, which imports heavy parts only when it runs."""

import io
import sys
from typing import Annotated

import typer

from moe_engine.errors import UserError
from moe_gateway.ctl import (
    install,
    library,
    parse,
    pull,
    sessions,
    settings,
    status,
    switching,
)
from moe_gateway.ctl.bench import command as bench_command
from moe_gateway.ctl.chat import command as chat_command
from moe_gateway.ctl.check import command as check_command
from moe_gateway.ctl.connect import command as connect_command
from moe_gateway.ctl.doctor import command as doctor_command
from moe_gateway.ctl.plan import command as plan_command
from moe_gateway.ctl.requests import command as requests_command
from moe_gateway.ctl.suite import command as suite_command
from moe_gateway.version import version

__all__ = ["main"]

app = typer.Typer(
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"moe-ctl {version()}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Inspect and set up moe-gateway."""


# Commands, as `app.command()(module.function)`:
app.command()(bench_command.bench)
app.command()(chat_command.chat)
app.command()(check_command.check)
app.command()(connect_command.connect)
app.command()(doctor_command.doctor)
app.command()(install.install)
app.command("list")(library.list_)
app.command()(library.rm)
app.command()(parse.parse)
app.command()(requests_command.requests)
app.command()(sessions.sessions)
app.command()(settings.get)
app.command("set")(settings.set_)
app.command()(settings.reload)
app.command()(plan_command.plan)
app.command()(pull.pull)
app.add_typer(suite_command.app, name="suite")
app.command()(status.status)
app.command()(switching.stop)
app.command()(switching.use)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be ASCII
    try:
        app(prog_name="moe-ctl")
    except UserError as error:
        sys.exit(f"moe-ctl: {error}")
