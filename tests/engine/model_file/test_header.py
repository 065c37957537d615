"""Bad model files get one clear line."""

import random
import struct
import tracemalloc

import pytest

from moe_engine.errors import UserError
from moe_engine.model_file.header import read_gguf
from moe_engine.models import build_model
from moe_gateway.config.settings import Settings
from moe_gateway.serving.model import load_model


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(keys=(), tensors=()):
    counts = struct.pack("<IQQ", 3, len(tensors), len(keys))
    return b"GGUF" + counts + b"".join(keys) + b"".join(tensors)


def string_key(name, value):
    return text(name) + struct.pack("<I", 8) + text(value)


def tensor(shape, kind=0, offset=0):
    return text(b"t") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def refusal(path):
    with pytest.raises(UserError) as caught:
        build_model(read_gguf(path))
    message = str(caught.value)
    assert str(path) in message and "\n" not in message and "; " in message
    return message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "not a GGUF"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"GGUF\x03", "cut short"),
        (b"GGUF\x00\x00\x00\x03" + bytes(16), "little-endian"),
        (header([string_key(b"general.architecture", b"clip")]), "mmproj"),
        (
            header([string_key(b"general.architecture", b"lla\nma")]),
            "qwen3moe, qwen3next, qwen35, qwen35moe",
        ),
        (header(), "general.architecture"),
        (header(tensors=[tensor([256], kind=34)]), "TQ1_0"),
        (header(tensors=[tensor([256], kind=77)]), "number 77"),
        (header(tensors=[tensor([100], kind=12)]), "impossible shape"),
        (header(tensors=[tensor([2**40, 2**40])]), "cut short"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "claims"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**50), "claims"),
        (header([text(b"k") + struct.pack("<IIQ", 9, 4, 2**40)]), "claims"),
        (header([text(b"k") + struct.pack("<IIQ", 9, 10, 3_000_000)]), "cut short"),
    ],
)
def test_bad_files(tmp_path, content, cause):
    (path := tmp_path / "model.gguf").write_bytes(content)
    tracemalloc.start()
    message = refusal(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert cause in message and peak < 20e6


def test_a_missing_file_and_a_folder(tmp_path):
    assert "does not exist" in refusal(tmp_path / "none.gguf")
    assert "a folder" in refusal(tmp_path)


def test_a_download_that_stopped_early(tiny_model, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(tiny_model("granite").read_bytes()[:-4000])
    assert "download it again" in refusal(path)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("block_count", 2**20, "lacks the tensor"),
        ("block_count", 2**31, "block_count is 2147483648"),
        ("embedding_length", 2**20, "supported"),
        ("embedding_length", 2**30, "embedding_length is 1073741824"),
        ("attention.head_count_kv", 0, "head_count_kv is 0"),
        ("expert_used_count", 17, "17 of 16 experts"),
        ("expert_count", "many", "expert_count"),
        ("feed_forward_length", 512, "has the shape"),
    ],
)
def test_keys_that_contradict_the_tensors(tiny_model, key, value, cause):
    file = read_gguf(tiny_model("granite"))
    file.metadata[f"granitemoe.{key}"] = value
    with pytest.raises(UserError, match=cause):
        build_model(file)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda f: f.tensors.update({"output.scale": f.tensors["output_norm.weight"]}), "a scale"),
        (lambda f: f.metadata.update({"prism.hadamard.version": 1}), "Hadamard"),
        (lambda f: [f.tensors.pop(n) for n in [*f.tensors] if "blk.0." in n], "only a draft head"),
    ],
)
def test_files_of_a_supported_architecture_that_are_not_plain_models(tiny_model, change, cause):
    change(file := read_gguf(tiny_model("dense")))
    with pytest.raises(UserError, match=cause):
        build_model(file)


def test_a_foreign_model_is_refused_for_its_architecture_and_not_its_tokenizer(tmp_path):
    for architecture, cause in ((b"gemma3", "'gemma3'; .*qwen3moe"), (b"qwen35", "tokenizer")):
        keys = {b"general.architecture": architecture, b"tokenizer.ggml.model": b"llama"}
        (path := tmp_path / "m.gguf").write_bytes(header([string_key(*k) for k in keys.items()]))
        with pytest.raises(UserError, match=cause):
            load_model(path, Settings())


def test_damaged_headers_never_crash(tiny_model, tmp_path):
    original = tiny_model("granite").read_bytes()
    end = min(t.offset for t in read_gguf(tiny_model("granite")).tensors.values())
    (path := tmp_path / "model.gguf").write_bytes(original)
    rng, refused = random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(original[:end])
        damaged[rng.choice([rng.randrange(900), end - 1 - rng.randrange(2000)])] = rng.randrange(
            256
        )
        with path.open("r+b") as stream:
            stream.write(damaged)
        try:
            build_model(read_gguf(path))
        except UserError:
            refused += 1
    assert refused > 150
