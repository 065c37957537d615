"""Finds the model file that a path or a name stands for."""

import glob
import os
from pathlib import Path

from moe_engine.errors import UserError
from moe_engine.model_file.shards import model_in
from moe_gateway.config import folders
from moe_gateway.config.model_names import may_be_name
from moe_gateway.library.catalogue import FILES, SHORT_NAMES, is_on_hub
from moe_gateway.library.listing import Library, no_such_model


def find_model(name: str) -> Path:
    """Finds a file of the model, given a path or a name from the library."""
    if "/" not in name and not os.path.exists(name):
        known = FILES.get(name.lower())
        # Some files have been published in both letter cases.
        for candidate in (name, known, known.lower()) if known else (name,):
            stem = (exact := glob.escape(candidate)).removesuffix(".gguf")
            for pattern in (exact, f"{stem}.gguf", stem, f"{stem}-?????-of-?????.gguf"):
                if found := sorted(glob.glob(pattern, root_dir=folders.models_dir())):
                    return model_in(folders.models_dir() / found[0])
    if not os.path.exists(name) and (entry := Library().locate(name)):
        if entry.problem:
            raise UserError(f"{entry.name} cannot be served: {entry.problem}")
        return entry.path
    if name.lower() in SHORT_NAMES and not os.path.exists(name):
        raise UserError(f"{name} has not been downloaded; run `moe-ctl pull {name}`")
    if is_on_hub(name) and not os.path.exists(name.partition("/")[0]):
        raise UserError(
            f"{name} is no file here; if it is a repository, `moe-ctl pull {name}` downloads it "
            "and prints the file to give"
        )
    if _can_only_be_a_name(name):
        raise no_such_model(name)
    return model_in(Path(name).absolute())


def _can_only_be_a_name(text: str) -> bool:
    is_word = "/" not in text and not text.lower().endswith(".gguf")
    return (is_word or ":" in text) and may_be_name(text, Path())
