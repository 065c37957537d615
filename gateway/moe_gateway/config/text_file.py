"""Reads a file that a person wrote, however their editor saved it."""

import codecs
from pathlib import Path

from moe_engine.errors import UserError

MAX_BYTES = 1 << 20


def read_text_file(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}); check the path") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{path} is over 1 MiB, so hardly the text file meant; check the path")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path} is not UTF-8 at line {line}; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
