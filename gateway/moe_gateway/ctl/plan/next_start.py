"""What would stop the next start, as far as files and stated limits tell."""

import functools
from pathlib import Path
from typing import Any

from moe_engine.errors import UserError
from moe_engine.planning.forecast import check_fits
from moe_gateway.config import folders
from moe_gateway.config.assignment import Assignment
from moe_gateway.config.settings import Settings
from moe_gateway.config.sources import load_settings
from moe_gateway.config.suites import read_suite
from moe_gateway.library.catalogue import STARTER_NAME
from moe_gateway.library.find import find_model
from moe_gateway.serving.own_memory import headroom_bytes


def next_settings(described: dict[str, Any] | None) -> Settings:
    """Loads the settings of the next start: the running gateway's file as it is now, under its
    flags, or else the default file."""
    if not described:
        return load_settings()
    path = Path(described["config_file"])
    values = described["settings"]
    # Its flags' paths may start at its working folder, and it has read those files already.
    values = values | {"model.path": described["model_file"], "cache.suite": ""}
    flags = [Assignment(key, values[key], by) for key, by in described["overridden"].items()]
    return load_settings(None if path == folders.config_file() else path, flags, {})


def check_start(settings: Settings) -> None:
    """Raises UserError if a start with these settings would fail."""
    suite = read_suite(settings.cache.suite)
    if settings.engine.url or not (path := _model_file(settings.model.path)):
        return
    headroom = functools.partial(headroom_bytes, settings)
    check_fits(settings.for_engine(str(path), 0, suite), headroom)


def _model_file(name: str) -> Path | None:
    if name:
        return find_model(name)
    try:
        path = find_model(STARTER_NAME)
    except UserError:
        return None
    return path if path.exists() else None  # the start downloads it
