"""Deletes one of our models with what the cache folder holds of it. No gateway may be using it."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from moe_engine.cache_folder.erasure import Erasure
from moe_engine.cache_folder.ownership import erase_lineages, lineage_names
from moe_engine.errors import UserError
from moe_engine.host.private_files import Unusable
from moe_gateway.config import folders
from moe_gateway.json_input import Json
from moe_gateway.library.entry import shown_name
from moe_gateway.library.removal import own_companions, own_files
from moe_gateway.sessions.files import CacheFolder, envelope
from moe_gateway.sessions.session import Session


def erase_model(path: Path, names: Collection[str]) -> Json:
    """Erases the sessions whose latest request went to one of `names`. Of a link, only the link
    goes. Raises UserError if nothing could be deleted."""
    files = own_files(path)
    link_to = os.path.realpath(path) if path.is_symlink() and path.exists() else ""
    lineages = lineage_names(folders.cache_dir(), files)
    model = Erasure()
    for file in files:
        model.delete(file)
    if model.stays and not model.files:
        why = model.stays[files[0]]
        raise UserError(f"{files[0]} cannot be deleted ({why}); check its folder's permissions")
    for file in () if link_to else own_companions(path):
        model.delete(file)
    if path.parent != folders.models_dir():
        with contextlib.suppress(OSError):  # it holds more
            path.parent.rmdir()
    cache = Erasure()
    if not link_to:
        erase_lineages(folders.cache_dir(), lineages, cache)
        _erase_sessions(names, cache)
    return {
        "link_to": shown_name(link_to) or None,
        "model_files": model.files,
        "model_bytes": model.nbytes,
        "cache_bytes": cache.nbytes,
        "not_erased": {shown_name(str(p)): why for p, why in (model.stays | cache.stays).items()},
    }


def _erase_sessions(names: Collection[str], erasure: Erasure) -> None:
    for path in CacheFolder(folders.cache_dir()).session_files(erasure):
        with contextlib.suppress(Unusable):
            if envelope(None).read(path, Session).model in names:
                erasure.delete(path)
