"""Takes the suite into the sandbox, so that it may lie in a folder which the unit hides."""

import contextlib
import hashlib
import os
from pathlib import Path

from moe_engine.errors import UserError
from moe_gateway.config.text_file import read_text_file


def leave_suite(name: str) -> None:
    """Outside the sandbox, before each start."""
    if not (copy := _copy_of(name)):
        return
    for old in copy.parent.glob("*.suite"):
        old.unlink()
    with contextlib.suppress(UserError):  # the gateway is about to report it
        text = read_text_file(Path(name))
        with copy.open("xb") as file:  # never through a link: the sandbox can write here
            file.write(text.encode())


def left_suite(name: str) -> str | None:
    copy = _copy_of(name)
    return read_text_file(copy) if copy and copy.exists() else None


def _copy_of(name: str) -> Path | None:
    folder = os.environ.get("RUNTIME_DIRECTORY")  # systemd sets it
    digest = hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    return Path(folder, f"{digest}.suite") if folder and name else None
