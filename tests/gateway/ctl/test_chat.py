"""`moe-ctl chat`, through pipes and in a terminal, and the shell's completion."""

import io
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from moe_gateway.ctl.chat.screen import Screen
from tests.support.gateway.harness import THOUGHT, clean_environment, eventually

CTL = [sys.executable, "-c", "from moe_gateway.ctl import main; main()"]


@pytest.fixture
def chat(ctl, gateway, monkeypatch):
    monkeypatch.setenv("HOME", str(gateway.folder))

    def run(*arguments, piped=b"", fails=False):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        return ctl("chat", *arguments, fails=fails)

    return run


def test_a_prompt_comes_from_the_arguments_and_a_pipe(chat, ctl, gateway):
    assert chat("Sum", "up:", "-s", "Be brief.", piped="Grüße\r\n".encode("utf-16")) == "Hello!\n"
    assert "Be brief." in gateway.prompt and "Sum up:\n\nGrüße" in gateway.prompt
    chat("--no-think", "-m", "scripted", piped=b"Hi")
    assert gateway.prompt.endswith("</think>\n\n")
    assert "moe-ctl" in ctl("requests").splitlines()[-1].split()


def test_the_help_describes_each_command_in_full(ctl):
    listing = " ".join(ctl("-h").partition("Commands:")[2].split())
    assert "without loading the model." in listing and "..." not in listing


def test_failures_are_one_line(chat, gateway):
    assert "the prompt is empty" in chat(fails=True)
    assert "not UTF-8" in chat(piped=b"\x89PNG", fails=True)
    assert "choose one of 'scripted'" in chat("Hi", "-m", "gpt", fails=True)
    gateway.will_say(f"{THOUGHT}Hel", then="error")
    assert "the disk failed" in chat("Hi", fails=True)


def test_the_models_text_cannot_act_on_a_terminal(chat, gateway):
    gateway.will_say(f"{THOUGHT}a\x1b]52;c;eA==\x07\x9b2J\rb\x08\u202e\tc\u2028👩‍💻\r\nd")
    assert chat("Hi") == "a\\x1b]52;c;eA==\\x07\\x9b2J\\rb\\x08\\u202e\tc\u2028👩‍💻\r\nd\n"


def test_a_line_end_may_be_split_between_pieces(capsys):
    screen = Screen()
    for piece in ("a\r", "", "\nb\r", "c"):
        screen.answer(piece)
    screen.end()
    assert capsys.readouterr().out == "a\r\nb\\rc\n"


class Terminal:
    def __init__(self, home):
        self.fd, theirs = pty.openpty()
        self.process = subprocess.Popen(
            [*CTL, "chat"],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=clean_environment(home) | {"TERM": "xterm"},
        )
        os.close(theirs)
        self.unread = b""

    def expect(self, text):
        def shown():
            if select.select([self.fd], [], [], 0)[0]:
                self.unread += os.read(self.fd, 1 << 16)
            return text.encode() in self.unread

        eventually(shown)
        self.unread = self.unread.partition(text.encode())[2]

    def say(self, keys, answer):
        self.expect(">>> ")
        os.write(self.fd, keys.encode())
        self.expect(answer)


@pytest.mark.slow
def test_a_conversation_in_a_terminal(gateway):
    terminal = Terminal(gateway.folder)
    try:
        terminal.say("first\r", "Hello!")
        gateway.will_say(f"{THOUGHT}Endless", then="hang")
        terminal.say('"""second\rthird"""\r', "Endless")
        terminal.process.send_signal(signal.SIGINT)
        eventually(lambda: gateway.commands("Cancel"))

        gateway.will_say(f"{THOUGHT}Done.")
        terminal.say("fourth\r", "Done.")
        places = map(
            gateway.prompt.index, ["first", "Hello!", "second\nthird", "Endless", "fourth"]
        )
        assert (places := list(places)) == sorted(places)

        terminal.say("/model other\r", "there is no model")
        terminal.say("/clear\r", "new conversation")
        terminal.say("\x1b[A\x1b[A\x1b[A\r", "Done.")
        assert "fourth" in gateway.prompt and "first" not in gateway.prompt
        terminal.say("\x04", "\n")
        assert terminal.process.wait(30) == 0
    finally:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.fd)


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("cha", "chat"),
        ("connect ze", "zed"),
        ("chat -m scr", "scripted"),
        ("chat --sy", "--system"),
    ],
)
def test_the_shell_completes(ctl, gateway, monkeypatch, line, offered):
    monkeypatch.setenv("HOME", str(gateway.folder))
    monkeypatch.setenv("_MOE_CTL_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"moe-ctl {line}")
    monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
    assert ctl().split() == [offered]


@pytest.mark.parametrize("command", [(), ("chat",), ("suite", "record")])
def test_h_is_short_for_help(ctl, command):
    assert ctl(*command, "-h") == ctl(*command, "--help")
