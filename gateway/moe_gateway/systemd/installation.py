"""Writes and removes the unit and the config. Both return the lines to show."""

import contextlib
import itertools
import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from moe_engine.errors import UserError
from moe_engine.gguf_file import read_metadata
from moe_gateway.config import folders, saving
from moe_gateway.config.settings import Settings
from moe_gateway.config.sizes import format_size
from moe_gateway.config.sources import load_settings
from moe_gateway.systemd import exposure, manager, unit

FIRST_CONFIG = Path(__file__).with_name("config.toml")


def install(model: str | None, model_folders: Sequence[str]) -> list[str]:
    """Checks everything before it writes. A config that exists is kept."""
    config, path = folders.config_file(), _own_unit_file()
    fresh = not os.path.lexists(config)
    settings = load_settings(environment={})  # the unit will not see this shell's variables
    if model is not None:
        settings = _with_model(settings, model := _model_name(model))
    wanted = exposure.program_paths() + exposure.user_paths(settings)
    for name in model_folders:
        wanted += exposure.model_folder(_model_folder(name))
    version = manager.version()
    namespaces = version is None or manager.accepts(unit.namespace_directives())
    text = unit.render(settings, exposure.to_bind(wanted), namespaces, version or 0)

    if fresh:
        saving.write(config, FIRST_CONFIG.read_bytes())
    if model is not None:
        saving.write(config, saving.edited(config, {"model.path": model}))
    saving.write(path, text.encode())
    path.chmod(0o644)
    ram = format_size(settings.limits.ram or unit.auto_ram())
    lines = [f"{'wrote' if fresh else 'kept'} {config}", f"wrote {path}, with {ram} of RAM at most"]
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
    config, path = folders.config_file(), _own_unit_file()
    if not path.exists():
        return [f"there is no {path}, so nothing is removed"]
    if managed := manager.version() is not None:
        manager.systemctl("daemon-reload")
        if manager.finds_unit():
            manager.systemctl("stop", manager.UNIT)  # first, since disabling unlinks a linked unit
            manager.systemctl("disable", manager.UNIT)
    for leftover in (path, *path.parent.glob(f"*.wants/{path.name}")):
        leftover.unlink(missing_ok=True)
    if managed:
        shutil.rmtree(manager.runtime_drop_ins(), ignore_errors=True)
        manager.systemctl("daemon-reload")
    lines = [f"removed {path}"]
    if config.is_file() and config.read_bytes() == FIRST_CONFIG.read_bytes():
        config.unlink()
        lines.append(f"removed {config}")
    elif config.is_file():
        names = (config.with_suffix(f".toml.old{n or ''}") for n in itertools.count())
        kept = config.rename(next(name for name in names if not os.path.lexists(name)))
        lines.append(f"moved your settings to {kept}")
    return [*lines, f"kept the models in {folders.models_dir()} and {folders.cache_dir()}"]


def _own_unit_file() -> Path:
    path = unit.unit_file()
    if os.path.lexists(path) and not (path.exists() and unit.is_ours(path.read_text("latin-1"))):
        raise UserError(f"{path} is masked or not from moe-ctl install; move it away first")
    return path


def _model_name(given: str) -> str:
    from moe_gateway.served_model import find_model

    path = find_model(os.path.expanduser(given.strip()))
    if not path.is_file():
        raise UserError(f"there is no model at {path}; check the path, or run moe-ctl pull")
    read_metadata(path)
    return str(path)


def _with_model(settings: Settings, name: str) -> Settings:
    return settings.model_copy(update={"model": settings.model.model_copy(update={"path": name})})


def _model_folder(given: str) -> Path:
    folder = Path(os.path.abspath(os.path.expanduser(given.strip())))
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder; check --models")
    if Path.home().is_relative_to(folder):
        raise UserError(f"{folder} holds all of your files; give a folder with just the models")
    return folder
