import json
import shutil
import socket
import subprocess
import tomllib

import pytest
import yaml
from typer.testing import CliRunner

from moe_gateway.ctl import app
from moe_gateway.ctl.connect.agents import AGENT_SETUPS
from moe_gateway.ctl.connect.command import SETUPS
from moe_gateway.ctl.connect.setup import Endpoint
from tests.support.fixtures.gateways import CONTEXT

AWKWARD = Endpoint("http://127.0.0.1:1", "k'$(x)", 'my "mödel" 🙂\\', 4096)


def connect(*arguments):
    return CliRunner().invoke(app, ["connect", *map(str, arguments)])


@pytest.mark.parametrize("client", SETUPS)
def test_it_states_the_running_gateways_address_and_context(gateway, client):
    output = connect(client, "--url", gateway.url).stdout
    assert gateway.url in output
    assert str(CONTEXT) in output
    assert "scripted" in output


def test_without_a_gateway_it_uses_the_settings_and_says_so(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = f'server.port = {closed.getsockname()[1]}\nserver.api_key = "sesame"'
        (tmp_path / "c.toml").write_text(f"{server}\nmodel.context = 4096")
        result = connect("Claude Code", "--config", tmp_path / "c.toml", "--json")
    environment = json.loads(result.stdout)["environment"]
    assert environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "4096"
    assert environment["ANTHROPIC_API_KEY"] == "sesame"
    assert "no gateway is ready" in result.stderr


def test_an_unknown_client_lists_the_known_ones():
    assert "opencode, claude" in str(connect("vim").exception)


def test_each_client_is_told_to_send_no_usage_data():
    setups = {name: setup(AWKWARD) for name, setup in SETUPS.items()}
    files = {name: "".join(setup.files.values()) for name, setup in setups.items()}
    codex = tomllib.loads(files["codex"])
    hermes = yaml.safe_load(files["hermes"])["telemetry"]["shared_metrics"]
    opted_out = {
        "opencode": json.loads(files["opencode"])["share"] == "disabled",
        "claude": "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1" in setups["claude"].launch_line(),
        "codex": codex["analytics"] == codex["feedback"] == {"enabled": False},
        "qwen": json.loads(files["qwen"])["privacy"] == {"usageStatisticsEnabled": False},
        "pi": "PI_TELEMETRY=0" in setups["pi"].launch_line(),
        "aider": "--no-analytics" in setups["aider"].command,
        "hermes": hermes == {"enabled": False, "send": False},
    }
    assert opted_out == dict.fromkeys(AGENT_SETUPS, True)


def test_awkward_names_survive_each_syntax():
    (codex,), (hermes,) = (SETUPS[name](AWKWARD).files.values() for name in ("codex", "hermes"))
    assert tomllib.loads(codex)["model"] == AWKWARD.model
    assert yaml.safe_load(hermes)["model"]["default"] == AWKWARD.model
    script = 'aider() { printf "%s|%s" "$OPENAI_API_KEY" "$2"; }\n'
    script += SETUPS["aider"](AWKWARD).launch_line()
    printed = subprocess.check_output(["bash", "-c", script], text=True)
    assert printed == f"{AWKWARD.key}|openai/{AWKWARD.model}"


def editor_files(name, endpoint=AWKWARD):
    return [yaml.safe_load(text) for text in SETUPS[name](endpoint).files.values()]


def test_editors_get_every_model_and_are_told_to_send_no_usage_data():
    to = Endpoint(AWKWARD.url, AWKWARD.key, AWKWARD.model, 4096, {"b": 8192, AWKWARD.model: 4096})
    expected = [(AWKWARD.model, 4096), ("b", 8192)]

    config, editor = editor_files("continue", to)
    *chats, completer = config["models"]
    assert [(m["model"], m["defaultCompletionOptions"]["contextLength"]) for m in chats] == expected
    assert (completer["roles"], completer["apiKey"]) == (["autocomplete"], to.key)
    assert editor == {"continue.telemetryEnabled": False}

    (zed,) = editor_files("zed", to)
    (provider,) = zed["language_models"]["openai_compatible"].values()
    assert [(m["name"], m["max_tokens"]) for m in provider["available_models"]] == expected
    assert zed["telemetry"] == {"diagnostics": False, "metrics": False}

    (group,), editor = editor_files("vscode", to)
    windows = [(m["id"], m["maxInputTokens"] + m["maxOutputTokens"]) for m in group["models"]]
    assert (windows, editor) == (expected, {"telemetry.telemetryLevel": "off"})

    assert "DO_NOT_TRACK=true" in SETUPS["open-webui"](to).launch_line()
    assert "usage reporting" in str(SETUPS["cline"](to).notes)


@pytest.mark.skipif(not shutil.which("vim"), reason="needs Vim")
def test_vim_reads_its_config(tmp_path):
    (config,) = SETUPS["llama.vim"](AWKWARD).files.values()
    script = (
        f"set encoding=utf-8\n{config}\ncall writefile([json_encode(g:llama_config)], 'out')\nq"
    )
    (tmp_path / "vimrc").write_text(script)
    subprocess.run(["vim", "-Nes", "-i", "NONE", "-u", "vimrc"], cwd=tmp_path, check=True)
    read = json.loads((tmp_path / "out").read_text())
    assert (read["model_fim"], read["api_key"]) == (AWKWARD.model, AWKWARD.key)


def test_it_finds_the_running_gateway_and_its_key(ctl, start_gateway):
    gateway = start_gateway("--api-key", "sesame", "-c", "4096").wait_until_ready()
    for choice in ((), ("--port", gateway.url.rpartition(":")[2], "-m", "Scripted")):
        printed = json.loads(ctl("connect", "Open WebUI", "--json", *choice))["environment"]
        assert printed["OPENAI_API_BASE_URL"] == f"{gateway.url}/v1"
        assert (printed["OPENAI_API_KEY"], printed["DEFAULT_MODELS"]) == ("sesame", "scripted")
    assert "choose one of 'scripted'" in ctl("connect", "zed", "-m", "other", fails=True)
    assert "401" in ctl("connect", "zed", "--api-key", "wrong", fails=True)
