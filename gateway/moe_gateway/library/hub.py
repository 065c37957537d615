"""Downloads a model from the Hugging Face hub into the models folder."""

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub.errors import OfflineModeIsEnabled, RepositoryNotFoundError

from moe_engine.errors import UserError
from moe_engine.model_file.header import read_gguf
from moe_engine.model_file.shards import model_in, model_name, whole_name
from moe_engine.models import build_model
from moe_engine.text.vocabulary import Vocabulary
from moe_gateway.config.sizes import format_size
from moe_gateway.library.catalogue import (
    AUTO,
    DEFAULT_QUANT,
    choose_files,
    ladder_sizes,
    table_bytes,
)
from moe_gateway.library.companions import companions, projector
from moe_gateway.library.download import RemoteFile, bytes_left, fetch, fetch_start, lock
from moe_gateway.library.entry import Entry
from moe_gateway.library.fitting import Memory, choose_quant, machine_memory
from moe_gateway.library.projectors import candidates, find_projector
from moe_gateway.library.retries import Retries, TransferError
from moe_gateway.terminal import printable

Listing = dict[str, RemoteFile]  # by address: one file, or the shards of one in order

LISTING_SECONDS = 30
HEADER_BYTES = 32 << 20  # Qwen3.6's is 11 MB
WORTH_CHECKING_BYTES = 1 << 30

# Takes a model that has only its headers, and the bytes that are about to be downloaded.
Preview = Callable[[Path, int], None]


class Repository:
    """A repository's files at one commit, so that shards and companions belong together."""

    def __init__(self, name: str) -> None:
        info = _model_info(name)
        self._name = name
        self._commit = info.sha
        self._stored = {file.rfilename: file.lfs for file in info.siblings or ()}
        self._sizes = {path: lfs.size if lfs else 0 for path, lfs in self._stored.items()}

    def model(self, quant: str, memory: Memory | None = None) -> Listing:
        """The files of one quantisation. `AUTO` picks it for the memory, and says why."""
        if quant.lower() == AUTO:
            quant = self._fitting_quant(memory or machine_memory())
        paths = choose_files(self._name, self._stored, quant)
        return dict(self._remote(path, PurePosixPath(path).name) for path in paths)

    def companions(self, model: Path) -> Listing:
        """The files that belong beside this model. It has none if its header cannot be read."""
        try:
            found = companions(read_gguf(model_in(model), long_lists=False), self._sizes)
        except UserError:
            return {}
        return dict(self._remote(*companion) for companion in found)

    def projector_for(self, copy: Entry, name: str) -> Listing:
        """The projector that another program's copy of the file `name` lacks."""
        try:
            model = read_gguf(model_in(copy.path), long_lists=False)
        except UserError:
            return {}
        found = projector(replace(model, path=Path(name)), self._sizes)
        if not found or find_projector(model, candidates(model.path, copy)):
            return {}
        return dict([self._remote(*found)])

    def _fitting_quant(self, memory: Memory) -> str:
        if not (sizes := ladder_sizes(self._name, self._sizes)):
            return DEFAULT_QUANT  # whose refusal lists what there is
        quant, reason = choose_quant(sizes, table_bytes(self._name), memory)
        print(printable(f"Picking {reason}. Name another after a colon."), file=sys.stderr)
        return quant

    def _remote(self, path: str, name: str) -> tuple[str, RemoteFile]:
        if not (lfs := self._stored[path]) or not lfs.sha256.isalnum():
            raise UserError(f"the hub gives no checksum for {path}; choose another repository")
        url = hub.hf_hub_url(self._name, path, revision=self._commit)
        return url, RemoteFile(name, lfs.size, lfs.sha256)


def _model_info(repository: str) -> hub.ModelInfo:
    retries = Retries()
    while True:
        try:
            return hub.model_info(repository, files_metadata=True, timeout=LISTING_SECONDS)
        except RepositoryNotFoundError:
            raise UserError(
                f"the hub has no repository {repository}; check its name, or set HF_TOKEN if it "
                "is private"
            ) from None
        except Exception as error:  # the library's errors depend on its version's HTTP client
            failure = _as_transfer_error(error)
        if not retries.pause_after(failure):
            raise UserError(
                f"{repository} cannot be listed ({failure}); check the network, and HF_TOKEN if "
                "it is set"
            )


