"""Writes and removes the unit and the config. Both return the lines to show."""

import contextlib
import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from moe_engine.errors import UserError
from moe_engine.model_file.header import read_metadata
from moe_gateway.config import folders, llama_flags, replacing, variables
from moe_gateway.config.key_files import exposed_key_files, names_key
from moe_gateway.config.saving import Save
from moe_gateway.config.settings import Settings
from moe_gateway.config.sizes import format_size
from moe_gateway.config.sources import load_settings
from moe_gateway.config.toml_file import is_there
from moe_gateway.systemd import edited_unit, exposure, manager, unit

FIRST_CONFIG = Path(__file__).with_name("config.toml")


def install(model: str | None, model_folders: Sequence[str]) -> list[str]:
    """Installs the unit and a first config, after checking everything. A config that exists is
    kept."""
    config = folders.config_file()
    path = _own_unit_file()
    fresh = not is_there(config)
    values: dict[str, object] = {}
    settings = load_settings(environment={})  # the unit will not see this shell's variables
    keys = _keys_with_the_shells(settings)
    if keys != settings.server.api_key:
        values["server.api_key"] = keys
    if model is not None:
        values["model.path"] = model = _model_name(model)
        settings = _with_model(settings, model)
    wanted = exposure.program_paths() + exposure.user_paths(settings)
    for name in model_folders:
        wanted += exposure.model_folder(_model_folder(name))
    version = manager.version()
    namespaces = version is None or manager.accepts(unit.namespace_directives())
    readable = exposure.to_bind(wanted, exposure.foreign_folders())
    text = unit.render(
        settings,
        readable,
        namespaces,
        version or 0,
        lambda: bool(version) and manager.unquotes_twice(),
    )
    edited_unit.check_key_stays(path, has_key=bool(keys))

    if fresh or values:
        Save(config, values, FIRST_CONFIG.read_bytes()).write()
    notes = _close_to_others(config) + _about_variables(values)
    with replacing.locked(path):
        notes += edited_unit.keep(path, text) + edited_unit.carry_over_keys(path)
        replacing.replace(path, text.encode(), new_mode=0o644)
    ram = format_size(settings.limits.ram or unit.auto_ram())
    done = "wrote" if fresh else f"set {' and '.join(values)} in" if values else "kept"
    lines = [f"{done} {config}", f"wrote {path}, with {ram} of RAM at most"]
    lines += notes
    if not namespaces:
        lines.append("user namespaces are off here, so the unit cannot hide files from the gateway")
    if version is None:
        return [*lines, "no systemd user manager answers; log in directly, or run moe-gateway"]
    manager.systemctl("daemon-reload")
    with contextlib.suppress(UserError):  # it is not loaded
        manager.systemctl("reset-failed", manager.UNIT)
    if manager.systemctl("show", "--property=MainPID", "--value", manager.UNIT).strip() != "0":
        return [*lines, "to apply it: systemctl --user restart moe-gateway"]
    name = "moe-gateway" if manager.finds_unit() else shlex.quote(str(path))
    return [*lines, f"to start it, now and at each login: systemctl --user enable --now {name}"]


def uninstall() -> list[str]:
    config = folders.config_file()
    path = _own_unit_file()
    if not path.exists():
        return [f"there is no {path}, so nothing is removed"]
    if managed := manager.version() is not None:
        manager.systemctl("daemon-reload")
        if manager.finds_unit():
            manager.systemctl("stop", manager.UNIT)  # first, since disabling unlinks a linked unit
            manager.systemctl("disable", manager.UNIT)
    kept_unit = edited_unit.keep(path)
    for leftover in (path, *path.parent.glob(f"*.wants/{path.name}")):
        leftover.unlink(missing_ok=True)
    if managed:
        shutil.rmtree(manager.runtime_drop_ins(), ignore_errors=True)
        manager.systemctl("daemon-reload")
    lines = [f"removed {path}", *kept_unit]
    if config.is_file() and config.read_bytes() == FIRST_CONFIG.read_bytes():
        config.unlink()
        lines.append(f"removed {config}")
    elif config.is_file():
        lines += _close_to_others(config)
        with replacing.locked(config):
            kept = config.rename(replacing.spare_name(config))
        lines.append(f"moved your settings to {kept}")
        if names_key(kept):
            lines.append("its API key went with it, so a gateway that you start now asks for none")
    return [*lines, f"kept the models in {folders.models_dir()} and {folders.cache_dir()}"]


def _keys_with_the_shells(settings: Settings) -> tuple[str, ...]:
    """Returns the config's API keys and those in this shell's variables. Whoever has a key in the
    shell would otherwise get a service that asks for none."""
    names = filter(_is_key_variable, os.environ)
    in_shell = load_settings(environment={name: os.environ[name] for name in names})
    return tuple(dict.fromkeys(settings.server.api_key + in_shell.server.api_key))


def _is_key_variable(name: str) -> bool:
    return variables.is_key(name) or (name.startswith("LLAMA_") and llama_flags.is_key(name))


def _about_variables(saved: dict[str, object]) -> list[str]:
    lines = []
    if "server.api_key" in saved:
        names = ", ".join(filter(_is_key_variable, os.environ))
        lines.append(f"saved the API key of {names} in the config, where the service finds it")
    unseen = [
        name
        for name in os.environ
        if name in variables.VARIABLES or name.startswith("LLAMA_ARG_")
        if not _is_key_variable(name)
    ]
    if unseen:
        lines.append(f"the service will not see {', '.join(unseen)}; use moe-ctl set --save")
    return lines


def _close_to_others(config: Path) -> list[str]:
    if not exposed_key_files(config):
        return []
    config.chmod(replacing.PRIVATE)
    return [f"{config} holds an API key, so now only you can read it"]


def _own_unit_file() -> Path:
    path = unit.unit_file()
    if os.path.lexists(path) and not (path.exists() and unit.is_ours(path.read_text("latin-1"))):
        raise UserError(f"{path} is masked or not from moe-ctl install; move it away first")
    return path


def _model_name(given: str) -> str:
    """The model's path. Another program's model keeps its name, since an update moves its file."""
    from moe_gateway.library.find import find_model
    from moe_gateway.library.listing import Library

    name = os.path.expanduser(given.strip())
    path = find_model(name)
    if not path.is_file():
        raise UserError(f"there is no model at {path}; check the path, or run moe-ctl pull")
    read_metadata(path)
    entry = Library().locate(name)
    return name if entry and entry.is_foreign and entry.path == path else str(path)


def _with_model(settings: Settings, name: str) -> Settings:
    return settings.model_copy(update={"model": settings.model.model_copy(update={"path": name})})


def _model_folder(given: str) -> Path:
    folder = Path(os.path.abspath(os.path.expanduser(given.strip())))
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder; check --models")
    if Path.home().is_relative_to(folder):
        raise UserError(f"{folder} holds all of your files; give a folder with just the models")
    return folder
