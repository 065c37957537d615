"""The small trained model that is served when none is configured."""

from __future__ import annotations

import contextlib
import errno
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from moe_engine.errors import UserError
from moe_gateway.config.sizes import format_size
from moe_gateway.library.download import RemoteFile, bytes_left, fetch, lock

__all__ = ["ensure_starter_model"]


@dataclass(frozen=True)
class PublishedWeights:
    repository: str
    revision: str
    files: tuple[RemoteFile, ...]
    gguf_bytes: int  # rounded up

    @property
    def name(self) -> str:
        return self.repository.rpartition("/")[2]


STARTER = PublishedWeights(
    repository="ibm-granite/granite-3.1-1b-a400m-instruct",
    revision="0da7a48b0276d500ce5922fd2b33944091fc6c09",
    files=(
        RemoteFile(
            "config.json", 889, "f1b64813debfabeb9cc20f1a13ed8248da6774fe54e532d19912d4b3f2ab335d"
        ),
        RemoteFile(
            "tokenizer_config.json",
            8_072,
            "ab17e0d532ecf47e9d8451939dd81f25dd98c5fba4b6742584549bbf9c1f06b9",
        ),
        RemoteFile(
            "tokenizer.json",
            3_475_806,
            "ed944c0b3d71e2d651a5ba0f8e7b350faff30031c8e3353de70b12b9c1bf5654",
        ),
        RemoteFile(
            "model.safetensors",
            2_669_283_096,
            "ac02591061f1344027a7e7b11dbb4143f75f166c47dc09b742f5de3ab1dde1d1",
        ),
    ),
    gguf_bytes=1_430_000_000,
)


def ensure_starter_model(models_dir: Path, checkpoint: PublishedWeights = STARTER) -> Path:
    """The starter's GGUF file, which is downloaded and converted unless it is there already.

    All work happens in a hidden folder, which a later call resumes from. The file gets its name
    only once it is whole.
    """
    model = models_dir / f"{checkpoint.name}-Q8_0.gguf"
    work = models_dir / f".{checkpoint.name}.partial"
    try:
        if model.is_file():
            return model
        models_dir.mkdir(parents=True, exist_ok=True)
        with lock(models_dir / f".{checkpoint.name}.lock"):
            if not model.is_file():
                work.mkdir(exist_ok=True)
                _build(checkpoint, work, model)
                shutil.rmtree(work)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "free some space and start again" if full else "check its permissions"
        raise UserError(
            f"the starter model cannot be written to {models_dir} ({error.strerror}); {remedy}, "
            "or set XDG_DATA_HOME to another folder"
        ) from None
    return model


def whole_cached_copy(checkpoint: PublishedWeights, file: RemoteFile) -> Path | None:
    """Finds an intact copy in the Hugging Face cache, which may hold any of the files in any
    state."""
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(OSError):  # as when a container filled the cache as root
        path = try_to_load_from_cache(
            checkpoint.repository, file.name, revision=checkpoint.revision
        )
        if isinstance(path, str) and file.matches(Path(path)):
            return Path(path)
    return None


def _build(checkpoint: PublishedWeights, work: Path, model: Path) -> None:
    from huggingface_hub import hf_hub_url

    from moe_gateway.library.starter.convert import convert

    repository = checkpoint.repository
    revision = checkpoint.revision
    paths = {}
    missing = []
    for file in checkpoint.files:
        if cached := whole_cached_copy(checkpoint, file):
            paths[file.name] = cached
        else:
            missing.append(file)
    partial = work / "converted"
    partial.unlink(missing_ok=True)
    needed = checkpoint.gguf_bytes + sum(bytes_left(file, work) for file in missing)
    if (free := shutil.disk_usage(work).free) < needed:
        raise UserError(
            f"the starter model needs {format_size(needed)} in {model.parent}, which has "
            f"{format_size(free)} free; make room, or set XDG_DATA_HOME to another folder"
        )
    if missing:
        size = format_size(sum(file.size for file in missing))
        print(f"Fetching the starter model, {repository} ({size})", file=sys.stderr)
    for file in missing:
        url = hf_hub_url(repository, file.name, revision=revision)
        paths[file.name] = fetch(url, file, work)
    try:
        convert(paths, partial, checkpoint.name)
        partial.replace(model)
    finally:
        partial.unlink(missing_ok=True)
