"""`moe-ctl pull`."""

import os
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moe_engine.errors import UserError
from moe_gateway.config import folders
from moe_gateway.config.sizes import format_size
from moe_gateway.ctl.options import AsJson
from moe_gateway.ctl.output import print_json
from moe_gateway.library.catalogue import SHORT_NAMES, STARTER_NAME, parse_name
from moe_gateway.terminal import printable

WORTH_A_FORECAST_BYTES = 64 << 30


def pull(
    name: Annotated[str, Argument(help=f"{', '.join(SHORT_NAMES)}, or OWNER/REPOSITORY[:QUANT].")],
    to: Annotated[Path | None, Option(help="A folder other than the models folder.")] = None,
    model_only: Annotated[
        bool, Option("--model-only", help="Leave out the files that go beside the model.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Download a model and check it. Run it again to resume."""
    folder = Path(os.path.expanduser(to)).absolute() if to else folders.models_dir()
    beside: list[Path] = []
    if name.strip().lower() == STARTER_NAME:
        from moe_gateway.library.starter import ensure_starter_model

        model = ensure_starter_model(folder)
    else:
        from moe_gateway.library import hub
        from moe_gateway.library.copies import foreign_copy

        address, quant = parse_name(name)
        repository = hub.Repository(address)
        files = repository.model(quant)
        if not to and (copy := foreign_copy(list(files.values()))):
            first = next(iter(files.values())).name
            if lacking := {} if model_only else repository.projector_for(copy, first):
                beside = hub.pull_beside(lacking, folder / first, folder)
            return _report_copy(copy.name, copy.origin, copy.path, beside, as_json)
        model = hub.pull(files, folder, partial(_say_speed, folder))
        if not model_only:
            beside = hub.pull_beside(repository.companions(model), model, folder)
    if as_json:
        paths = {"path": str(model), "companions": list(map(str, beside))}
        return print_json(paths)
    for companion in beside:
        print(printable(f"Beside the model: {companion.name}"))
    print(printable(f"Serve it with: {shlex.join(['moe-gateway', '--model', str(model)])}"))


def _say_speed(folder: Path, headers: Path, nbytes: int) -> None:
    """The download goes on whatever this says, since the model may be for another machine."""
    if nbytes < WORTH_A_FORECAST_BYTES:
        return
    from moe_gateway.ctl.plan.command import expected_speed

    try:
        outlook = f"On this machine, expect {expected_speed(headers, folder)}"
    except UserError as error:
        outlook = f"It would not start here: {str(error).replace(f'{headers.parent}/', '')}"
    size = f"This download is {format_size(nbytes)}."
    advice = "`moe-ctl plan --model NAME` gives the details, and Ctrl-C stops the download."
    print(printable(f"{size} {outlook}. {advice}"), file=sys.stderr)


def _report_copy(name: str, origin: str, path: Path, beside: list[Path], as_json: bool) -> None:
    if as_json:
        found = {
            "path": str(path),
            "companions": list(map(str, beside)),
            "name": name,
            "origin": origin,
        }
        return print_json(found)
    opening = f"Only {beside[0].name} was needed" if beside else "Nothing to download"
    print(printable(f"{opening}: {origin} has this file, and it is used where it lies."))
    print(printable(f"Serve it with: {shlex.join(['moe-gateway', '--model', name])}"))
