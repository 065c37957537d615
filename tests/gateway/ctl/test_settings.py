"""`moe-ctl get`, `set` and `reload`, against the real engine."""

import json

import psutil
import pytest

from moe_engine.experts.suite import Entry, format_suite
from moe_gateway.ctl.doctor.checkup import check_all
from tests.support.gateway.harness import control_of, eventually, frames

MIB = 1 << 20
CONFIG = """\
# My laptop.
[limits]
ram = "3GiB"  # the browser needs the rest

[model]
context = 4096
"""


@pytest.fixture
def config(tmp_path):
    path = tmp_path / ".config/moe-gateway/config.toml"
    path.parent.mkdir(parents=True)
    path.write_text(CONFIG)
    return path


def config_check():
    return next(found for found in check_all(None, None) if found.check == "config")


def engine_of(gateway):
    return gateway.http.get("/status").json()["engine"]


def test_memory_is_returned_under_a_streaming_reply(tiny_model, start, ctl, config):
    gateway = start("--model", tiny_model())
    eventually(lambda: not engine_of(gateway)["warming"])
    worker = psutil.Process(gateway.http.get("/status").json()["worker_pid"])
    control = control_of(gateway.folder)
    greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "prompt": [1, 2, 3]}
    with gateway.open_stream("/v1/completions", max_tokens=4000, **greedy) as response:
        events = frames(response.iter_lines())
        tokens = next(events)["choices"][0]["token_ids"]
        rss, held = worker.memory_info().rss, engine_of(gateway)["ram_use"]["experts"]
        change = {"set": {"cache.experts_ram": "1MiB", "engine.threads": 2}}
        control.ask("POST", "/settings", change)  # the reply could end before moe-ctl starts
        after = engine_of(gateway)
        assert after["running"] == 1
        assert rss - worker.memory_info().rss > (held - after["ram_use"]["experts"]) / 2 > MIB
        while len(tokens) < after["decode_steps"] + 20:
            tokens += next(events)["choices"][0]["token_ids"]
    assert ctl("set", "cache.experts_ram=auto") == "cache.experts_ram: 1MiB -> auto\n"
    again = gateway.ask("/v1/completions", max_tokens=len(tokens), **greedy)
    assert again["choices"][0]["token_ids"] == tokens
    assert engine_of(gateway)["ram_use"]["experts"] == held


def test_set_and_reload(tiny_model, start, ctl, config):
    gateway = start("--model", tiny_model(), "--api-key", "sesame", "--set", "engine.threads=1")
    gateway.http.headers["x-api-key"] = "sesame"
    assert "sesame" not in ctl("get") + ctl("get", "--json")
    before = ctl("get")
    assert "limits.ram = 3GiB" in before

    assert "model.context needs a restart" in ctl(
        "set", "limits.ram=2G", "model.context=99", fails=True
    )
    assert "trunk" in ctl("set", "cache.prompts_ram=0", "limits.ram=64M", fails=True)
    assert "this machine has" in ctl("set", "limits.ram=900T", fails=True)
    assert "cannot be read" in ctl("set", "cache.suite=absent.txt", "--save", fails=True)
    assert config.read_text() == CONFIG
    config.write_text(CONFIG.replace("3GiB", "2GiB") + "[cache\n")
    assert "not valid TOML" in ctl("reload", fails=True)
    assert ctl("get") == before
    assert engine_of(gateway)["ram_limit"] == 3072 * MIB

    config.write_text(CONFIG.replace("3GiB", "2GiB"))
    changed = json.loads(ctl("reload", "--json"))["changed"]
    assert changed == {"limits.ram": {"from": 3072 * MIB, "to": 2048 * MIB}}
    said = ctl("set", "limits.ram=2500 MiB", "engine.threads=2", "--save")
    assert "--set overrides engine.threads" in said
    assert config.read_text() == CONFIG.replace("3GiB", "2500 MiB") + "\n[engine]\nthreads = 2\n"
    assert "needs a restart" in ctl("set", "model.context=2048", "--save")
    assert ctl("get", "model.context") == "4096\n"

    psutil.Process(gateway.http.get("/status").json()["worker_pid"]).kill()
    eventually(lambda: "restarting" in gateway.log)
    assert eventually(lambda: engine_of(gateway))["ram_limit"] == 2500 * MIB


