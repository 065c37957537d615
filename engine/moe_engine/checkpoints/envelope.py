"""Small private files that are used only if they are whole, current and ours."""

from __future__ import annotations

import contextlib
import os
import stat
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

_HEADER = struct.Struct("<8sI32sI")  # magic, version, key, CRC-32 of the body
LARGEST_BYTES = 64 << 20
PARTIAL = ".partial"

T = TypeVar("T")


class Unusable(Exception):
    """Its message completes "dropped FILE, because …"."""


def make_private_folder(path: Path) -> None:
    if not path.parent.is_dir():
        make_private_folder(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)


def open_private(path: Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def delete_quietly(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


@dataclass(frozen=True)
class Envelope:
    """Nothing is synced: a file that a power cut tears fails its checksum."""

    magic: bytes  # 8 bytes
    version: int
    key: bytes  # 32 bytes that stand for whatever the content depends on

    def seal(self, content: msgspec.Struct) -> bytes:
        body = msgspec.msgpack.encode(content)
        return _HEADER.pack(self.magic, self.version, self.key, zlib.crc32(body)) + body

    def read(self, path: Path, kind: type[T], any_key: bool = False) -> T:
        try:
            status = path.lstat()
            if not stat.S_ISREG(status.st_mode) or status.st_size > LARGEST_BYTES:
                raise Unusable("it is not one of our files")
            data = path.read_bytes()
        except OSError as error:
            raise Unusable(f"it cannot be read ({error.strerror})") from None
        if len(data) < _HEADER.size or not data.startswith(self.magic):
            raise Unusable("it is cut short or is not one of our files")
        _, version, key, checksum = _HEADER.unpack_from(data)
        if version != self.version:
            raise Unusable(f"it has format version {version}, not {self.version}")
        if key != self.key and not any_key:
            raise Unusable("it belongs to another model or other settings")
        if zlib.crc32(data[_HEADER.size :]) != checksum:
            raise Unusable("its checksum is wrong")
        try:
            return msgspec.msgpack.decode(data[_HEADER.size :], type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise Unusable("its content is damaged") from None


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_suffix(PARTIAL)
    try:
        with open(open_private(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
            file.write(data)
        partial.replace(path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise
