"""`moe-ctl list` and `rm`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from moe_engine.errors import UserError
from moe_gateway.client.control import Control
from moe_gateway.client.library_wording import COLUMNS, LISTING_SECONDS, STOP_SECONDS, cells
from moe_gateway.client.session_wording import counted
from moe_gateway.config import folders
from moe_gateway.config.sizes import format_size
from moe_gateway.ctl.options import AsJson, Port
from moe_gateway.ctl.output import print_json
from moe_gateway.json_input import Json
from moe_gateway.terminal import printable, table

if TYPE_CHECKING:
    from moe_gateway.library.entry import Entry

_HIDDEN = (
    "the running gateway does not see it; run `moe-ctl install` again if it is the service, and "
    "restart it"
)


def list_(port: Port = None, as_json: AsJson = False) -> None:
    """List the installed models, with those of Ollama, LM Studio, llama.cpp and Hugging Face."""
    from moe_gateway.library.store_folders import unreadable_folders

    control = Control(port)
    models = _of_gateway(control) if port is not None or control.sockets() else _on_disk()
    notes = [
        f"{folder} cannot be read, so any models of {store} there are left out."
        for store, folder in unreadable_folders()
    ]
    if as_json:
        return print_json({"models": models, "notes": notes})
    if not models:
        notes.insert(0, "No models yet. `moe-ctl pull qwen3.6` downloads one.")
    else:
        rows = [[name.upper() for name in COLUMNS], *map(cells, models)]
        print(*table(rows, left=len(COLUMNS)), sep="\n")
    if lines := [*_remarks(models), *notes]:
        print(*([""] if models else []), *map(printable, lines), sep="\n")


def _remarks(models: list[Json]) -> Iterator[str]:
    for model in models:
        if model["known_as"]:
            yield f"{model['name']} is also listed as {', '.join(model['known_as'])}."
    yield from (f"{model['name']}: {model['problem']}" for model in models if model["problem"])


def _on_disk() -> list[Json]:
    from moe_gateway.library.listing import Library

    configured = _configured()
    return [
        entry.summary(default=bool(configured and entry.path == configured.path))
        for entry in Library(configured).entries()
    ]


def _of_gateway(control: Control) -> list[Json]:
    """The gateway's models, and then those that its sandbox or its variables keep from it."""
    from moe_gateway.library.entry import described, shown_name
    from moe_gateway.library.listing import Library, file_of

    answer = control.ask("GET", "/models", seconds=LISTING_SECONDS)
    models: list[Json] = answer["models"]
    seen = {shown_name(file_of(Path(model["path"]))) for model in models}
    unseen = [e for e in Library().found() if shown_name(file_of(e.path)) not in seen]
    why = "the running gateway forwards to engine.url" if answer["upstream"] else _HIDDEN
    summaries = (described(entry).summary() for entry in unseen)
    return models + [model | {"problem": model["problem"] or why} for model in summaries]


def _configured() -> "Entry | None":
    """The model of the config's `model.path`, if it has one that can be found."""
    from moe_gateway.config.sources import load_settings
    from moe_gateway.library.find import find_model
    from moe_gateway.library.listing import configured_entry

    model = load_settings().model
    with contextlib.suppress(UserError):
        if model.path:
            return configured_entry(find_model(model.path), model.alias, model.path)
    return None


def rm(
    name: Annotated[str, Argument(help="A name from `moe-ctl list`.")],
    force: Annotated[bool, Option("--force", help="Even if the config names it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete a model from the models folder, with its checkpoints and sessions."""
    from moe_gateway.library.listing import Library
    from moe_gateway.library.removal import removable
    from moe_gateway.sessions.model_erasure import erase_model

    configured = _configured()
    library = Library(configured)
    listed, own = removable(library, name)
    if configured and listed.path == configured.path and not force:
        raise UserError(
            f"{listed.name} is model.path in {folders.config_file()}, so the next start would "
            "fail; choose another with `moe-ctl set model.path=NAME --save`, or add --force"
        )
    names = set(library.names_of(listed))
    for socket in Control().sockets():
        body = {"path": os.fsencode(own.path).hex()}
        answer = Control(int(socket.stem)).ask("POST", "/models/forget", body, STOP_SECONDS)
        names.update(answer["names"])
    removed = listed if listed.path == own.path else own
    report: Json = {"name": removed.name} | erase_model(own.path, names)
    if as_json:
        print_json(report)
    else:
        print(printable(_removed(report)))
    if stays := report["not_erased"]:
        path, why = next(iter(stays.items()))
        files = counted(len(stays), "file")
        raise UserError(
            printable(f"{files} could not be deleted, such as {path} ({why}); check its folder")
        )


def _removed(report: Json) -> str:
    if report["link_to"]:
        return f"Removed the link {report['name']}. The model stays at {report['link_to']}."
    return (
        f"Removed {report['name']}: {counted(report['model_files'], 'file')} of "
        f"{format_size(report['model_bytes'])}, and {format_size(report['cache_bytes'])} of "
        "checkpoints and sessions."
    )
