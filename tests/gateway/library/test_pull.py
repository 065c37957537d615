"""`moe-ctl pull`, against a hub on loopback."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from moe_engine.errors import UserError
from moe_engine.model_file.header import read_gguf
from moe_gateway.config import folders
from moe_gateway.library import catalogue
from moe_gateway.library.find import find_model
from moe_gateway.library.starter import STARTER
from tests.support.engine.splitting import contents, split_model
from tests.support.gateway.harness import eventually

QWEN = catalogue.KNOWN["qwen3.6"]
DATA = bytes(range(251)) * 20_000


@pytest.fixture(scope="module")
def split(tiny_model, tmp_path_factory):
    whole = tiny_model("granite")
    shards = split_model(whole, tmp_path_factory.mktemp("shards") / "m-Q8_0.gguf")
    return whole, {f"Q8_0/{path.name}": path.read_bytes() for path in shards}


def kept():
    return [p.name for p in folders.models_dir().rglob("*") if p.is_file() and p.stat().st_size]


def test_a_short_name_is_pulled_once_and_then_found(hub, ctl):
    hub.repositories[QWEN.repository] = {QWEN.file: DATA, "Qwen3.6-35B-A3B-Q8_0.gguf": b"no"}
    with pytest.raises(UserError, match=r"moe-ctl pull qwen3\.6"):
        find_model("qwen3.6")
    assert QWEN.file in ctl("pull", "Qwen3.6")
    assert json.loads(ctl("pull", "qwen3.6", "--json"))["path"] == str(find_model("qwen3.6"))
    assert find_model("qwen3.6").read_bytes() == DATA
    assert (hub.downloads, kept()) == ([(QWEN.file, 0)], [QWEN.file])
    assert (hub.tokens["unsloth"], hub.tokens["storage"]) == ("Bearer hf_test", None)


@pytest.mark.parametrize(
    ("name", "repository", "files"),
    [
        ("qwen3.5-9b", "unsloth/Qwen3.5-9B", ["Qwen3.5-9B-Q4_K_M", "mmproj-F16"]),
        ("gpt-oss-20b", "ggml-org/gpt-oss-20b", ["gpt-oss-20b-MXFP4", "eagle3-gpt-oss-20b-Q8_0"]),
        ("gpt-oss-120b", "ggml-org/gpt-oss-120b", ["gpt-oss-120b-mxfp4"]),
    ],
)
def test_the_other_short_names(hub, ctl, name, repository, files):
    hub.repositories[f"{repository}-GGUF"] = {f"{file}.gguf": DATA for file in files}
    assert json.loads(ctl("pull", name, "--json"))["path"] == str(find_model(name))
    assert kept() == [f"{files[0]}.gguf"]


def test_the_starter_goes_by_its_short_name(ctl):
    (model := folders.models_dir() / f"{STARTER.name}-Q8_0.gguf").parent.mkdir(parents=True)
    model.write_bytes(DATA)
    assert json.loads(ctl("pull", "starter", "--json"))["path"] == str(model)
    assert find_model("starter") == model


def test_a_killed_download_resumes(hub, ctl, home):
    hub.repositories["a/b"], hub.stalls_at = {"m-Q4_K_M.gguf": DATA}, 3 << 20
    command = [sys.executable, "-c", "from moe_gateway.ctl import main; main()", "pull", "a/b"]
    with subprocess.Popen([*command, "--to", "~/mö dels"]) as process:
        try:
            eventually(lambda: [p.stat().st_size for p in home.rglob("*.gguf")] == [3 << 20])
        finally:
            process.kill()
    assert not list(home.glob("mö dels/*.gguf"))
    hub.stalls_at = None
    ctl("pull", "a/b", "--to", "~/mö dels")
    assert hub.downloads[1:] == [("m-Q4_K_M.gguf", 3 << 20)]
    assert (home / "mö dels/m-Q4_K_M.gguf").read_bytes() == DATA


def test_refusals_leave_no_model_and_destroy_none(hub, ctl, monkeypatch):
    hub.repositories["a/b"] = {"m-Q4_K_M.gguf": DATA}
    assert "no repository a/c" in ctl("pull", "a/c", fails=True)
    assert "OWNER/REPOSITORY" in ctl("pull", "llama", fails=True)
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(".")._replace(free=len(DATA) - 1)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        assert "make room" in ctl("pull", "a/b", fails=True)
    assert not hub.downloads
    hub.tamper = lambda data: data[::-1]
    assert "wrong checksum" in ctl("pull", "a/b", fails=True)
    assert not kept()
    (mine := folders.models_dir() / "m-Q4_K_M.gguf").write_text("mine")
    assert "differs from the hub's" in ctl("pull", "a/b", fails=True)
    assert mine.read_text() == "mine"


def test_a_large_model_that_cannot_be_served_is_refused_early(hub, ctl, tiny_model, monkeypatch):
    monkeypatch.setattr("moe_gateway.library.hub.WORTH_CHECKING_BYTES", 1 << 20)
    good = tiny_model("granite").read_bytes()
    hub.repositories["a/b"] = {
        "m-F16.gguf": good,
        "m-Q8_0.gguf": good.replace(b"itemoe", b"iteabc"),
        "m-Q4_0.gguf": good.replace(b"refact", b"tekken"),
    }
    refusal = ctl("pull", "a/b:q8_0", fails=True)
    assert refusal.startswith("moe-ctl: m-Q8_0.gguf has the unsupported architecture")
    assert "unsupported pre-tokenizer 'tekken'" in ctl("pull", "a/b:q4_0", fails=True)
    assert not kept()
    ctl("pull", "a/b:f16")
    assert kept() == ["m-F16.gguf"]


@pytest.mark.slow
def test_a_huge_download_starts_with_the_speed_to_expect(hub, ctl, tiny_model, monkeypatch):
    said = []
    monkeypatch.setattr("moe_engine.planning.hardware.DISK_PROBE_BYTES", 2 << 20)
    monkeypatch.setattr("moe_gateway.library.hub.WORTH_CHECKING_BYTES", 1 << 20)
    monkeypatch.setattr("moe_gateway.ctl.pull.WORTH_A_FORECAST_BYTES", 1 << 20)
    monkeypatch.setattr(
        "moe_gateway.ctl.pull.printable", lambda text: said.append((text, kept())) or text
    )
    name = "DeepSeek-V4.1-Flash-1017-UD-Q2_K_XL.gguf"
    files = {f"UD-Q2_K_XL/{name}": tiny_model("deepseek41").read_bytes()}
    hub.repositories["unsloth/DeepSeek-V4.1-Flash-1017-GGUF"] = files
    ctl("pull", "deepseek-v4.1")
    text, kept_by_then = said[0]
    assert "On this machine, expect about " in text and " in prompts, as its disk reads " in text
    assert not list(folders.models_dir().glob(".moe-sample*"))
    assert (kept_by_then, kept()) == ([], [name])


def test_shards_get_a_folder_and_a_lost_one_is_fetched_again(hub, ctl, split):
    whole, hub.repositories["a/b"] = split
    folder = Path(json.loads(ctl("pull", "a/b:Q8_0", "--json"))["path"])
    assert folder == folders.models_dir() / "m-Q8_0"
    assert {f"Q8_0/{p.name}": p.read_bytes() for p in folder.iterdir()} == split[1]
    lost = read_gguf(find_model("m-Q8_0")).paths[1]
    lost.unlink()
    hub.downloads.clear()
    ctl("pull", "a/b:Q8_0")
    assert [Path(name).name for name, _ in hub.downloads] == [lost.name]
    assert contents(find_model("m-Q8_0")) == contents(whole)
    lost.write_text("mine")
    assert f"{lost} differs" in ctl("pull", "a/b:Q8_0", fails=True)
    assert lost.read_text() == "mine"


def test_shards_that_were_joined_are_not_fetched_again(hub, ctl, split, tiny_model):
    whole, hub.repositories["a/b"] = split
    folders.models_dir().mkdir(parents=True)
    joined = shutil.copy(whole, folders.models_dir() / "m-Q8_0.gguf")
    assert str(joined) in ctl("pull", "a/b:Q8_0")
    shutil.copy(tiny_model("granite_f32"), joined)
    assert "differs" in ctl("pull", "a/b:Q8_0", fails=True)
    assert kept() == ["m-Q8_0.gguf"]


def test_plan_needs_only_the_header(hub, ctl, split):
    whole, hub.repositories["a/b"] = split
    flags = "--ram", "8G", "--vram", "4G", "--ram-rate", "9GB/s", "--disk-rate", "1GB/s", "--json"
    remote, local = (json.loads(ctl("plan", "--model", m, *flags)) for m in ("a/b:Q8_0", whole))
    assert remote == local | {"model": "m-Q8_0"}
    assert not folders.models_dir().exists()


FILES = (
    "README.md",
    "mmproj-F16.gguf",
    "M-UD-Q4_K_M.gguf",
    "M-UD-Q4_K_XL.gguf",
    "M.q8_0.gguf",
    "BF16/M-BF16-00002-of-00002.gguf",
    "BF16/M-BF16-00001-of-00002.gguf",
    "Q6_K/M-Q6_K-00001-of-00002.gguf",
)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("a/b", ["M-UD-Q4_K_M.gguf"]),
        ("hf.co/a/b:Q8_0", ["M.q8_0.gguf"]),
        (" https://huggingface.co/a/b/:q4_k_xl ", ["M-UD-Q4_K_XL.gguf"]),
        ("a/b:M.q8_0.gguf", ["M.q8_0.gguf"]),
        ("a/b:BF16", sorted(FILES[5:7])),
        ("a/b:F16", "name one of BF16, Q6_K, Q8_0, UD-Q4_K_M, UD-Q4_K_XL"),
        ("a/b:Q6_K", "1 of the 2 shards"),
    ],
)
def test_names(name, files):
    repository, quant = catalogue.parse_name(name)
    assert repository == "a/b"
    if isinstance(files, list):
        assert catalogue.choose_files(repository, FILES, quant) == files
    else:
        with pytest.raises(UserError, match=files):
            catalogue.choose_files(repository, FILES, quant)


@pytest.mark.parametrize("model", ["M-Q8_0.gguf", "M-Imatrix-MTP-Q8_0.gguf", "mtp-on/M-Q8_0.gguf"])
def test_what_is_published_beside_a_model_is_no_model(model):
    drafts = ["eagle3-M-Q8_0.gguf", "dflash-M-Q8_0.gguf", "MTP/mtp-M-Q4_K_M.gguf"]
    files = [*drafts, "M-Q8_0.imatrix.gguf", "imatrix_M.gguf", model]
    for quant in ("", "Q8_0"):
        assert catalogue.choose_files("a/b", files, quant) == [model]
    with pytest.raises(UserError, match=r"has no Q4_K_M; .* one of Q8_0$"):
        catalogue.choose_files("a/b", files, "Q4_K_M")


@pytest.mark.parametrize(
    ("page", "file"),
    [
        ("tree/main", ""),
        ("blob/main/b-Q8_0.gguf", "b-Q8_0.gguf"),
        ("resolve/main/Q8_0/b-00001-of-00002.gguf?download=true", "Q8_0/b.gguf"),
    ],
)
def test_an_address_from_the_browser(page, file):
    assert catalogue.parse_name(f"https://huggingface.co/a/b/{page}") == ("a/b", file)
