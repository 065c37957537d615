"""`moe-ctl get`, `set` and `reload`."""

import contextlib
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from moe_engine.errors import UserError
from moe_gateway.client.change_progress import ChangeProgress
from moe_gateway.client.control import Control
from moe_gateway.config.assignment import Assignment, parse_assignment
from moe_gateway.config.model_names import may_be_name
from moe_gateway.ctl.options import AsJson, Port
from moe_gateway.ctl.output import print_json
from moe_gateway.json_input import Json
from moe_gateway.systemd.change import change
from moe_gateway.terminal import printable


def get(
    keys: Annotated[list[str] | None, Argument(help="Keys or sections; none for all.")] = None,
    port: Port = None,
    as_json: AsJson = False,
) -> None:
    """Show the settings in force, or the config's if no gateway runs."""
    from moe_gateway.config.settings import KEYS, as_text
    from moe_gateway.config.sources import load_settings, unknown_key

    running = Control(port).describe()
    values = running["in_force"] if running else load_settings().shown()
    chosen = {} if keys else values
    for name in keys or ():
        found = [key for key in KEYS if name.strip() in (key, key.split(".")[0])]
        if not found:
            raise UserError(unknown_key(name))
        chosen |= {key: values[key] for key in found}
    if as_json:
        print_json({"running": bool(running), "settings": chosen})
        return
    for key, value in chosen.items():
        print(printable(as_text(key, value) if keys == [key] else f"{key} = {as_text(key, value)}"))


def set_(
    assignments: Annotated[list[str], Argument(metavar="KEY=VALUE...")],
    save: Annotated[bool, Option("--save", help="Also keep it in the config file.")] = False,
    port: Port = None,
    as_json: AsJson = False,
) -> None:
    """Change limits, caches, the suite or threads while the gateway runs."""
    from moe_gateway.config.settings import Settings
    from moe_gateway.config.sources import changed_settings

    progress = ChangeProgress()
    with progress.explaining_failure():
        wanted = [_absolute(parse_assignment(text, "set")) for text in assignments]
        checked = changed_settings(Settings(), wanted)
        control = Control(port)
        body = {"set": {a.key: a.value for a in wanted}}
        if save:
            values = {a.key: _saved(a, checked.value(a.key)) for a in wanted}
            answer = _change_and_save(control, body, values, progress)
        else:
            answer = change(control, body, progress)
        _report(answer, as_json)


def _change_and_save(control: Control, body: Json, values: Json, progress: ChangeProgress) -> Json:
    from moe_gateway.config import folders
    from moe_gateway.config.saving import Save

    running = control.describe()
    path = Path(running["config_file"]) if running else folders.config_file()
    progress.save = save = Save(path, values, b"" if path == folders.config_file() else None)
    answer: Json = {"changed": {}, "notes": ["no gateway runs; it takes effect at the next start"]}
    if running:
        if keys := control.ask("POST", "/settings", body | {"preview": True})["restart"]:
            answer["notes"] = [f"{', '.join(keys)} needs a restart, and all of this waits for it"]
        else:
            answer = change(control, body, progress)
        for key, source in running["overridden"].items():
            if key in values:
                answer["notes"].append(f"{source} overrides {key} at a reload or a restart")
    if theirs := save.write(supersedes=lambda key, value: _replaced(answer, key, value)):
        raise UserError(
            f"someone changed {', '.join(theirs)} in {path} meanwhile, and that stays"
            + (", while the rest is saved" if len(theirs) < len(values) else "")
            + "; run moe-ctl reload to apply it, or save again"
        )
    answer["notes"].append(f"saved in {path}")
    if "server.api_key" in values and not values["server.api_key"]:
        answer["notes"].append("the config now has no API key")
    answer["notes"] += _forecast(running, path, body)
    return answer


def _replaced(answer: Json, key: str, value: Any) -> bool:
    """Whether the gateway had this value before ours: an earlier `set --save` then wrote it."""
    from moe_gateway.config.settings import Settings
    from moe_gateway.config.sources import changed_settings

    with contextlib.suppress(UserError, KeyError):
        theirs = changed_settings(Settings(), [Assignment(key, value, "")]).value(key)
        return bool(answer["changed"][key]["from"] == theirs)
    return False


def _forecast(running: Json | None, path: Path, body: Json) -> list[str]:
    """Returns warnings about the next start. It refuses nothing, so that a config can be mended, or
    a file fetched, a step at a time."""
    from moe_gateway.config import folders
    from moe_gateway.config.settings import Settings
    from moe_gateway.config.sources import changed_settings
    from moe_gateway.ctl.plan.next_start import check_start, next_settings
    from moe_gateway.systemd import exposure, unit

    notes = []
    try:
        check_start(next_settings(running))
    except UserError as error:
        notes.append(f"the next start would fail: {error}")
    if path == folders.config_file():
        saved = [Assignment(key, value, "set") for key, value in body["set"].items()]
        notes += unit.hidden(exposure.model_paths(changed_settings(Settings(), saved)))
    return notes


def reload(port: Port = None, as_json: AsJson = False) -> None:
    """Make the running gateway read its config file and its suite again."""
    progress = ChangeProgress()
    with progress.explaining_failure():
        _report(change(Control(port), {"reload": True}, progress), as_json)


def _absolute(assignment: Assignment) -> Assignment:
    """Makes a setting's path absolute, since the gateway has another working folder. A model's
    name stays a name."""
    from moe_gateway.config.settings import FILE_KEYS

    key = assignment.key
    name = os.path.expanduser(assignment.value.strip())
    if key == "cache.suite" and name.lower() in ("none", "auto") and not os.path.exists(name):
        return Assignment(key, "", assignment.source)
    is_name = key == "model.path" and may_be_name(name, Path())
    if key not in FILE_KEYS or not name or is_name:
        return assignment
    return Assignment(key, os.path.abspath(name), assignment.source)


def _saved(assignment: Assignment, value: Any) -> Any:
    """Returns the value to write to the config. Sizes and times stay as they were written."""
    from moe_gateway.config.settings import is_size

    if value is None:
        return "auto"
    as_written = is_size(assignment.key) or assignment.key.endswith("timeout")
    return assignment.value.strip() if as_written else value


def _report(answer: Json, as_json: bool) -> None:
    from moe_gateway.config.settings import as_text

    if as_json:
        return print_json({"changed": answer["changed"], "notes": answer["notes"]})
    lines = [
        f"{key}: " + " -> ".join(as_text(key, values[end]) or "none" for end in ("from", "to"))
        for key, values in answer["changed"].items()
    ]
    print(*map(printable, lines + answer["notes"] or ["nothing has changed"]), sep="\n")