def test_the_cgroup_is_never_below_the_gateways_limit(tiny_model, start, ctl, config, monkeypatch):
    gateway, moves = start("--model", tiny_model()), [(3072, 3072)]

    def set_memory_max(pid, nbytes):
        assert pid == gateway.process.pid
        moves.append((nbytes // MIB, engine_of(gateway)["ram_limit"] // MIB))
        return True

    monkeypatch.setattr("moe_gateway.systemd.manager.set_memory_max", set_memory_max)
    monkeypatch.setattr("moe_engine.host.machine.cgroup_ram_limit", lambda _: moves[-1][0] * MIB)
    assert "MemoryMax follows" in ctl("set", "limits.ram=1G")
    ctl("set", "limits.ram=2G")
    ctl("set", "limits.ram=3G", "cache.experts_ram=4G", fails=True)
    assert moves[1:] == [(1024, 1024), (2048, 1024), (2048, 2048), (3072, 2048), (2048, 2048)]

    monkeypatch.setattr("moe_gateway.systemd.unit.auto_ram", lambda: 1 << 50)
    ctl("set", "limits.ram=auto")
    assert moves[6] == (1 << 30, 2048) and moves[7][0] == 1 << 30


def test_without_a_gateway_only_the_config_changes(ctl, config, tmp_path):
    real = tmp_path / "dotfiles.toml"
    real.write_bytes(b"\xef\xbb\xbf" + CONFIG.replace("\n", "\r\n").encode())
    config.unlink()
    config.symlink_to(real)
    assert "start moe-gateway" in ctl("set", "limits.ram=2G", fails=True)
    assert "did you mean limits.ram?" in ctl("set", "limit.ram=2G", "--save", fails=True)
    assert "did you mean cache.suite?" in ctl("get", "cache.suit", fails=True)
    kwargs = 'model.chat_template_kwargs={"a": "\\"x\\"\\n[y]"}'
    ctl("set", "limits.ram=2G", "cache.suite=é b.txt", "server.api_key=a,b", kwargs, "--save")
    ctl("set", "engine.idle_timeout=10min", "--save")
    assert b'idle_timeout = "10min"' in real.read_bytes()
    assert config.is_symlink()
    assert b'ram = "2G"  # the browser needs the rest\r\n' in real.read_bytes()
    settings = json.loads(ctl("get", "--json"))["settings"]
    assert settings["cache.suite"] == str(tmp_path / "é b.txt")
    assert settings["model.chat_template_kwargs"] == {"a": '"x"\n[y]'}
    assert len(settings["server.api_key"]) == 2


def test_a_reload_takes_back_a_cap_above_the_limit(tiny_model, start, ctl, config):
    config.write_text(CONFIG + '[cache]\nexperts_ram = "8GiB"\n')
    start("--model", tiny_model())
    ctl("set", "cache.experts_ram=100MiB")
    assert ctl("reload") == "cache.experts_ram: 100MiB -> 8GiB\n"
    config.write_text(CONFIG + '[cache]\nexperts_ram = "9GiB"\n')
    assert "cache.experts_ram 9,216 MiB" in ctl("reload", fails=True)


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("limits.ram=100MiB", "allows 100 MiB"),
        ("cache.suite=absent.txt", "cannot be read"),
        ("cache.suite=other.txt", "recorded on this model"),
        ("model.path=./absent.gguf", "does not exist"),
        ("model.experts_used=9", "experts_used is 9"),
    ],
)
def test_what_would_stop_the_next_start_is_told(tiny_model, ctl, config, home, setting, complaint):
    (home / "other.txt").write_text(format_suite([Entry(39, 110, 1, 1)]))
    assert "would fail" not in ctl("set", f"model.path={tiny_model()}", "--save")
    assert complaint in ctl("set", setting, "--save").partition("the next start would fail")[2]
    assert complaint in ctl("plan", fails=True)
    assert complaint in str(found := config_check()) and found.verdict == "fail"


def test_the_next_start_is_judged_by_the_gateways_file_and_flags(
    tiny_model, start, ctl, config, home
):
    (own := home / "own.toml").write_text('model.path = "absent.gguf"\n')
    config.write_text("[broken")
    (home / "m.gguf").symlink_to(tiny_model())
    start(
        "--config", own, "--model", home / "m.gguf", "--api-key", "k", "--set", "limits.vram=auto"
    )
    assert (config_check().verdict, config_check().detail) == ("ok", str(own))
    assert "would fail" not in ctl("set", "model.alias=x", "--save")
    assert "allows 100 MiB" in ctl("set", "model.alias=y", "limits.ram=100MiB", "--save")
    assert config_check().verdict == "fail"


def test_a_suite_is_cleared_by_the_word_shown_and_a_null_is_named(ctl, config):
    ctl("set", "cache.suite=s.txt", "--save")
    ctl("set", "cache.suite=none", "--save")
    assert ctl("get", "cache.suite") == "\n"
    assert "holds a null" in ctl(
        "set", 'model.chat_template_kwargs={"a": null}', "--save", fails=True
    )
