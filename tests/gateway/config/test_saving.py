"""`set --save` changes what was named, and loses nothing."""

import copy
import datetime
import os
import random
import re
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from moe_engine.errors import UserError
from moe_gateway.client.control import Control
from moe_gateway.config import saving
from moe_gateway.config.saving import Save
from moe_gateway.config.settings import Settings
from moe_gateway.config.sources import load_settings
from tests.support.gateway.toml_spellings import TRAPS, Speller

NAMES = {
    "server": ["api_key", "port"],
    "model": ["alias", "context", "chat_template_kwargs"],
    "limits": ["ram", "vram"],
}
GIB = 1 << 30


@pytest.fixture
def config(home):
    path = home / ".config/moe-gateway/config.toml"
    path.parent.mkdir(parents=True)
    path.write_text('server.api_key = "sesame"\nlimits.ram = "3GiB"\n')
    return path


def any_value(rng, depth=0, old=True):
    """Old values may be dates, which no setting takes."""
    kinds = [
        lambda: "".join(rng.choices([*TRAPS, "\n", "\n[server]\n"], k=rng.randrange(5))),
        lambda: rng.choice([0, 7, 65_536, True, False, 0.5, 1e22]),
    ]
    if old:
        kinds.append(lambda: datetime.datetime(2026, 1, 2, 3, 4, 5))
    else:
        kinds.append(lambda: "".join(map(chr, rng.choices(range(0x100), k=6))))
    if depth < 3:
        names = rng.sample(["ram", "limits", "a.b", "", "é #"], rng.randrange(4))
        kinds += [lambda: {name: any_value(rng, depth + 1, old) for name in names}] * 2
        kinds.append(lambda: [any_value(rng, depth + 1, old) for _ in names])
    return rng.choice(kinds)()


def some(rng, items):
    return rng.sample(list(items), rng.randint(0, len(items)))


@pytest.mark.parametrize("seed", range(10))
def test_saving_one_key_changes_that_key_alone(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    rng = random.Random(seed)
    path = tmp_path / "config.toml"
    for _ in range(100):
        before = {
            section: {name: any_value(rng) for name in some(rng, NAMES[section])}
            for section in some(rng, NAMES)
        }
        speller = Speller(rng)
        newline = rng.choice(["\n", "\r\n"])
        text = speller.document(before).replace("\n", newline)
        assert tomllib.loads(text) == before
        encoding = rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"])
        path.write_bytes(text.encode(encoding))
        section = rng.choice(list(NAMES))
        name = rng.choice(NAMES[section])
        expected = copy.deepcopy(before)
        expected.setdefault(section, {})[name] = value = any_value(rng, old=False)

        Save(path, {f"{section}.{name}": value}).write()

        after = path.read_bytes().decode(encoding)
        assert after.encode(encoding) == path.read_bytes()
        assert tomllib.loads(after) == expected, text
        if "\r\n" in text:
            assert not re.search(r"(?<!\r)\n", after)
        if not isinstance(before.get(section, {}).get(name), list | dict):  # those can hold some
            assert all(comment in after for comment in speller.comments), text


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("[limits]\n  ram='1G' # a\n", '[limits]\n  ram="2G" # a\n'),
        ("limits.vram = 0 # a\nx.y = 1", 'limits.vram = 0 # a\nlimits.ram = "2G"\nx.y = 1'),
        ("limits = { vram = 0 }", 'limits = { vram = 0, ram = "2G" }'),
        ('"limits.ram" = "1G"', '"limits.ram" = "2G"'),
        ("[limits]\r# a\r", '[limits]\rram = "2G"\r# a\r'),
        ("[limits]\nram\xa0=\xa00\xa0# a", '[limits]\nram\xa0=\xa0"2G"\xa0# a'),
        ("[limits.ram] # a\nb = 1 # c\n", '# a\n# c\n\n[limits]\nram = "2G"\n'),
    ],
)
def test_the_rest_of_the_text_stays(tmp_path, before, after):
    (path := tmp_path / "c.toml").write_bytes(before.encode())
    Save(path, {"limits.ram": "2G"}).write()
    assert path.read_bytes().decode() == after


def test_dotted_keys_survive_a_saved_table(ctl, config):
    config.write_text('model.alias = "q"\n' + config.read_text())
    ctl("set", 'model.chat_template_kwargs={"a": {"b": 1}}', "--save")
    settings = load_settings()
    assert (settings.server.api_key, settings.limits.ram) == (("sesame",), 3 * GIB)
    assert settings.model.chat_template_kwargs == {"a": {"b": 1}}


@pytest.mark.parametrize("text", ["[[limits]]\nram = 1", "limits = 3", "[limits"])
def test_a_file_that_cannot_take_the_key_stays(ctl, config, text):
    config.write_text(text)
    assert "[limits]" in ctl("set", "limits.ram=2G", "--save", fails=True)
    assert config.read_text() == text


