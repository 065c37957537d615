"""Runs the gateway as a process, usually over the scripted worker, and watches both its sides."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx

from moe_gateway.client.control import Control

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
HELLO = [{"role": "user", "content": "Hi"}]
THOUGHT = "Hmm.\n</think>\n\n"  # as the text model ends its reasoning
BODIES = {
    CHAT: {"messages": HELLO},
    MESSAGES: {"messages": HELLO, "max_tokens": 1000, "thinking": {"type": "adaptive"}},
    RESPONSES: {"input": HELLO},
    "/v1/completions": {"prompt": "Hi"},
    "/completion": {"prompt": "Hi"},
}
WRITE_SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}},
    "required": ["path"],
}


def xml_call(name, **arguments):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def clean_environment(home):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("MOE_", "XDG_", "LLAMA_"))}
    return kept | {"HOME": str(home)}


def control_of(home):
    """The client of the gateway that runs with this home folder."""
    return Control(folder=Path(home) / ".local/state/moe-gateway/run")


def frames(lines):
    """The JSON of each server-sent event."""
    for line in lines:
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))


class Gateway:
    def __init__(self, folder, *flags, script=None, environment=None, scripted=True, launcher=None):
        self.folder = Path(folder)
        self.script(**script or {})
        launcher = [launcher or Path(__file__).with_name("scripted_gateway.py"), folder]
        launcher = launcher if scripted else ["-m", "moe_gateway"]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *launcher, "--port", "0", *flags],
                stdout=log,
                stderr=log,
                env=clean_environment(folder) | (environment or {}),
            )
        self.http = httpx.Client(timeout=60, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        self.process.wait(30)

    def wait_until_ready(self):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"serving .* at (http://\S+)", self.log)

        self.url = self.http.base_url = eventually(announced)[1]
        return self

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def script(self, **script):
        (self.folder / "script.new").write_text(json.dumps({"replies": [{"text": "OK"}]} | script))
        (self.folder / "script.new").rename(self.folder / "script.json")

    def will_say(self, text, **manner):
        self.script(replies=[{"text": text, **manner}])

    def commands(self, kind):
        lines = (self.folder / "commands.jsonl").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith(f'{{"type":"{kind}"')]

    def forget_commands(self):
        (self.folder / "commands.jsonl").write_text("")

    @property
    def request(self):
        """What the worker was last asked to generate."""
        return self.commands("Generate")[-1]

    @property
    def prompt(self):
        tokens = self.request["prompt"]
        return self.http.post("/detokenize", json={"tokens": tokens}).json()["content"]

    def post(self, path, headers=None, **fields):
        return self.http.post(
            path, content=json.dumps(BODIES.get(path, {}) | fields), headers=headers
        )

    def ask(self, path, **fields):
        response = self.post(path, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def open_stream(self, path, **fields):
        return self.http.stream("POST", path, json=BODIES[path] | {"stream": True} | fields)

    def stream(self, path, **fields):
        response = self.post(path, stream=True, **fields)
        assert response.status_code == 200, response.text
        return list(frames(response.text.split("\n")))
