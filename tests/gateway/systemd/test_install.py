"""What `moe-ctl install` writes. guest_checks.py runs the result under systemd."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from moe_engine.host import machine
from moe_gateway.config.settings import Settings
from moe_gateway.config.sources import load_settings
from moe_gateway.systemd import dmem, exposure, handover, installation, unit
from tests.support.appliance.appliance import moe_ctl

CONFIG = ".config/moe-gateway/config.toml"
UNIT = ".config/systemd/user/moe-gateway.service"
EMPTY_MODEL = b"GGUF\3" + bytes(19)


def write(path, content=b"text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def install(home, *arguments):
    done = moe_ctl(home, "install", *arguments)
    assert not done.returncode, done.stderr
    return done.stdout


def directive(home, name):
    values = re.findall(rf"^{name}=-?(.*)", (home / UNIT).read_text(), re.MULTILINE)
    return [shlex.split(value)[0].replace("%%", "%") for value in values]


def test_a_first_installation_and_its_removal(tmp_path):
    model = write(tmp_path / ".local/share/moe-gateway/models/kept.gguf")
    assert "no systemd user manager answers" in install(tmp_path)
    assert not re.search("@[A-Z_]+@", (tmp_path / UNIT).read_text())
    assert directive(tmp_path, "ExecStart") == [sys.executable]
    total = machine.total_and_available()[0]
    assert int(*directive(tmp_path, "MemoryMax")) == pytest.approx(0.75 * total, rel=0.01)
    assert str(model.parent) in directive(tmp_path, "BindPaths")  # for the starter model
    assert (tmp_path / CONFIG).stat().st_mode & 0o777 == 0o600

    install(tmp_path, "--uninstall")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [model]
    assert "nothing is removed" in install(tmp_path, "--uninstall")


def test_the_commented_settings_are_the_defaults(tmp_path):
    text = re.sub(r"(?m)^# (\w+ = )", r"\1", installation.FIRST_CONFIG.read_text())
    assert tomllib.loads(text)["limits"]
    assert load_settings(write(tmp_path / "config.toml", text.encode()), (), {}) == Settings()


def test_an_edited_config_is_used_and_never_lost(tmp_path):
    model = write(tmp_path / 'Modèles "100%"/big.gguf', EMPTY_MODEL)
    edited = '\ufeff# mine\r\n[limits]\r\nram = "3 GiB"\r\n'.encode()
    write(tmp_path / CONFIG, edited)
    install(tmp_path, "--model", '~/Modèles "100%"/big.gguf')
    assert directive(tmp_path, "MemoryMax") == [str(3 << 30)]
    assert str(model.parent) in directive(tmp_path, "BindReadOnlyPaths")
    assert directive(tmp_path, "BindPaths")[1:] == [str(tmp_path / ".cache/moe-gateway")]
    saved = (tmp_path / CONFIG).read_bytes()
    assert b"# mine\r\n" in saved
    assert load_settings(tmp_path / CONFIG, (), {}).model.path == str(model)

    older = write(tmp_path / f"{CONFIG}.old")
    assert f"{CONFIG}.old1" in install(tmp_path, "--uninstall")
    assert (older.read_bytes(), older.with_suffix(".old1").read_bytes()) == (b"text", saved)


@pytest.mark.slow
def test_a_new_model_is_checked_against_the_config_that_is_kept(tmp_path, tiny_model):
    write(tmp_path / "old.suite", b"3 200")
    write(tmp_path / CONFIG, b'cache.suite = "~/old.suite"')
    said = install(tmp_path, "--model", str(tiny_model()))
    assert f"set model.path in {tmp_path / CONFIG}" in said
    assert re.search("the next start would fail: the suite .*cache.suite=none --save", said)
    moe_ctl(tmp_path, "set", "cache.suite=none", "--save")
    assert "would fail" not in install(tmp_path, "--model", str(tiny_model()))


@pytest.mark.parametrize("configured", [False, True])
def test_every_shard_is_shown_to_the_unit_wherever_it_lies(tmp_path, configured):
    (folder := tmp_path / "snapshot").mkdir()
    for n in (1, 2):
        (folder / f"m-0000{n}-of-00002.gguf").symlink_to(
            write(tmp_path / f"disk{n}/blob", EMPTY_MODEL)
        )
    if configured:
        write(tmp_path / CONFIG, b'model.path = "~/snapshot"')
    install(tmp_path, *(() if configured else ("--model", "~/snapshot")))
    shown = directive(tmp_path, "BindReadOnlyPaths")
    assert {str(tmp_path / name) for name in ("snapshot", "disk1", "disk2")} <= set(shown)


@pytest.mark.parametrize(
    ("files", "arguments", "complaint"),
    [
        ({}, ["--model", "missing.gguf"], "there is no model"),
        ({"a.md": b"Some notes, and no model."}, ["--model", "~/a.md"], "GGUF"),
        ({}, ["--models", "~"], "holds all of your files"),
        ({"a\nb/m.gguf": b""}, ["--models", "a\nb"], "a unit cannot hold"),
        ({CONFIG: b"[limits]\nrma = 1"}, [], "limits.ram"),
        ({UNIT: b"[Unit]"}, [], "not from moe-ctl install"),
        ({UNIT: b"[Unit]"}, ["--uninstall"], "not from moe-ctl install"),
    ],
)
def test_a_refusal_changes_nothing(tmp_path, files, arguments, complaint):
    for name, content in files.items():
        write(tmp_path / name, content)
    done = moe_ctl(tmp_path, "install", *arguments)
    assert done.returncode and complaint in done.stderr and done.stderr.count("\n") == 1
    found = {str(p.relative_to(tmp_path)): p for p in tmp_path.rglob("*") if p.is_file()}
    assert {name: path.read_bytes() for name, path in found.items()} == files


def test_every_hop_of_a_link_is_bound_but_never_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    blob, loose = write(tmp_path / "hub/blobs/0123"), write(tmp_path / "loose.gguf")
    snapshot, link = tmp_path / "hub/snapshots/main/m.gguf", tmp_path / "models/m.gguf"
    for path, target in ((snapshot, "../../blobs/0123"), (link, snapshot)):
        path.parent.mkdir(parents=True)
        path.symlink_to(target)
    wanted = [*exposure.model_folder(link.parent), loose, Path("/usr/lib/elsewhere.gguf")]
    assert set(exposure.to_bind(wanted)) == {blob.parent, snapshot.parent, link.parent, loose}


def test_a_model_that_the_unit_would_hide_is_reported_before_the_next_start(tmp_path, tiny_model):
    def config_check():
        return json.loads(moe_ctl(tmp_path, "doctor", "--json").stdout)["checks"][1]

    install(tmp_path)
    model = write(tmp_path / "elsewhere/m.gguf", tiny_model().read_bytes())
    said = moe_ctl(tmp_path, "set", f"model.path={model}", "--save").stdout
    assert f"the unit hides {model.parent}; run moe-ctl install again" in said
    assert config_check()["remedy"] == "run moe-ctl install again"
    install(tmp_path)
    assert "hides" not in moe_ctl(tmp_path, "set", f"model.path={model}", "--save").stdout


def test_the_suite_is_handed_over_afresh_for_each_start(tmp_path, monkeypatch):
    suite, other = write(tmp_path / "suite.txt", b"0 1\r\n"), write(tmp_path / "other")
    monkeypatch.setenv("RUNTIME_DIRECTORY", str(tmp_path))
    handover.copy_suites_in(str(suite))
    assert handover.read_copied_suite(str(other)) is None
    (copy,) = tmp_path.glob("*.suite")
    copy.unlink()
    copy.symlink_to(other)
    handover.copy_suites_in(str(suite))
    suite.unlink()
    assert (handover.read_copied_suite(str(suite)), other.read_bytes()) == ("0 1\n", b"text")
    handover.copy_suites_in(str(suite))
    assert handover.read_copied_suite(str(suite)) is None


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="it needs systemd-analyze")
def test_systemd_accepts_an_installation_in_any_folder(tmp_path, monkeypatch):
    python = write(tmp_path / "o'brien ${HOME} 100%/python")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    text = unit.render(Settings(), [], True, 252)
    assert "$${HOME}" in text
    verify = ["systemd-analyze", "verify", write(tmp_path / "a.service", text.encode())]
    assert "a.service" not in subprocess.run(verify, capture_output=True, text=True).stderr


def test_directives_that_the_system_lacks_are_left_out():
    whole, bare = unit.render(Settings(), [], True, 257), unit.render(Settings(), [], False, 252)
    for lacking in ("PrivateUsers=", "ProtectHome=", "BindPaths=", "RestartSteps="):
        assert lacking in whole and lacking not in bare
    assert "SystemCallFilter=" in bare and "MemoryMax=" in bare


def test_dmem_max_is_set_for_nvidias_regions_only(tmp_path):
    (tmp_path / "cards/0000:01:00.0").mkdir(parents=True)
    assert not dmem.set_dmem_max(tmp_path, 1000, tmp_path / "cards")
    limits = write(
        tmp_path / "dmem.max", b"drm/0000:00:02.0/vram0 max\ndrm/0000:01:00.0/vram max\n"
    )
    assert dmem.set_dmem_max(tmp_path, 1000, tmp_path / "cards")
    assert limits.read_text() == "drm/0000:01:00.0/vram 1000\n"


def mode(path):
    return path.stat().st_mode & 0o777


def test_an_edited_unit_is_kept_and_its_key_stays_in_force(tmp_path):
    install(tmp_path)
    assert "old unit" not in install(tmp_path, "--models", write(tmp_path / "m/a").parent)
    key = "Environment=A=1 \\\n  MOE_SERVER_API_KEY=sesame\n"
    edited = (tmp_path / UNIT).read_text().replace("CPUWeight=50\n", f"CPUWeight=9\n{key}")
    (tmp_path / UNIT).write_text(edited)
    said = install(tmp_path)
    kept = tmp_path / f"{UNIT}.old"
    (drop_in,) = (tmp_path / f"{UNIT}.d").iterdir()
    assert str(kept) in said and str(drop_in) in said and "sesame" not in said
    assert kept.read_text() == edited
    assert drop_in.read_text().split() == ["[Service]", *key.replace("\\", "").split()]
    assert (mode(kept), mode(drop_in), mode(tmp_path / UNIT)) == (0o600, 0o600, 0o644)

    edited = (
        (tmp_path / UNIT).read_text().replace("-m moe_gateway\n", "-m moe_gateway --api-key k\n")
    )
    (tmp_path / UNIT).write_text(edited)
    assert "would ask for no key" in moe_ctl(tmp_path, "install").stderr
    assert f"{kept}1" in install(tmp_path, "--uninstall")
    assert Path(f"{kept}1").read_text() == edited


def test_the_shells_keys_reach_the_service(tmp_path):
    config = write(tmp_path / CONFIG, b'server.api_key = "a"')
    config.chmod(0o644)
    assert "only you can read it" in install(tmp_path) and mode(config) == 0o600
    shell = {
        "MOE_SERVER_API_KEY": "sesame",
        "LLAMA_ARG_API_KEY_FILE": str(write(tmp_path / "keys", b"c\n")),
        "MOE_LIMITS_RAM": "1G",
    }
    said = moe_ctl(tmp_path, "install", **shell).stdout
    assert "will not see MOE_LIMITS_RAM;" in said
    assert "sesame" not in said + (tmp_path / UNIT).read_text()
    assert load_settings(config, (), {}).server.api_key == ("a", "sesame", "c")
    config.unlink()
    assert "LLAMA_API_KEY is empty" in moe_ctl(tmp_path, "install", LLAMA_API_KEY="").stderr


@pytest.mark.parametrize("times", [1, 2])
def test_a_bound_path_keeps_its_quotes_however_often_systemd_unquotes_it(times):
    folder = Path('/home/o\'brien/"big"')
    text = unit.render(Settings(), [folder], True, 257, lambda: times == 2)
    (word,) = [line.partition("=-")[2] for line in text.splitlines() if "brien" in line]
    for _ in range(times):
        (word,) = shlex.split(word)
    assert word == str(folder)
