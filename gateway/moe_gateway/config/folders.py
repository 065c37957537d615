"""Where files live, following the XDG base directory specification."""

import os
from pathlib import Path


def _folder(variable: str, fallback: str) -> Path:
    base = Path(os.environ.get(variable, ""))
    return (base if base.is_absolute() else Path.home() / fallback) / "moe-gateway"


def config_file() -> Path:
    return _folder("XDG_CONFIG_HOME", ".config") / "config.toml"


def models_dir() -> Path:
    return _folder("XDG_DATA_HOME", ".local/share") / "models"


def runtime_dir() -> Path:
    base = Path(os.environ.get("XDG_RUNTIME_DIR", ""))
    if base.is_absolute() and os.path.isdir(base) and base.stat().st_uid == os.geteuid():
        return base / "moe-gateway"
    return _folder("XDG_STATE_HOME", ".local/state") / "run"


def cache_dir() -> Path:
    return _folder("XDG_CACHE_HOME", ".cache")
