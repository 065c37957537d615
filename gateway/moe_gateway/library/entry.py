"""One installed model, as a listing shows it."""

import contextlib
import logging
import math
import os
from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from moe_engine.errors import UserError
from moe_engine.host.file_stamp import FileStamp, stamp_of
from moe_engine.model_file.header import GgufFile, read_gguf
from moe_engine.model_file.shards import model_files

log = logging.getLogger(__name__)

MOST_REMEMBERED = 512  # headers' summaries
_UNLISTED = ("projector", "removal")


@dataclass(frozen=True)
class Entry:
    """A store gives the fields up to `removal`, and may give a `problem`. `described` adds the
    rest."""

    name: str
    path: Path  # the file, or one of its shards
    origin: str  # who keeps the file
    aliases: tuple[str, ...] = ()
    known_as: tuple[str, ...] = ()  # those aliases that other programs list it under
    projector: Path | None = None  # that the store names for it
    removal: str = ""  # of another program's file: completes "to remove it, …"
    size: int = 0  # bytes, of all shards
    modified_at: float = 0.0
    architecture: str = ""
    type: str = ""  # the format that most of the weights' bytes have, such as Q4_K
    parameters: int = 0
    trained_context: int = 0  # 0 if the file does not say
    problem: str = ""  # why it cannot be served

    @property
    def is_foreign(self) -> bool:
        return bool(self.removal)

    def is_named(self, name: str) -> bool:
        """Whether a request means this model. Letter case and Ollama's default tag are ignored."""
        return _plain(name) in map(_plain, (self.name, *self.aliases))

    def distance_from(self, name: str) -> tuple[bool, ...]:
        """Orders the models that a name may mean: as it is spelled, and only then without its
        tag."""
        spelled = name.strip().casefold()
        return (
            spelled != self.name.casefold(),
            spelled not in map(str.casefold, self.aliases),
            _plain(name) != _plain(self.name),
            not self.is_named(name),
        )

    def summary(self, default: bool = False, loaded: bool = False) -> dict[str, Any]:
        """What `moe-ctl list --json` shows."""
        facts = {key: value for key, value in vars(self).items() if key not in _UNLISTED}
        return facts | {
            "path": shown_name(str(self.path)),
            "problem": self.problem or None,
            "default": default,
            "loaded": loaded,
        }


def _plain(name: str) -> str:
    return name.strip().casefold().removesuffix(":latest")


def shown_name(name: str) -> str:
    """A file's name as text that JSON can carry."""
    return os.fsencode(name).decode(errors="replace")


def check_spelling(path: str) -> None:
    """Raises UserError for a path that no message to the engine can carry."""
    if (shown := shown_name(path)) != path:
        raise UserError(f"the path {shown} is not UTF-8; rename the file or its folder")


def described(entry: Entry) -> Entry:
    """Adds what the model's files say. A header is read once for each version of its file."""
    if entry.problem:
        return entry
    return _described(entry, tuple(file_stamps(entry.path)))


def file_stamps(model: Path) -> list[FileStamp]:
    """Of those of the model's shards that are there."""
    stamps = []
    for file in model_files(model):
        with contextlib.suppress(OSError):  # reading it will say what is wrong
            stamps.append(stamp_of(file))
    return stamps


@lru_cache(MOST_REMEMBERED)
def _described(entry: Entry, stamps: tuple[FileStamp, ...]) -> Entry:
    from moe_engine.models import build_model
    from moe_engine.text.vocabulary import check_tokenizer

    entry = replace(
        entry,
        size=sum(stamp.size for stamp in stamps),
        modified_at=max((stamp.modified_ns for stamp in stamps), default=0) / 1e9,
    )
    try:
        check_spelling(str(entry.path))
        file = read_gguf(entry.path, long_lists=False)
        entry = _with_header(entry, file)
        build_model(file)
        check_tokenizer(file)
    except UserError as error:
        return replace(entry, problem=shown_name(str(error)))
    except Exception as error:  # whatever one file does to us, the others are listed
        log.debug("reading %s failed", entry.name, exc_info=True)
        why = f"its header makes no sense ({type(error).__name__}); download it again"
        return replace(entry, problem=why)
    return entry


def _with_header(entry: Entry, file: GgufFile) -> Entry:
    bytes_by_type = Counter[str]()
    for tensor in file.tensors.values():
        bytes_by_type[tensor.format.name] += tensor.nbytes
    return replace(
        entry,
        architecture=file.architecture,
        type=max(bytes_by_type, key=bytes_by_type.__getitem__, default=""),
        parameters=sum(math.prod(tensor.shape) for tensor in file.tensors.values()),
        trained_context=file.value(f"{file.architecture}.context_length", int, 0),
    )
