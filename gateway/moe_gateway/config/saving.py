"""Writes settings into the config file, and keeps everything else in it as it is."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from moe_engine.errors import UserError
from moe_gateway.config.env_file import is_env_file
from moe_gateway.config.text_file import read_text_file


def edited(path: Path, values: Mapping[str, Any]) -> bytes:
    """The file's new content. It also checks that `write` is likely to succeed."""
    if is_env_file(path):
        raise UserError(f"{path} is a .env file, which --save cannot change; edit it and reload")
    path = Path(os.path.realpath(path))
    folder = next(parent for parent in path.parents if os.path.exists(parent))
    exists = os.path.exists(path)
    if not os.access(folder, os.W_OK) or (exists and not os.access(path, os.W_OK)):
        raise UserError(f"{path} cannot be written; check its permissions, or leave out --save")
    try:
        document = _parse(read_text_file(path) if exists else "")
        for key, value in values.items():
            section, name = key.split(".")
            if section not in document:
                document[section] = tomlkit.table()
            document[section][name] = _item(key, value)
        text = tomlkit.dumps(document)
        windows = exists and b"\r\n" in path.read_bytes()
        return (text.replace("\n", "\r\n") if windows else text).encode()
    except (TOMLKitError, TypeError, UnicodeError) as error:
        raise UserError(f"{path} cannot be edited ({error}); correct it first") from None


def write(path: Path, content: bytes) -> None:
    """All of it or nothing. A link stays a link, and a new file is private: it may hold a key."""
    path = Path(os.path.realpath(path))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving") as folder:
            with open(Path(folder) / path.name, "wb") as file:
                os.fchmod(file.fileno(), path.stat().st_mode & 0o777 if path.exists() else 0o600)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, path)
    except OSError as error:
        raise UserError(f"{path} cannot be written ({error.strerror}); nothing is saved") from None


def _parse(text: str) -> Any:
    try:
        return tomlkit.parse(text)
    except TOMLKitError:  # as in sources.py
        return tomlkit.parse(text.replace("\xa0", " "))


def _item(key: str, value: Any) -> Any:
    try:
        tomlkit.item(value)
    except (TOMLKitError, TypeError):
        raise UserError(f"{key} holds a null, which TOML cannot store; leave it out") from None
    return value
