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


def cache_dir() -> Path:
    return _folder("XDG_CACHE_HOME", ".cache")