def _as_transfer_error(error: Exception) -> TransferError:
    if (response := getattr(error, "response", None)) is not None:
        return TransferError.of_status(response.status_code, response.headers)
    why = (str(error) or type(error).__name__).strip().split("\n")[0].removesuffix(": None.")
    hopeless = isinstance(error, ValueError | OfflineModeIsEnabled)
    return TransferError(why, reached=False, passing=not hopeless)


def fetch_headers(files: Listing, folder: Path) -> Path:
    """Downloads the model's headers into sparse files of the whole size, and returns the first.
    Raises UserError if the engine could not serve the model."""
    first, *_ = (
        fetch_start(url, file, folder, HEADER_BYTES, hub.get_token()) for url, file in files.items()
    )
    try:
        model = read_gguf(first)
        build_model(model)
        Vocabulary.from_gguf(model)
    except UserError as error:
        raise UserError(str(error).replace(f"{folder}/", "")) from None
    return first


def header(files: Listing, folder: Path) -> Path:
    """Downloads the start of the first file, which has all of the metadata."""
    url, file = next(iter(files.items()))
    path = fetch_start(url, file, folder, HEADER_BYTES, hub.get_token())
    os.truncate(path, min(file.size, HEADER_BYTES))
    return path


def pull(files: Listing, folder: Path, preview: Preview | None = None) -> Path:
    """Gives the model's file, or the folder of its shards. Files get their names once all are whole
    and checked. Until then they lie in a hidden folder that is named after a checksum, so a model
    that changed on the hub starts afresh."""
    first = next(iter(files.values()))
    split = len(files) > 1
    place = folder / model_name(Path(first.name)).lstrip(".") if split else folder
    joined = folder / whole_name(first.name)
    with _writing(folder):
        if split and os.path.lexists(joined):
            _check_joined(files, joined)
            return joined
        _complete(files, folder, place, is_model=True, preview=preview)
    return place if split else place / first.name


def pull_beside(files: Listing, model: Path, folder: Path) -> list[Path]:
    """Downloads the companions of a model that `pull` has put in this folder."""
    place = model if model.is_dir() else model.parent
    with _writing(folder):
        for url, file in files.items():
            _complete({url: file}, folder, place, is_model=False)
    return [place / file.name for file in files.values()]


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with lock(folder / ".pull.lock"):
            yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "free some space and pull again" if full else "choose another folder with --to"
        raise UserError(f"{folder} cannot be written ({error.strerror}); {remedy}") from None


def _complete(
    files: Listing, folder: Path, place: Path, is_model: bool, preview: Preview | None = None
) -> None:
    """Downloads the files that `place` lacks. A large model's header is checked first, since a
    file's name does not tell its tensors' types."""
    work = folder / f".{next(iter(files.values())).sha256[:16]}.partial"
    if missing := {url: file for url, file in files.items() if not _is_present(file, place)}:
        needed = sum(bytes_left(file, work) for file in missing.values())
        _check_space(folder, needed)
        if is_model and needed >= WORTH_CHECKING_BYTES and not work.exists():
            with tempfile.TemporaryDirectory() as headers:
                first = fetch_headers(files, Path(headers))
                if preview:
                    preview(first, needed)
        work.mkdir(exist_ok=True)
        for url, file in missing.items():
            fetch(url, file, work, hub.get_token())
        place.mkdir(exist_ok=True)
        for file in missing.values():
            (work / file.name).rename(place / file.name)
    shutil.rmtree(work, ignore_errors=True)


def _check_space(folder: Path, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise UserError(
            f"the model needs {format_size(needed)} in {folder}, which has "
            f"{format_size(free)} free; make room, or choose another folder with --to"
        )


def _is_present(file: RemoteFile, folder: Path) -> bool:
    path = folder / file.name
    present = os.path.lexists(path)
    if present and not file.matches(path):
        raise _differs(path)
    return present


def _check_joined(files: Listing, joined: Path) -> None:
    """Raises UserError unless a file of joined shards is this model. The hub has no checksum for
    it, so the headers are compared."""

    def header(path: Path) -> object:
        file = read_gguf(path)
        keys = {k: v for k, v in file.metadata.items() if not k.startswith("split.")}
        return keys, {t.name: (t.shape, t.format) for t in file.tensors.values()}

    with tempfile.TemporaryDirectory() as folder:
        if header(fetch_headers(files, Path(folder))) != header(joined):
            raise _differs(joined)


def _differs(path: Path) -> UserError:
    return UserError(
        f"{path} differs from the hub's file of that name; remove it, or choose another folder "
        "with --to"
    )
