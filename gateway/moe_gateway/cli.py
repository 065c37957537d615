"""`moe-gateway`: reads the settings, then serves."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from moe_engine.errors import UserError
from moe_engine.host.log_lines import level_prefix
from moe_gateway.config import api_keys
from moe_gateway.config.assignment import Assignment, parse_assignment
from moe_gateway.config.key_files import exposed_key_files
from moe_gateway.config.llama_flags import translate_flags
from moe_gateway.config.llama_options import HONOURED
from moe_gateway.config.sources import Sources
from moe_gateway.systemd import handover, other_home
from moe_gateway.terminal import OneLineFormatter, printable
from moe_gateway.version import version
from moe_gateway.workers.process import ENGINE_COMMAND

__all__ = ["main"]

_FLAGS = {
    "--model": (
        "model.path",
        "PATH|NAME",
        "a GGUF file, a folder, or a name from `moe-ctl list` (default: download a starter model)",
    ),
    "--mmproj": ("model.mmproj", "FILE", "the projector for images (default: beside the model)"),
    "--host": ("server.host", "HOST", "the address to listen on (default: 127.0.0.1)"),
    "--port": ("server.port", "PORT", "the port to listen on (default: 8090)"),
    "--device": ("engine.device", "auto|cpu|cuda", "where to compute (default: auto)"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"moe-gateway: {printable(message)}; see moe-gateway --help\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="moe-gateway",
        description="Serves a mixture-of-experts model through the OpenAI, Anthropic and Ollama "
        "APIs.",
        epilog="Flags override MOE_<SECTION>_<KEY> variables, which override the config file. "
        "llama-server's usual flags (-m, -c, -t, --alias, --api-key and others) work too.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"moe-gateway {version()}")
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="TOML, or a siphon.cpp .env file; default: ~/.config/moe-gateway/config.toml",
    )
    for flag, (key, metavar, description) in _FLAGS.items():
        parser.add_argument(flag, dest=key, metavar=metavar, help=description)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="any setting, as in limits.ram=8GiB; may be repeated",
    )
    return parser


def _sources(command_line: Sequence[str]) -> Sources:
    parser = _parser()
    ours, flags = translate_flags(command_line)
    parsed, unknown = parser.parse_known_args(ours)
    if unknown:  # any word but a flag's name may be a key, and errors go to the log
        names = [word.partition("=")[0] for word in unknown if re.match("--?[a-zA-Z]", word)]
        if not names:
            place = command_line.index(unknown[0]) + 1
            parser.error(f"argument {place} belongs to no flag (a model needs --model before it)")
        parser.error(f"unrecognized arguments: {' '.join(names)}")
    arguments = vars(parsed)
    for assignment in map(parse_assignment, arguments["set"]):
        if assignment.key == api_keys.KEY and not api_keys.listed_keys(assignment.value):
            raise UserError(f"--set {api_keys.KEY} is empty; give it a key, or [] for none")
        flags.append(assignment)
    for flag, (key, _, _) in _FLAGS.items():
        if arguments[key] == "":
            raise UserError(f"{flag} is empty; give it a value or leave it out")
        if arguments[key] is not None:
            _, convert = HONOURED[flag]  # llama-server has these flags too, with its own words
            flags.append(Assignment(key, convert(arguments[key]), flag))
    if arguments["config"] == Path():
        raise UserError("--config is empty; give it a file or leave it out")
    return Sources(arguments["config"], tuple(flags))


def main(worker_command: Sequence[str] = ENGINE_COMMAND) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # numpy would start a pool that nothing here uses
    handler = logging.StreamHandler()
    handler.setFormatter(OneLineFormatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("moe_gateway").setLevel(logging.INFO)
    try:
        other_home.hide_if_asked()
        sources = _sources(sys.argv[1:])
        if not sources.file:
            handover.raise_config_error()
        settings = sources.load()
        for path in exposed_key_files(sources.path):
            logging.warning("other users can read the API key in %s; run chmod 600 on it", path)

        from moe_gateway.daemon.launch import (
            launch,  # slow to import, so bad settings fail before it
        )

        launch(settings, sources, worker_command)
    except UserError as error:
        sys.exit(level_prefix(logging.ERROR, "moe-gateway: ") + printable(str(error)))
    except KeyboardInterrupt:
        sys.exit(130)
