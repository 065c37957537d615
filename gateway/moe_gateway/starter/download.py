"""Downloads that resume across restarts, which huggingface-hub's do not."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from moe_engine.errors import UserError
from moe_gateway.starter.progress import progress

CHUNK_BYTES = 1 << 20
SILENCE_SECONDS = 60
RETRY_PAUSES = (0.5, 2.0)  # seconds; an attempt that gets further than the last resets the count


@dataclass(frozen=True)
class RemoteFile:
    name: str
    size: int
    sha256: str

    def matches(self, path: Path) -> bool:
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest() == self.sha256


class _NetworkError(Exception):
    """Kept apart from OSError, which then always means the disk."""


def bytes_left(file: RemoteFile, folder: Path) -> int:
    path = folder / file.name
    return max(0, file.size - (path.stat().st_size if path.exists() else 0))


def fetch(url: str, file: RemoteFile, folder: Path) -> Path:
    """Completes `folder / file.name`. A failure keeps what has arrived, unless that is wrong."""
    path = folder / file.name
    pauses, furthest = iter(RETRY_PAUSES), 0
    with progress(f"Downloading {file.name}", file.size) as report, path.open("ab") as out:
        while out.tell() < file.size:
            try:
                for offset, chunk in _chunks(url, out.tell(), file.size):
                    if offset != out.tell():  # the server ignored the range
                        out.seek(out.truncate(offset))
                    out.write(chunk)
                    report(out.tell())
            except _NetworkError as error:
                if out.tell() > furthest:
                    pauses, furthest = iter(RETRY_PAUSES), out.tell()
                if (pause := next(pauses, None)) is None:
                    raise UserError(
                        f"{url} cannot be downloaded ({error}); check the network and start again "
                        "to resume, or give a GGUF file with --model"
                    ) from None
                time.sleep(pause)
    if not file.matches(path):
        path.unlink()
        raise UserError(
            f"{url} arrived with the wrong checksum and was removed; check for a proxy or a "
            "sign-in page, and start again"
        )
    return path


def _chunks(url: str, offset: int, size: int) -> Iterator[tuple[int, bytes]]:
    """(offset, bytes) up to `size`, beginning at `offset` or at 0."""
    try:
        headers = {"User-Agent": "moe-gateway"} | ({"Range": f"bytes={offset}-"} if offset else {})
        with urlopen(Request(url, headers=headers), timeout=SILENCE_SECONDS) as response:
            if response.status != HTTPStatus.PARTIAL_CONTENT:
                offset = 0
            while offset < size:
                chunk = response.read(min(CHUNK_BYTES, size - offset))
                if not chunk:
                    raise _NetworkError("the connection ended early")
                yield offset, chunk
                offset += len(chunk)
    except HTTPError as error:
        raise _NetworkError(f"HTTP status {error.code}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise _NetworkError(" ".join(str(getattr(error, "reason", error)).split())) from None
