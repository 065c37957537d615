"""siphon.cpp's .env files. They are shell scripts, and we only read their assignments."""

import difflib
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from moe_engine.errors import UserError
from moe_gateway.config import foreign
from moe_gateway.config.assignment import Assignment

log = logging.getLogger(__name__)

VARIABLES: dict[str, foreign.Target] = {
    "MODEL": ("model.path", str),
    "EXPERTS": ("cache.suite", str),
    "ALIAS": ("model.alias", str),
    "HOST": ("server.host", str),
    "PORT": ("server.port", str),
    "CTX": ("model.context", foreign.context),
    "MOE_GPU_CACHE_MIB": ("cache.experts_vram", foreign.mebibytes),
    "MOE_PINNED_CACHE_MIB": ("cache.experts_ram", foreign.mebibytes),
    "CACHE_RAM_MIB": ("cache.prompts_ram", foreign.mebibytes),
    "GDS_READ_THREADS": ("engine.read_threads", foreign.count),
    "SPEC_DRAFT_N_MAX": ("engine.draft_tokens", foreign.drafts),
    "REASONING": ("reasoning.mode", str),
    "REASONING_BUDGET": ("reasoning.budget", str),
    "CHAT_TEMPLATE_KWARGS": ("model.chat_template_kwargs", str),
    "LLAMA_MOE_EXPERT_USED_OVERRIDE": ("model.experts_used", foreign.count),
}
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_INSIDE = r"(?:\$\{[^}\n]*+\}|[^}\n])*+"  # of ${...}, which may hold quotes and one more
_BRACED = rf"\$\{{{_INSIDE}\}}"
_QUOTED = rf"""'[^']*'|"(?:{_BRACED}|[^"\\]|\\.)*+"|\\."""
_PIECE = rf"""{_QUOTED}|{_BRACED}|[^\s'"\\]"""
_LINE = re.compile(
    rf"[^\S\n]*(?:export[^\S\n]+)?(?P<name>{_NAME})[^\S\n]*=(?:[^\S\n]+(?!#))?"
    rf"(?P<value>(?:{_PIECE})*+)(?:[^\S\n]+(?:#[^\n]*)?)?(?:\n|\Z)",
    re.DOTALL,
)
_NOTHING = re.compile(rf"[^\S\n]*(?:#[^\n]*|set [-+][^\n]*|export {_NAME})?[^\S\n]*(?:\n|\Z)")
_EXPANSION = re.compile(
    rf"\\([$`\"\\\n])|\$({_NAME})|\$\{{({_NAME})(?::?[-=]({_INSIDE}))?\}}|(`|\$[({{])"
)


def is_env_file(path: Path) -> bool:
    return path.name.lower().endswith(".env") or path.name.startswith(".env.")


def from_env_file(path: Path, text: str, environment: Mapping[str, str]) -> Iterator[Assignment]:
    values: dict[str, str] = {}
    variables: dict[str, str | None] = dict(environment)
    for name, raw, where in _lines(path, text):
        try:
            variables[name] = values[name] = _unquoted(raw, variables)
        except ValueError:
            variables[name] = None
            if name in VARIABLES:
                raise UserError(
                    f"{where}: {name} comes from a command or a shell expansion, and none is run; "
                    "write its value"
                ) from None
    if foreign.is_off(values.get("SPEC_TYPE", "")):
        del values["SPEC_TYPE"]
        values["SPEC_DRAFT_N_MAX"] = "0"
    for name, value in values.items():
        if name in VARIABLES and (value := value.strip()):
            key, convert = VARIABLES[name]
            value = _located(path, value) if name in ("MODEL", "EXPERTS") else convert(value)
            yield Assignment(key, value, f"{path} ({name})")
    unused = [name for name, value in values.items() if name not in VARIABLES and value]
    for name in unused:
        for near in difflib.get_close_matches(name.upper(), VARIABLES, 1, cutoff=0.8):
            log.warning("%s: %s is ignored; did you mean %s?", path, name, near)
    if unused:
        log.info("%s: ignoring %s", path, ", ".join(unused))


def _lines(path: Path, text: str) -> Iterator[tuple[str, str, str]]:
    at = 0
    while at < len(text):
        where = f"{path}, line {text.count(chr(10), 0, at) + 1}"
        if match := _LINE.match(text, at):
            yield match["name"], match["value"], where
        elif not (match := _NOTHING.match(text, at)):
            raise UserError(
                f"{where} is no plain assignment, and the file is never run; write NAME=value, "
                "with quotes around a value that has spaces"
            )
        at = match.end()


def _unquoted(raw: str, variables: Mapping[str, str | None]) -> str:
    """Raises ValueError where it would take a shell. None is a variable that did."""

    def expand(match: re.Match[str]) -> str:
        escaped, bare, braced, fallback, command = match.groups()
        if command or variables.get(bare or braced, "") is None:
            raise ValueError
        if escaped:
            return escaped.strip("\n")
        return variables.get(bare or braced) or _unquoted(fallback or "", variables)

    value = ""
    for piece in re.findall(rf"""{_QUOTED}|(?:{_BRACED}|[^'"\\])+""", raw, re.DOTALL):
        if piece[0] in "'\\":
            value += piece[1:-1] if piece[0] == "'" else piece[1].strip("\n")
        else:
            value += _EXPANSION.sub(expand, piece[1:-1] if piece[0] == '"' else piece)
    return value


def _located(config: Path, name: str) -> str:
    """siphon.cpp's paths start at its checkout, which holds the file in configs/."""
    name, folder = os.path.expanduser(name), config.absolute().parent
    starts = [folder.parent, folder] if folder.name == "configs" else [folder, Path.cwd()]
    found = [start / name for start in starts if os.path.exists(start / name)]
    return str(found[0] if found else starts[0] / name if "/" in name else name)