def test_an_edit_that_reads_back_wrongly_is_not_written(ctl, config, monkeypatch):
    before = config.read_text()
    monkeypatch.setattr(saving, "with_value", lambda *_: 'limits.ram = "2G"')
    assert "without harm" in ctl("set", "limits.ram=2G", "--save", fails=True)
    assert config.read_text() == before


def test_saves_at_the_same_time_all_count(config):
    saves = [Save(config, {f"model.key{number}": number}) for number in range(24)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(Save.write, saves))
    assert len(tomllib.loads(config.read_text())["model"]) == 24
    assert list(config.parent.iterdir()) == [config]


def test_an_editors_write_during_the_save_is_kept(config, monkeypatch):
    edits = ["server.port = 1\n"]

    def edit(_):
        while edits:
            config.write_text(config.read_text() + edits.pop())

    monkeypatch.setattr(os, "fsync", edit)
    Save(config, {"limits.ram": "2G"}).write()
    assert (load_settings().server.port, load_settings().limits.ram) == (1, 2 * GIB)


@pytest.fixture
def while_waiting(config, monkeypatch):
    """Stands in for a gateway, which calls the given function before it answers a change."""

    def answer_after(action, ram_before=3 * GIB):
        settings = Settings().shown()
        described = {"config_file": str(config), "overridden": {}, "settings": settings}
        described["model_file"] = settings["model.path"]
        changed = {"cache.experts_ram": {"from": ram_before, "to": GIB}}

        def ask(_, method, route, body=None, seconds=None):
            if not body.get("preview"):
                action()
            return described | {"changed": changed, "restart": [], "notes": []}

        monkeypatch.setattr(Control, "describe", lambda _: described)
        monkeypatch.setattr(Control, "ask", ask)

    return answer_after


def test_what_is_saved_while_the_engine_is_busy_stays(ctl, config, while_waiting):
    while_waiting(lambda: Save(config, {"server.api_key": "new"}).write())
    assert "saved in" in ctl("set", "cache.experts_ram=1G", "--save")
    assert (load_settings().server.api_key, load_settings().cache.experts_ram) == (("new",), GIB)


def test_of_two_values_for_one_key_the_later_stays(ctl, config, while_waiting):
    while_waiting(lambda: Save(config, {"cache.experts_ram": "2G"}).write())
    said = ctl("set", "cache.experts_ram=1G", "--save", fails=True)
    assert "has applied the change" in said and "someone changed cache.experts_ram" in said
    assert load_settings().cache.experts_ram == 2 * GIB

    while_waiting(lambda: Save(config, {"cache.experts_ram": "5G"}).write(), ram_before=5 * GIB)
    ctl("set", "cache.experts_ram=1G", "--save")  # the gateway had applied the other one first
    assert load_settings().cache.experts_ram == GIB


def test_a_config_that_has_gone_does_not_come_back_without_its_key(ctl, config, while_waiting):
    while_waiting(config.unlink)
    assert "cannot be read" in ctl("set", "cache.experts_ram=1G", "--save", fails=True)
    assert not config.exists()


def interrupt(*_):
    raise KeyboardInterrupt


def test_ctrl_c_says_what_has_happened(ctl, config, while_waiting, monkeypatch):
    before = config.read_text()
    while_waiting(interrupt)
    said = ctl("set", "cache.experts_ram=1G", "--save", fails=True)
    assert "may still apply the change" in said and "nothing is saved" in said
    assert config.read_text() == before

    while_waiting(lambda: None)
    monkeypatch.setattr("moe_gateway.ctl.plan.next_start.check_start", interrupt)
    said = ctl("set", "cache.experts_ram=1G", "--save", fails=True)
    assert "has applied the change, and it is saved" in said


@pytest.mark.parametrize(
    ("text", "setting", "mode"),
    [
        ("", "limits.ram=2G", 0o644),
        ("", "server.api_key=k", 0o600),
        ("", "engine.api_key=k", 0o600),
        ('server.api_key = "k"', "limits.ram=2G", 0o600),
    ],
)
def test_a_file_with_a_key_becomes_private(ctl, config, text, setting, mode):
    config.write_text(text)
    config.chmod(0o644)
    ctl("set", setting, "--save")
    assert config.stat().st_mode & 0o777 == mode


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write another user's files")
def test_root_leaves_files_to_their_owner(config):
    for path in (config, config.parent):
        os.chown(path, 1234, 5678)
    new = config.parent / "new/config.toml"
    for path in (config, new):
        Save(path, {"limits.ram": "2G"}).write()
    owners = {(path.stat().st_uid, path.stat().st_gid) for path in (config, new, new.parent)}
    assert owners == {(1234, 5678)}


def test_a_full_disk_leaves_the_file(config, monkeypatch):
    def no_space(_):
        raise OSError(28, "No space left on device")

    before = config.read_text()
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(UserError, match=r"No space.*nothing is saved"):
        Save(config, {"limits.ram": "2G"}).write()
    assert config.read_text() == before and list(config.parent.iterdir()) == [config]
