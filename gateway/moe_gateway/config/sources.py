"""Layers the config file, the environment and the command line into one `Settings`."""

import difflib
import logging
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from moe_engine.errors import UserError
from moe_gateway.config import folders
from moe_gateway.config.assignment import Assignment
from moe_gateway.config.env_file import from_env_file, is_env_file
from moe_gateway.config.settings import KEYS, Settings
from moe_gateway.config.text_file import read_text_file

log = logging.getLogger(__name__)

FILE_KEYS = ("model.path", "model.chat_template", "cache.suite")
_VARIABLES = {"MOE_" + key.replace(".", "_").upper(): key for key in KEYS}


@dataclass(frozen=True)
class Sources:
    """What a gateway was started with. A reload reads the same again."""

    file: Path | None = None
    flags: tuple[Assignment, ...] = ()

    @property
    def path(self) -> Path:
        return _config_path(self.file)

    def load(self) -> Settings:
        return load_settings(self.file, self.flags)

    def overridden(self) -> dict[str, str]:
        """The keys that the file does not decide, with what does."""
        variables = {key: name for name, key in _VARIABLES.items() if os.environ.get(name)}
        return variables | {flag.key: flag.source for flag in self.flags}


def load_settings(
    file: Path | None = None,
    flags: Iterable[Assignment] = (),
    environment: Mapping[str, str] = os.environ,
) -> Settings:
    """`file` must exist if it is given; the default one need not."""
    path = _config_path(file)
    from_file: Iterable[Assignment] = ()
    if is_env_file(path):
        from_file = from_env_file(path, read_text_file(path), environment)
    elif file or os.path.exists(path):
        from_file = _from_file(path)
    return _validated((*from_file, *_from_environment(environment), *flags))


def changed_settings(settings: Settings, changes: Iterable[Assignment]) -> Settings:
    changes = list(changes)
    checked, sections = _validated(changes), dict(settings)
    for key in (change.key for change in changes):
        section, name = key.split(".")
        sections[section] = sections[section].model_copy(update={name: checked.value(key)})
    return settings.model_copy(update=sections)


def unknown_key(key: str) -> str:
    return f"there is no setting {key!r}; {_nearest(key)}"


def _config_path(file: Path | None) -> Path:
    return Path(os.path.expanduser(file)).absolute() if file else folders.config_file()


def _validated(assignments: Iterable[Assignment]) -> Settings:
    chosen = {assignment.key: assignment for assignment in assignments}
    sections: dict[str, dict[str, Any]] = {}
    for assignment in chosen.values():
        if assignment.key not in KEYS:
            raise UserError(f"{assignment.source}: {unknown_key(assignment.key)}")
        section, name = assignment.key.split(".")
        sections.setdefault(section, {})[name] = assignment.value
    try:
        return Settings.model_validate(sections)
    except ValidationError as error:
        fault = error.errors()[0]
        bad = chosen[".".join(map(str, fault["loc"][:2]))]
        secret = bad.key.endswith("api_key") or bad.key == "engine.url"
        shown = "that value" if secret else repr(bad.value)
        why = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise UserError(f"{bad.source}: {bad.key} cannot be {shown}; {why}") from None


def _from_file(path: Path) -> Iterator[Assignment]:
    try:
        document = _parse_toml(read_text_file(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(
            f'{path} is not valid TOML: {error}; lines look like [limits] and ram = "8GiB"'
        ) from None
    for section, table in document.items():
        if not isinstance(table, dict):
            yield Assignment(section, table, str(path))
            continue
        for name, value in table.items():
            key = f"{section}.{name}"
            if key in FILE_KEYS and isinstance(value, str) and value.strip():
                value = _beside(path, value.strip(), may_be_name=key == "model.path")
            yield Assignment(key, value, str(path))


def _parse_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:  # text pasted from a web page can hold no-break spaces
        return tomllib.loads(text.replace("\xa0", " "))


def _beside(config: Path, name: str, may_be_name: bool) -> str:
    """Relative paths start at the config's folder. A bare name that is not there stays a name."""
    path = config.parent / os.path.expanduser(name)
    return str(path) if "/" in name or os.path.exists(path) or not may_be_name else name


def _from_environment(environment: Mapping[str, str]) -> Iterator[Assignment]:
    for variable, value in environment.items():
        if variable in _VARIABLES and value.strip():
            yield Assignment(_VARIABLES[variable], value, variable)
        elif variable.startswith("MOE_") and variable not in _VARIABLES:
            # Other programs use this prefix too, so a near miss is only a warning.
            for near in difflib.get_close_matches(variable, _VARIABLES, 1, cutoff=0.85):
                log.warning("%r is no setting and is ignored; did you mean %s?", variable, near)


def _nearest(key: str) -> str:
    key = key.lower()
    names = difflib.get_close_matches(key.split(".")[-1], [k.split(".")[1] for k in KEYS], 1, 0.8)
    named = [known for known in KEYS if known.split(".")[1] in names]
    near = difflib.get_close_matches(key, named or KEYS, 1, cutoff=0 if named else 0.45)
    return f"did you mean {near[0]}?" if near else "docs/configuration.md lists them all"
