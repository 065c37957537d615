"""Downloads a model from the Hugging Face hub into the models folder."""

import errno
import os
import shutil
import tempfile
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub.errors import RepositoryNotFoundError

from moe_engine.errors import UserError
from moe_engine.gguf_file import read_gguf
from moe_engine.models import build_model
from moe_gateway import shards
from moe_gateway.catalogue import choose_files, whole_name
from moe_gateway.config.sizes import format_size
from moe_gateway.starter.download import RemoteFile, bytes_left, fetch, fetch_start, lock

Listing = dict[str, RemoteFile]  # by address: one file, or the shards of one in order

LISTING_SECONDS = 30
HEADER_BYTES = 32 << 20  # Qwen3.6's is 11 MB
WORTH_CHECKING_BYTES = 1 << 30


def listing(repository: str, quant: str) -> Listing:
    """At one commit, so that all shards belong together."""
    try:
        info = hub.model_info(repository, files_metadata=True, timeout=LISTING_SECONDS)
    except RepositoryNotFoundError:
        raise UserError(
            f"the hub has no repository {repository}; check its name, or set HF_TOKEN if it is "
            "private"
        ) from None
    except Exception as error:  # the library's errors depend on its version's HTTP client
        why = (str(error) or type(error).__name__).strip().split("\n")[0]
        raise UserError(
            f"{repository} cannot be listed ({why}); check the network, and HF_TOKEN if it is set"
        ) from None
    stored = {file.rfilename: file.lfs for file in info.siblings or ()}
    files = {}
    for path in choose_files(repository, stored, quant):
        if not (lfs := stored[path]) or not lfs.sha256.isalnum():
            raise UserError(f"the hub gives no checksum for {path}; choose another repository")
        url = hub.hf_hub_url(repository, path, revision=info.sha)
        files[url] = RemoteFile(PurePosixPath(path).name, lfs.size, lfs.sha256)
    return files


def outline(files: Listing, folder: Path) -> Path:
    """A file with the model's header and size, and a hole for its weights. Raises UserError if
    the engine could not serve the model."""
    paths = [
        fetch_start(url, file, folder, HEADER_BYTES, hub.get_token()) for url, file in files.items()
    ]
    path = folder / whole_name(paths[0].name)
    try:
        if len(paths) > 1:
            shards.begin_join(paths, path)
        elif path != paths[0]:
            paths[0].rename(path)
        build_model(read_gguf(path))
    except UserError as error:
        raise UserError(str(error).replace(f"{folder}/", "")) from None
    return path


def pull(files: Listing, folder: Path) -> Path:
    """The model gets its name once it is whole and checked. Until then it lies in a hidden folder
    that is named after its checksum, so a file that changed on the hub starts afresh."""
    first = next(iter(files.values()))
    model, work = folder / whole_name(first.name), folder / f".{first.sha256[:16]}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with lock(folder / ".pull.lock"):
            if os.path.lexists(model):
                _check_present(files, model)
            else:
                _download(files, work).rename(model)
            shutil.rmtree(work, ignore_errors=True)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "free some space and pull again" if full else "choose another folder with --to"
        raise UserError(f"{folder} cannot be written ({error.strerror}); {remedy}") from None
    return model


def _download(files: Listing, work: Path) -> Path:
    paths, joined = [work / file.name for file in files.values()], work / "joined"
    if not joined.exists():
        _check_ahead(files, work)
        work.mkdir(exist_ok=True)
        for url, file in files.items():
            fetch(url, file, work, hub.get_token())
        if len(paths) == 1:
            return paths[0]
        shards.begin_join(paths, joined)
    shards.finish_join(paths, joined)
    return joined


def _check_ahead(files: Listing, work: Path) -> None:
    """A file's name does not tell its tensors' types, so a large one's header is read first."""
    needed = sum(bytes_left(file, work) for file in files.values())
    if needed >= WORTH_CHECKING_BYTES and not work.exists():
        with tempfile.TemporaryDirectory() as folder:
            outline(files, Path(folder))
    if len(files) > 1:
        needed += max(file.size for file in files.values())
    if (free := shutil.disk_usage(work.parent).free) < needed:
        raise UserError(
            f"the model needs {format_size(needed)} in {work.parent}, which has "
            f"{format_size(free)} free; make room, or choose another folder with --to"
        )


def _check_present(files: Listing, model: Path) -> None:
    """Joined shards have no checksum on the hub, so their header and size stand in for one."""
    if len(files) == 1:
        same = next(iter(files.values())).matches(model)
    else:
        with tempfile.TemporaryDirectory() as folder:
            theirs, ours = read_gguf(outline(files, Path(folder))), read_gguf(model)
        same = (theirs.metadata, theirs.tensors) == (ours.metadata, ours.tensors)
    if not same:
        raise UserError(
            f"{model} differs from the hub's file of that name; remove it, or choose another "
            "folder with --to"
        )
