"""Model files of which a test needs only the header."""

import os
from dataclasses import replace

from moe_engine.model_file.header import read_gguf
from standins.writer import write_header

LONG_LISTS = [f"tokenizer.ggml.{key}" for key in ("tokens", "merges", "token_type")]


def with_keys(path, keys):
    """The file's header with these keys set. They are named without the architecture."""
    file = read_gguf(path)
    file.metadata.update({f"{file.architecture}.{key}": value for key, value in keys.items()})
    return file


def write_hollow(path, blueprint):
    """Writes a hole for the weights, and leaves out the vocabulary, which takes seconds."""
    fields = {key: value for key, value in blueprint.fields.items() if key not in LONG_LISTS}
    write_header(path, replace(blueprint, fields=fields))
    os.truncate(path, path.stat().st_size + sum(t.nbytes + 32 for t in blueprint.tensors))
    return path


def hollow_header(folder, blueprint):
    """The header of such a file, which is then removed."""
    file = read_gguf(write_hollow(folder / "hollow.gguf", blueprint))
    file.path.unlink()
    return file
