import errno
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
import transformers

from moe_engine.errors import UserError
from moe_engine.model_file.header import read_gguf
from moe_engine.text.tokenizer import Tokenizer
from moe_engine.text.vocabulary import Vocabulary
from moe_gateway.library.progress import progress
from moe_gateway.library.starter import ensure_starter_model
from tests.support.references.transformers_model import logits_of, transformers_logits

WEIGHTS = "model.safetensors"


@pytest.fixture
def models(tmp_path):
    return tmp_path / "my models"


def refusal(models, checkpoint):
    with pytest.raises(UserError) as caught:
        ensure_starter_model(models, checkpoint)
    assert "\n" not in str(caught.value)
    assert not list(models.rglob("*.gguf"))
    return str(caught.value)


def test_the_gguf_computes_what_the_checkpoint_does(hub, models, checkpoint, checkpoint_folder):
    path = ensure_starter_model(models, checkpoint)
    original = transformers.GraniteMoeForCausalLM.from_pretrained(
        checkpoint_folder, dtype=torch.float32
    )
    tokens = tuple(range(0, 400, 9))
    expected = logits_of(original, tokens)
    error = np.linalg.norm(transformers_logits(path, tokens) - expected) / np.linalg.norm(expected)
    assert error < 0.03


def test_the_gguf_carries_the_tokenizer(hub, models, checkpoint):
    file = read_gguf(ensure_starter_model(models, checkpoint))
    tokenizer = Tokenizer(Vocabulary.from_gguf(file))
    assert tokenizer.encode(" a<|end_of_role|>", special=True) == [256, 402]
    assert tokenizer.vocabulary.eos == 400
    assert "<|start_of_role|>" in file.metadata["tokenizer.chat_template"]


def test_only_the_model_is_kept_and_it_is_fetched_once(hub, models, checkpoint):
    with ThreadPoolExecutor(3) as pool:
        paths = set(pool.map(lambda _: ensure_starter_model(models, checkpoint), range(3)))
    assert paths == {ensure_starter_model(models, checkpoint)} == {models / "tiny-Q8_0.gguf"}
    assert len(hub.requests) == len(checkpoint.files)
    assert {p for p in models.rglob("*") if p.stat().st_size} == paths


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_broken_download_resumes_at_the_next_start(hub, models, checkpoint, honours_ranges):
    hub.stops_at, hub.honours_ranges = 1_500_000, honours_ranges
    assert "start again to resume" in refusal(models, checkpoint)
    hub.stops_at, hub.requests = None, []
    read_gguf(ensure_starter_model(models, checkpoint))
    assert hub.requests[0] == (WEIGHTS, 1_500_000 if honours_ranges else 0)


def test_a_connection_that_keeps_dropping_still_gets_there(hub, models, checkpoint):
    hub.most_per_request = 200_000
    read_gguf(ensure_starter_model(models, checkpoint))
    assert len(hub.requests) > 10


def test_no_network(hub, models, checkpoint):
    hub.shutdown()
    hub.server_close()
    message = refusal(models, checkpoint)
    assert "Connection refused" in message and "--model" in message


def test_wrong_bytes_are_thrown_away(hub, models, checkpoint):
    hub.tamper = lambda data: data[::-1]
    assert "wrong checksum" in refusal(models, checkpoint)
    hub.tamper = lambda data: data
    read_gguf(ensure_starter_model(models, checkpoint))


def test_too_little_disk_is_found_before_downloading(hub, models, checkpoint):
    assert "make room" in refusal(models, replace(checkpoint, gguf_bytes=1 << 60))
    assert not hub.requests


def test_a_folder_that_cannot_be_made(hub, models, checkpoint):
    models.write_text("a file is in the way")
    assert "XDG_DATA_HOME" in refusal(models / "below", checkpoint)


@pytest.mark.parametrize(
    ("fault", "seen"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), UserError)],
)
def test_a_broken_conversion_keeps_the_download(hub, models, checkpoint, monkeypatch, fault, seen):
    def fail(*_):
        raise fault

    with monkeypatch.context() as patch, pytest.raises(seen):
        patch.setattr(gguf, "quantize", fail)
        ensure_starter_model(models, checkpoint)
    kept = {p.name for p in models.glob(".*/*")}
    assert kept == {file.name for file in checkpoint.files} and not list(models.glob("*.gguf"))
    hub.requests.clear()
    read_gguf(ensure_starter_model(models, checkpoint))
    assert not hub.requests


def test_files_in_the_hugging_face_cache_are_used_and_left(hub, models, checkpoint, tmp_path):
    snapshot = tmp_path / "cache/models--someone--tiny/snapshots" / checkpoint.revision
    shutil.copytree(hub.folder, snapshot)
    (snapshot / "config.json").write_text("{}")
    ensure_starter_model(models, checkpoint)
    assert hub.requests == [("config.json", 0)]
    assert (snapshot / WEIGHTS).exists()


def test_a_cache_that_cannot_be_read_is_passed_over(hub, models, checkpoint, tmp_path):
    repository = tmp_path / "cache/models--someone--tiny"
    repository.mkdir(parents=True)
    (repository / "snapshots").write_text("not a folder")
    read_gguf(ensure_starter_model(models, checkpoint))


def test_a_download_begins_by_saying_what_it_is_for(hub, models, checkpoint, capsys):
    ensure_starter_model(models, checkpoint)
    assert f"Fetching the starter model, {checkpoint.repository} (" in capsys.readouterr().err
    ensure_starter_model(models, checkpoint)
    assert capsys.readouterr().err == ""


def test_a_log_gets_a_line_for_each_tenth(capsys):
    with progress("Downloading", 1000 << 20) as report:
        for done in range(1001):
            report(done << 20)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 11 and lines[-1] == "Downloading: 100% of 1000 MiB"
