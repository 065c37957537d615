"""Downloads a model's files from the Hugging Face hub into the models folder."""

import errno
import os
import shutil
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub.errors import RepositoryNotFoundError

from moe_engine.errors import UserError
from moe_gateway.catalogue import choose_files
from moe_gateway.config.sizes import format_size
from moe_gateway.starter.download import RemoteFile, bytes_left, fetch, lock

LISTING_SECONDS = 30


def pull(repository: str, quant: str, folder: Path) -> list[Path]:
    """A file gets its name once it is whole and checked. Until then it lies in a hidden folder
    that is named after its checksum, so a file that changed on the hub starts afresh."""
    files = _listing(repository, quant)
    token = hub.get_token()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with lock(folder / ".pull.lock"):
            missing = {url: file for url, file in files.items() if not _is_there(file, folder)}
            needed = sum(bytes_left(file, _work(file, folder)) for file in missing.values())
            if (free := shutil.disk_usage(folder).free) < needed:
                raise UserError(
                    f"{repository} needs {format_size(needed)} in {folder}, which has "
                    f"{format_size(free)} free; make room, or choose another folder with --to"
                )
            for url, file in missing.items():
                (work := _work(file, folder)).mkdir(exist_ok=True)
                fetch(url, file, work, token).rename(folder / file.name)
                shutil.rmtree(work)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "free some space and pull again" if full else "choose another folder with --to"
        raise UserError(f"{folder} cannot be written ({error.strerror}); {remedy}") from None
    return [folder / file.name for file in files.values()]


def _listing(repository: str, quant: str) -> dict[str, RemoteFile]:
    """By address, at one commit, so that all shards belong together."""
    try:
        info = hub.model_info(repository, files_metadata=True, timeout=LISTING_SECONDS)
    except RepositoryNotFoundError:
        raise UserError(
            f"the hub has no repository {repository}; check its name, or set HF_TOKEN if it is "
            "private"
        ) from None
    except Exception as error:  # the library's errors depend on its version's HTTP client
        why = (str(error) or type(error).__name__).strip().split("\n")[0]
        raise UserError(f"{repository} cannot be listed ({why}); check the network") from None
    stored = {file.rfilename: file.lfs for file in info.siblings or ()}
    files = {}
    for path in choose_files(repository, stored, quant):
        if not (lfs := stored[path]) or not lfs.sha256.isalnum():
            raise UserError(f"the hub gives no checksum for {path}; choose another repository")
        url = hub.hf_hub_url(repository, path, revision=info.sha)
        files[url] = RemoteFile(PurePosixPath(path).name, lfs.size, lfs.sha256)
    return files


def _work(file: RemoteFile, folder: Path) -> Path:
    return folder / f".{file.sha256[:16]}.partial"


def _is_there(file: RemoteFile, folder: Path) -> bool:
    path = folder / file.name
    if os.path.lexists(path) and not file.matches(path):
        raise UserError(
            f"{path} differs from the hub's file of that name; remove it, or choose another "
            "folder with --to"
        )
    return path.exists()
