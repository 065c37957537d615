import codecs
import re
import sys
import tomllib
from pathlib import Path

import pytest

from moe_engine.errors import UserError
from moe_engine.protocol import EngineSettings
from moe_gateway import cli, ctl
from moe_gateway.config import folders
from moe_gateway.config.assignment import parse_assignment
from moe_gateway.config.settings import KEYS, Settings
from moe_gateway.config.sizes import parse_size
from moe_gateway.config.sources import load_settings
from moe_tui import cli as top
from tests.support.paths import ROOT

GIB = 1 << 30
TEXT = '[limits]\nram = "8GiB"  # é\n[model]\npath = "~/mödels/a b.gguf"\ncontext = 4096\n'


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)


def load(*assignments, file=None, environment=None):
    return load_settings(file, map(parse_assignment, assignments), environment or {})


@pytest.mark.parametrize(
    ("text", "size"),
    [("8GiB", 8 * GIB), ("8g", 8 * GIB), (" 512 MiB ", GIB // 2), ("1.5 GB", 1_500_000_000)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_flags_beat_the_environment_which_beats_the_file():
    folders.config_file().parent.mkdir(parents=True)
    folders.config_file().write_text(TEXT)
    environment = {"MOE_LIMITS_RAM": "6G", "MOE_MODEL_CONTEXT": "2048", "MOE_SERVER_PORT": ""}
    settings = load("model.context=1024", environment=environment)
    assert settings.model.path.endswith("a b.gguf")
    assert (settings.limits.ram, settings.model.context) == (6 * GIB, 1024)
    assert load("limits.ram=Auto").limits.ram is None


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.replace("\n", " \r\n").encode(),
        TEXT.encode("utf-16"),
        TEXT.replace(" = ", "\xa0=\xa0").encode(),
    ],
)
def test_files_as_people_save_them(data, tmp_path):
    (tmp_path / "c.toml").write_bytes(data)
    settings = load(file=Path("~/c.toml"))
    assert (settings.limits.ram, settings.model.path) == (8 * GIB, f"{tmp_path}/mödels/a b.gguf")


def test_a_relative_path_starts_at_the_config_file(tmp_path):
    (tmp_path / "c.toml").write_text('model.path = "models/a.gguf"')
    assert load(file=tmp_path / "c.toml").model.path == f"{tmp_path}/models/a.gguf"


def test_every_engine_setting_can_be_reached():
    settings = load(
        *("limits.ram=6G", "limits.vram=4G", "cache.experts_ram=2G", "cache.experts_vram=0"),
        *("model.context=512", "model.kv_type=F16", "engine.device=cpu", "engine.threads=3"),
        *("engine.upload_share=0.25", "engine.bus_limit=3GB/s", "engine.multiprocessor_limit=16"),
        *("cache.prompts_ram=1G", "cache.prompts_disk=0"),
        *("model.experts_used=2", "engine.read_threads=3", "engine.sandbox=false"),
        *("model.experts_required=1", "engine.draft_tokens=2", "engine.storage=kvikio"),
        *("engine.url=box:8000", "engine.prefetch_limit=0.5"),
    )
    engine, defaults = settings.for_engine("m", 7, [(0, 1)]), EngineSettings(model_path="")
    unset = [f for f in engine.__struct_fields__ if getattr(engine, f) == getattr(defaults, f)]
    assert unset == ["model_stamps", "projector_path"]  # those come from the model's files
    assert (engine.ram_limit, engine.vram_limit) == (6 * GIB, 4 * GIB)
    assert (engine.experts_ram, engine.experts_vram, engine.bus_limit) == (2 * GIB, 0, 3e9)


@pytest.mark.parametrize(
    ("assignment", "complaint"),
    [
        ("limit.ramm=1G", "did you mean limits.ram"),
        ("server.threads=2", "did you mean engine.threads"),
        ("cache.thraeds=2", "did you mean engine.threads"),
        ("limits.ram=8", "add a unit"),
        ("limits.ram=lots", "such as 8GiB"),
        ("limits.ram=-1G", "such as 8GiB"),
        ("server.port=99999", "server.port cannot be '99999'"),
        ("engine.device=tpu", "'auto', 'cpu' or 'cuda'"),
        ("engine.upload_share=nan", "engine.upload_share"),
        ("model.chat_template_kwargs={", "model.chat_template_kwargs"),
        ("limits.ram", "KEY=VALUE"),
    ],
)
def test_bad_settings_name_the_remedy(assignment, complaint):
    with pytest.raises(UserError, match=re.escape(complaint)):
        load(assignment)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[limits]\nram = 8GiB", "line 2"),
        ("port = 1", "did you mean server.port"),
        ("[model]\ncontext = true", "model.context"),
        ("[server]\napi_key = [123456]", "cannot be that value"),
    ],
)
def test_bad_files_name_the_remedy(text, complaint, tmp_path):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(UserError, match=f"c.toml.*{complaint}"):
        load(file=tmp_path / "c.toml")


def test_a_misspelt_variable_is_pointed_out(caplog):
    load(environment={"MOE_LIMIT_RAM": "1G", "MOE_GPU_CACHE_MIB": "1"})
    assert len(caplog.messages) == 1
    assert "MOE_LIMITS_RAM" in caplog.messages[0]


def test_the_manual_lists_every_setting_with_its_default(tmp_path):
    manual = (ROOT / "docs/configuration.md").read_text()
    defaults = dict(re.findall(r"^\| `(\w+\.\w+)` \| (?:`(.*?)`|none) \|", manual, re.MULTILINE))
    assert sorted(defaults) == sorted(KEYS)
    assert load(*(f"{key}={value}" for key, value in defaults.items())) == Settings()
    (tmp_path / "c.toml").write_text(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])
    assert load(file=tmp_path / "c.toml") != Settings()


@pytest.mark.parametrize(
    ("command", "main"),
    [("moe-gateway", cli.main), ("moe-ctl", ctl.main), ("moe-top", top.main)],
)
def test_each_command_prints_the_projects_version(command, main, monkeypatch, capsys):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setattr(sys, "argv", [command, "--version"])
    with pytest.raises(SystemExit) as ended:
        main()
    assert not ended.value.code
    assert capsys.readouterr().out == f"{command} {project['version']}\n"
