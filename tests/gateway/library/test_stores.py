"""Other programs' models are found where they lie, under the names that their owners know."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from moe_engine.errors import UserError
from moe_gateway.config import folders
from moe_gateway.config.sources import load_settings
from moe_gateway.library import catalogue
from moe_gateway.library.find import find_model
from moe_gateway.library.listing import Library, configured_entry
from moe_gateway.systemd import installation, manager, unit
from tests.support.gateway.stores import in_hub_cache, in_ollama, write

OLLAMA = ".ollama/models"
HUB = ".cache/huggingface/hub"
LIBRARY = "registry.ollama.ai/library"
QWEN = catalogue.KNOWN["qwen3.6"]


def names():
    return [(entry.name, entry.origin) for entry in Library().found()]


def test_ollamas_models_have_the_names_of_its_list(stores, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", "~/mö ved")
    write(
        stores / "ollama.service.d/a.conf", f'Environment=A=1 "OLLAMA_MODELS={stores}/x y"'.encode()
    )
    blob = in_ollama(stores / OLLAMA, f"{LIBRARY}/coder/latest", model=b"1", template=b"t")
    in_ollama(stores / OLLAMA, "registry.ollama.ai/a/copy/7b", model=b"1")
    in_ollama(stores / "mö ved", "hf.co/a/B-GGUF/Q8_0", model=b"2")
    in_ollama(stores / "x y", f"{LIBRARY}/served/1b", model=b"3")
    in_ollama(stores / "system", f"{LIBRARY}/coder/latest", model=b"4")
    listed = ["hf.co/a/B-GGUF:Q8_0", "coder:latest", "served:1b", "coder:latest@ollama"]
    assert names() == [(name, "ollama") for name in listed]
    assert find_model("coder") == find_model("Coder:latest") == find_model("a/copy:7b") == blob
    assert configured_entry(blob, "").name == "coder:latest"
    assert configured_entry(blob, "", "a/copy:7b").name == "a/copy:7b"
    with pytest.raises(UserError, match="no model is named 'coder:70b'"):
        find_model("coder:70b")


def test_a_mistyped_name_is_not_taken_for_a_path(stores):
    with pytest.raises(UserError, match=r"no model is named 'Qwen3\.7'.*`moe-ctl pull qwen3\.6`"):
        find_model("Qwen3.7")
    with pytest.raises(UserError, match=r"named 'coder'; `moe-ctl list` shows the names$"):
        find_model("coder")


def test_lm_studios_models_follow_its_settings_and_its_catalogue(stores):
    write(stores / ".lmstudio-home-pointer", f"{stores}/studio\r\n".encode())
    write(stores / "studio/settings.json", {"downloadsFolder": str(stores / "big")})
    source = {"dependencies": [{"sources": [{"user": "pub", "repo": "Two-GGUF"}]}]}
    write(stores / "studio/hub/models/o/two/manifest.json", {"owner": "o", "name": "two"} | source)
    write(stores / "studio/models/pub/One-GGUF/One-Q4_K_M.gguf", b"")
    for file in ("Two-Q8_0.gguf", "Two-UD-Q4_K_XL.gguf", "mmproj-Two-F16.gguf", "x.gguf.part"):
        write(stores / "big/pub/Two-GGUF" / file, b"")
    assert names() == [(name, "lm-studio") for name in ("o/two@q8_0", "o/two@q4_k_xl", "one")]
    assert find_model("one@q4_k_m") == find_model("pub/One-GGUF/One-Q4_K_M.gguf")


def test_the_caches_have_the_names_of_llama_cpps_flag(stores):
    in_hub_cache(stores / HUB, "a/B-GGUF", "B-Q8_0.gguf", b"old", commit="ff" * 20)
    new = in_hub_cache(stores / HUB, "a/B-GGUF", "B-Q8_0.gguf", b"new")
    shards = [
        in_hub_cache(stores / HUB, "a/B-GGUF", f"q/B-UD-Q4_K_M-0000{n}-of-00002.gguf", bytes(n))
        for n in (1, 2)
    ]
    in_hub_cache(stores / HUB, "a/plain", "model.safetensors", b"")
    flat = write(stores / ".cache/llama.cpp/c_d_e-GGUF_E-Q6_K.gguf", b"")
    write(
        flat.with_name("manifest=c=d_e-GGUF=latest.json"),
        {"ggufFile": {"rfilename": "E-Q6_K.gguf"}},
    )
    write(flat.with_name("by-url.gguf"), b"")
    assert names() == [
        ("a/B-GGUF:UD-Q4_K_M", "huggingface"),
        ("a/B-GGUF:Q8_0", "huggingface"),
        ("by-url", "llama.cpp"),
        ("c/d_e-GGUF:Q6_K", "llama.cpp"),
    ]
    assert find_model("a/B-GGUF") == find_model("a/b-gguf:q4_k_m") == shards[0]
    assert (find_model("a/B-GGUF:Q8_0"), find_model("c/d_e-GGUF")) == (new, flat)
    assert configured_entry(new, "", str(new)).name == "B-Q8_0"
    assert len(Library(configured_entry(shards[1], "")).found()) == 4


def test_our_short_names_stay_ours(stores):
    ours = write(folders.models_dir() / QWEN.file, b"ours")
    theirs = in_ollama(stores / OLLAMA, f"{LIBRARY}/qwen3.6/latest", model=b"1")
    write(stores / ".lmstudio/models/a/Qwen3.6-GGUF/m.gguf", b"")
    assert Library().locate("qwen3.6").path == ours
    assert Library().locate("qwen3.6:latest").path == theirs
    assert names()[-1] == ("qwen3.6@lm-studio", "lm-studio")


def test_a_name_with_a_slash_stays_a_name_in_the_config(stores, ctl):
    model = in_hub_cache(stores / HUB, "a/b", "b-Q8_0.gguf", b"")
    write(folders.config_file().with_name("here") / "m", b"")
    for text, is_name in (("a/b:Q8_0", 1), ("a/b", 1), ("here/m", 0), ("x/m.gguf", 0), ("./a", 0)):
        write(folders.config_file(), f'model.path = "{text}"'.encode())
        assert (load_settings().model.path == text) == is_name
    write(folders.config_file(), b'model.path = "a/b:Q8_0"')
    (listed,) = json.loads(ctl("list", "--json"))["models"]
    assert (listed["name"], listed["path"], listed["default"]) == ("a/b:Q8_0", str(model), True)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "a/b:Q8_0" in ctl("connect", "aider", "--port", closed.getsockname()[1])


def test_what_is_damaged_or_unsupported_is_listed_with_its_reason(stores, ctl, hybrid):
    root, good = stores / OLLAMA, hybrid.read_bytes()
    in_ollama(root, f"{LIBRARY}/good/1", model=good)
    in_ollama(root, f"{LIBRARY}/tuned/1", model=good, adapter=b"")
    in_ollama(root, f"{LIBRARY}/cut/1", model=good[:-99])
    in_ollama(root, f"{LIBRARY}/words/1", model=good.replace(b"gpt2", b"bert", 1))
    in_ollama(root, f"{LIBRARY}/shape/1", model=good.replace(b"qwen35moe", b"mamba5moe"))
    in_ollama(root, f"{LIBRARY}/gone/1", model=b"gone").unlink()
    in_ollama(root, f"{LIBRARY}/cloud/1")
    outside = {"mediaType": "application/vnd.ollama.image.model", "digest": f"../../{hybrid}"}
    write(root / f"manifests/{LIBRARY}/outside/1", {"layers": [outside]})
    write(root / f"manifests/{LIBRARY}/\x1b[2J\udcff/1", b"{")
    os.mkfifo(root / f"manifests/{LIBRARY}/good/pipe")
    in_hub_cache(stores / HUB, "a/b", "b-F16.gguf", b"x").resolve().unlink()
    write(stores / ".lmstudio/settings.json", b"[" * 99_999)
    write(stores / ".cache/llama.cpp", b"a file")
    reasons = {
        "good:1": None,
        "tuned:1": "LoRA adapter",
        "cut:1": "cut short",
        "words:1": "unsupported tokenizer 'bert'",
        "shape:1": "unsupported architecture 'mamba5moe'",
        "gone:1": "weights are missing",
        "cloud:1": "no GGUF file",
        "outside:1": "manifest is damaged",
        "\x1b[2J\ufffd:1": "manifest is damaged",
        "good:pipe": "manifest is damaged",
        "a/b:F16": "does not exist",
    }
    listed = {m["name"]: m["problem"] for m in json.loads(ctl("list", "--json"))["models"]}
    assert listed.keys() == reasons.keys() and listed.pop("good:1") is None
    assert [name for name, problem in listed.items() if reasons[name] not in problem] == []
    text = ctl("list")
    assert "\x1b" not in text and text.count("cannot be served") == len(listed)
    with pytest.raises(UserError, match="LoRA adapter"):
        find_model("tuned:1")


def test_a_bad_variable_is_explained(ctl, monkeypatch):
    monkeypatch.setenv("MODEL_STORES", "/a/folder")
    assert "MODEL_STORES must be JSON" in ctl("list", fails=True)


def test_pull_fetches_no_file_that_another_program_has(stores, hub, ctl):
    hub.repositories[QWEN.repository] = {QWEN.file: b"weights"}
    blob = in_ollama(stores / OLLAMA, f"hf.co/{QWEN.repository}/{QWEN.quant}", model=b"weights")
    assert f"--model hf.co/{QWEN.repository}:{QWEN.quant}" in ctl("pull", "qwen3.6")
    assert (hub.downloads, find_model("qwen3.6")) == ([], blob)
    blob.write_bytes(b"damaged")
    ctl("pull", "qwen3.6")
    assert find_model("qwen3.6").read_bytes() == b"weights"


def test_the_unit_sees_the_stores_but_not_the_keys_beside_them(stores, monkeypatch):
    monkeypatch.setattr(manager, "version", lambda: None)
    monkeypatch.setenv("OLLAMA_MODELS", str(stores / "moved"))
    blob = in_ollama(stores / "moved", f"{LIBRARY}/m/1", model=b"GGUF\3" + bytes(19))
    link = stores / ".lmstudio/models/a/b/linked.gguf"
    link.parent.mkdir(parents=True)
    link.symlink_to(write(stores / "elsewhere/m.gguf", b""))
    installation.install("m:1", [])
    assert load_settings().model.path == "m:1"
    lines = unit.unit_file().read_text().splitlines()
    bound = [line.split('"')[1] for line in lines if line.startswith("BindReadOnlyPaths=-")]

    def shows(name):
        return any((stores / name).is_relative_to(folder) for folder in bound)

    assert all(map(shows, ("moved", "elsewhere", ".lmstudio/models", OLLAMA, HUB)))
    secrets = (".ollama/id_ed25519", ".cache/huggingface/token", ".lmstudio/settings.json")
    assert not any(map(shows, secrets))

    (variable,) = (line for line in lines if "MODEL_STORES=" in line)
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv(*json.loads(variable.removeprefix("Environment=")).split("=", 1))
    assert find_model("m:1") == blob


_WRITE_A_STORE = """
"$0" -c "import fcntl, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41))"  # loopback up
ollama serve >/dev/null 2>&1 & trap "kill $!" EXIT
until ollama list >/dev/null 2>&1; do sleep 0.2; done
ollama create tiny -f Modelfile >&2 && ollama cp tiny me/coder:7b >&2 && ollama list
"""


@pytest.mark.slow
def test_a_store_that_ollama_wrote(stores, talker, start, monkeypatch):
    if not shutil.which("ollama") or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("needs ollama on the PATH, and the right to make a network namespace")
    (stores / "Modelfile").write_text(f"FROM {talker}\n")
    environment = {"HOME": str(stores), "PATH": os.environ["PATH"], "OLLAMA_NO_CLOUD": "1"}
    command = ["unshare", "-rn", "sh", "-c", _WRITE_A_STORE, sys.executable]
    listed = subprocess.check_output(command, env=environment, text=True, timeout=60)
    (entry,) = Library().entries()
    assert {entry.name, *entry.known_as} == {row.split()[0] for row in listed.splitlines()[1:]}
    monkeypatch.setenv("MODEL_STORES", json.dumps({"ollama": [f"~/{OLLAMA}"]}))
    reply = start("--model", "me/coder:7b").ask("/v1/chat/completions", max_tokens=2)
    assert (reply["model"], reply["usage"]["completion_tokens"] > 0) == ("me/coder:7b", True)
