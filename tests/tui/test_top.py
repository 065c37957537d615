"""moe-top under Textual's pilot. `UPDATE_SCREENS=1` rewrites the stored screens."""

import asyncio
import contextlib
import functools
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

from moe_engine.errors import UserError
from moe_gateway.client.report import report
from moe_tui import app as dashboard
from moe_tui import panels
from tests.support.fixtures.watched_gateways import running
from tests.support.gateway import snapshots
from tests.support.gateway.harness import clean_environment, control_of
from tests.support.gateway.stores import write

SCREENS = Path(__file__).with_name("screens")
TRICKY = "[red]x[/]\x1b[2J\x9b\u202e[/oops]"
TRICKY_SHOWN = r"[red]x[/]\x1b[2J\x9b\u202e[/oops]"


@pytest.fixture(autouse=True)
def _quick_and_coloured(monkeypatch):
    monkeypatch.setattr(dashboard, "REFRESH_SECONDS", 0.2)
    monkeypatch.delenv("NO_COLOR", raising=False)


def asynchronous(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


class Recorded:
    def __init__(self, status):
        self.answers = {"/status": status, "/sessions": {"sessions": snapshots.sessions()}}

    def ask(self, _method, route, *_):
        if route not in self.answers:
            raise UserError(TRICKY)
        return self.answers[route]


def screen(pilot):
    strips = pilot.app.screen._compositor.render_strips()
    return "".join(f"{strip.text.rstrip()}\n" for strip in strips)


async def showing(pilot, pattern):
    for _ in range(600):
        await pilot.pause(0.05)
        if re.search(pattern, text := screen(pilot)):
            return text
    pytest.fail(f"{pattern} never showed in\n{text}")


@contextlib.asynccontextmanager
async def top(control, size=(80, 24)):
    async with dashboard.Top(control).run_test(size=size, notifications=True) as pilot:
        await showing(pilot, r"sessions: \d")
        yield pilot


@pytest.mark.parametrize("name", ["80x24", "100x32", "180x50", "120x44-plain"])
@asynchronous
async def test_screens(name, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1" * name.endswith("plain"))
    async with top(
        Recorded(snapshots.laptop()), tuple(map(int, re.findall(r"\d+", name)))
    ) as pilot:
        await pilot.pause()
        if os.environ.get("UPDATE_SCREENS"):
            (SCREENS / f"{name}.txt").write_text(await showing(pilot, "aaaaaaaa  claude"))
        await showing(pilot, re.escape((SCREENS / f"{name}.txt").read_text()))


@asynchronous
async def test_sorting_keeps_the_cursor_on_its_session():
    async with top(Recorded(snapshots.laptop()), (100, 32)) as pilot:
        await pilot.press("down", "s")
        await showing(pilot, r"tokens▼.*\n.*aider.*\n.*claude.*\n.*codex.*\n.*opencode")
        await pilot.press("slash")
        await showing(pilot, r"tokens▲.*\n.*opencode.*\n.*codex.*\n.*claude.*\n.*aider")
        await pilot.press("slash", "c")
        await showing(pilot, r"id +bbbbbbbbbbbb")
        await pilot.press("y")
        await showing(pilot, re.escape(TRICKY_SHOWN))  # a refusal, as text


@asynchronous
async def test_help_map_and_report_open_and_close_at_any_size():
    async with top(Recorded(snapshots.laptop())) as pilot:
        for key, words in {
            "?": "Reverse the order",
            "m": r"38 ▀{70}",
            "i": "Qwen3.6.*qwen35moe",
        }.items():
            await pilot.press(key)
            await showing(pilot, words)
            await pilot.press("escape")
        for size in ((3, 2), (20, 50), (400, 120), (80, 24)):
            await pilot.resize_terminal(*size)
        await showing(pilot, "raise limits.ram")


@asynchronous
async def test_while_the_engine_loads_nothing_shows_as_zero():
    status = snapshots.laptop() | dict.fromkeys(
        ("engine", "recent", "expert_map", "bottleneck", "device")
    )
    status |= {"state": "loading", "loading": {"stage": "reading weights", "fraction": 0.4}}
    status["sensors"] = dict.fromkeys(status["sensors"])
    async with top(Recorded(status), (120, 44)) as pilot:
        await pilot.press("m", "r")
        text = await showing(pilot, "no caches")
    assert "loading: reading weights, 40%" in text and "CPU n/a" in text and "°C" not in text


@asynchronous
async def test_a_clients_text_stays_text(real):
    real.ask("/v1/completions", max_tokens=1)
    real.ask(
        "/v1/responses",
        max_output_tokens=16,
        prompt_cache_key=TRICKY,
        headers={"user-agent": "[b]c[i]"},
    )
    async with top(real.control, (140, 30)) as pilot:
        await showing(pilot, re.escape("[b]c[i]") + " +" + re.escape(TRICKY_SHOWN[:16]))
        for key in ("enter", "c"):
            await pilot.press(key)
            await showing(pilot, re.escape(TRICKY_SHOWN))
            await pilot.press("escape")
    command, environment = (
        [sys.executable, "-m", "moe_tui", "--once"],
        clean_environment(real.folder),
    )
    printed = subprocess.check_output(command, env=environment, text=True)
    assert TRICKY_SHOWN in printed and "Hits" in printed and printed.replace("\n", "").isprintable()


@asynchronous
async def test_the_inspector_shows_the_end_of_the_output_as_it_is_written(scripted):
    scripted.will_say("line\n" * 40 + f"<tool_call>{TRICKY}", then="hang", pause=0.005)
    with scripted.open_stream("/v1/chat/completions") as reply:
        async with top(scripted.control) as pilot:
            await pilot.press("enter")
            text = await showing(pilot, "<tool_call>" + re.escape(TRICKY_SHOWN))
            assert "output of request 1, decoding" in text and "Last miss" in text
            reply.close()
            await showing(pilot, "cancelled: the client left")
            await pilot.press("escape")
            await showing(pilot, "sessions: 1 .*\n.*session +client")


def test_the_last_rate_is_never_above_the_peak():
    status = snapshots.laptop()
    status["activity"]["decode_speed"] = {"now": None, "last": 900, "history": [0, 20]}
    assert "peak 900" in panels.speed("decode", status, 40, 3)[0].plain


@asynchronous
async def test_cancelling_a_session(real):
    async with top(real.control) as pilot:
        with real.open_stream("/v1/completions", ignore_eos=True) as reply:
            await showing(pilot, r"decoding +[\d,]+ tokens out(.|\n)*python-ht… +decoding")
            await pilot.press("pageup", "c")
            await showing(pilot, "state +decoding")
            await pilot.press("y")
            await showing(pilot, "Requests cancelled: 1")
            assert "was cancelled" in reply.read().decode()


@asynchronous
async def test_resizing_a_cache(real):
    async with top(real.control) as pilot:
        await pilot.press("r")
        await showing(pilot, "cache.experts_ram +auto")
        await pilot.press(*"big", "enter")
        await showing(pilot, r"big(.|\n)*such as 8GiB")
        await pilot.press("ctrl+u", *"20 mib", "enter")
        await showing(pilot, "cache.experts_ram is now 20 mib")
    assert 0 < real.control.ask("GET", "/status")["engine"]["ram_use"]["experts"] <= 20 << 20
    real.control.ask("POST", "/settings", {"set": {"cache.experts_ram": "auto"}})


@pytest.mark.slow
@asynchronous
async def test_the_library_lists_switches_and_unloads(talker, tmp_path):
    models = tmp_path / ".local/share/moe-gateway/models"
    write(models / "[b]bad\x1b.gguf", b"<html>")
    write(models / "second.gguf", talker.read_bytes())
    with running(tmp_path, "--model", talker) as gateway:
        async with top(gateway.control) as pilot:
            await pilot.press("l")
            await showing(
                pilot, r"talker .* default, loaded.*\n.*\[b\]bad\\x1b .* cannot be served"
            )
            await pilot.press("down", "enter")
            await showing(pilot, r"download\W+the\W+model")
            await pilot.press("down", "enter")
            await showing(pilot, r"\A second +ready(.|\n)*second is loaded")
            assert gateway.ask("/v1/completions")["model"] == "second"
            await pilot.press("l", "u")
            await showing(pilot, r"\A second +asleep")


@asynchronous
async def test_it_outlives_the_gateway_and_flags_an_approximate_one(tiny_model, tmp_path):
    control = control_of(tmp_path)
    async with dashboard.Top(control).run_test() as pilot:
        for kv_type, flagged in {"q8_0": False, "tq3": True}.items():
            flags = ("--model", tiny_model(), "--device", "cpu", f"--set=model.kv_type={kv_type}")
            assert "tok/s" not in await showing(pilot, "Waiting for the gateway")
            await pilot.press("c", "enter", "s", "m", "i")
            with running(tmp_path, *flags, scripted=False):
                await showing(pilot, "ready  approximate  cpu" if flagged else "ready  cpu")
                lines = "\n".join(report(control.ask("GET", "/status")))
                assert (f"approximate: the KV cache is {kv_type}" in lines) == flagged


@pytest.mark.parametrize("no_color", ["1", ""])
def test_in_a_terminal_it_honours_no_color(real, no_color):
    ours, theirs = pty.openpty()
    environment = clean_environment(real.folder) | {"TERM": "xterm-256color", "NO_COLOR": no_color}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([sys.executable, "-m", "moe_tui"], env=environment, **streams) as process:
        os.close(theirs)
        written = b""
        while b"expert hits" not in written:
            written += os.read(ours, 1 << 16)
        os.write(ours, b"q")
        with contextlib.suppress(OSError):  # how a terminal ends
            while os.read(ours, 1 << 16):
                pass
    os.close(ours)
    coloured = re.search(rb"\x1b\[(\d+;)*([349][0-8]|10[0-7])(;\d+)*m", written)
    assert process.returncode == 0 and bool(coloured) != bool(no_color)
