"""`moe-ctl`: a module or folder for each command, which imports heavy parts only when it runs."""

import io
import sys
from collections.abc import Callable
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


_COMMANDS: dict[str, Callable[..., None]] = {  # in the order that a new user needs them
    "plan": plan_command.plan,
    "pull": pull.pull,
    "install": install.install,
    "check": check_command.check,
    "connect": connect_command.connect,
    "chat": chat_command.chat,
    "list": library.list_,
    "use": switching.use,
    "stop": switching.stop,
    "rm": library.rm,
    "get": settings.get,
    "set": settings.set_,
    "reload": settings.reload,
    "status": status.status,
    "doctor": doctor_command.doctor,
    "requests": requests_command.requests,
    "sessions": sessions.sessions,
    "parse": parse.parse,
    "bench": bench_command.bench,
}
for _name, _command in _COMMANDS.items():
    # Without a short help, the list of commands would cut each description off.
    app.command(_name, short_help=(_command.__doc__ or "").partition("\n\n")[0])(_command)
app.add_typer(suite_command.app, name="suite")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be ASCII
    try:
        app(prog_name="moe-ctl")
    except UserError as error:
        sys.exit(f"moe-ctl: {error}")
