"""One real client's read-then-write job. Run it only in a loopback-only network namespace:

python -m tests.gateway.client_job CLIENT FOLDER RUN_CLIENT.SH|connect [SECONDS_OF_SILENCE]
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.gateway.harness import Gateway, xml_call
from tests.gateway.text_model import write_text_model

SECRET, RESULT = "alpha-7391", 'ALPHA-7391 é "<b>"\n'
TASK = "Copy notes.txt to out.txt in upper case."
KEY = "dummy-local-key"
UNATTENDED = {
    "opencode": ["run", "--pure", TASK],
    "claude": ["--permission-mode", "acceptEdits", "-p", TASK],
    "codex": ["exec", "--sandbox", "workspace-write", TASK],
    "qwen": ["--approval-mode", "auto-edit", "-p", TASK],
    "pi": ["-p", TASK],
    "aider": ["--yes-always", "--no-analytics", "--no-check-update", "--message", TASK],
}
OFFLINE = {
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "npm_config_offline": "true",
    "PI_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "DO_NOT_TRACK": "1",
}


def read_and_write(client, project):
    notes, out = project / "notes.txt", project / "out.txt"
    match client:
        case "claude":
            return xml_call("Read", file_path=notes), xml_call(
                "Write", file_path=out, content=RESULT
            )
        case "opencode":
            return xml_call("read", filePath=notes), xml_call("write", filePath=out, content=RESULT)
        case "pi":
            return xml_call("read", path=notes, limit=9), xml_call(
                "write", path=out, content=RESULT
            )
        case "qwen":
            write = xml_call("write_file", file_path=out, content=RESULT)
            return xml_call("read_file", file_path=notes), write
        case "codex":
            patch = f"apply_patch <<'E'\n*** Begin Patch\n*** Add File: out.txt\n+{RESULT}"
            write = xml_call("exec_command", cmd=f"{patch}*** End Patch\nE")
            return xml_call("exec_command", cmd="cat notes.txt"), write
        case "aider":
            return "Please add notes.txt to the chat.", f"out.txt\n```\n{RESULT}```"


def replies(client, project, silence):
    """The write is given only once the prompt shows what the read returned."""
    read, write = read_and_write(client, project)
    aider_silence = silence if client == "aider" else 0  # it adds a named file unasked
    has_tools = "" if client == "aider" else r"<\|im_start\|>tools.*"
    return [
        {"when": "ALPHA-7391", "text": "Step three.\n</think>\n\nAll done."},
        {"when": SECRET, "text": f"Step two.\n</think>\n\n{write}", "wait": aider_silence},
        {"when": has_tools + TASK, "text": f"Step one.\n</think>\n\n{read}", "wait": silence},
        {"when": "", "text": "</think>A title"},
    ]


def run_as_connect_says(client, url, folder):
    ctl = [sys.executable, "-c", "from moe_gateway.ctl import main; main()"]
    arguments = ["connect", client, "--url", url, "--api-key", KEY, "--json"]
    setup = json.loads(subprocess.check_output(ctl + arguments))
    for name, text in setup["files"].items():
        path = folder / "home" / name.removeprefix("~/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    environment = {"HOME": str(folder / "home"), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
    return subprocess.run(
        setup["command"] + UNATTENDED[client],
        env=environment | OFFLINE | setup["environment"],
        cwd=folder / "project",
        stdin=subprocess.DEVNULL,
        timeout=200,
    )


def main(client, folder, runner, silence="0"):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "not in a network namespace"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    folder = Path(folder)
    project = folder / "project"
    (folder / "home").mkdir(parents=True)
    subprocess.run(["git", "init", "-q", project], check=True)
    (project / "notes.txt").write_text(f"{SECRET}\n")
    subprocess.run(["git", "-C", project, "add", "notes.txt"], check=True)
    model = write_text_model(folder / "qwen3.6.gguf")
    flags = ["--model", model, "--set", "model.context=262144", "--set", f"server.api_key={KEY}"]
    script = {"replies": replies(client, project, float(silence))}
    with Gateway(folder, *flags, script=script) as gateway:
        url = gateway.wait_until_ready().url
        if runner == "connect":
            result = run_as_connect_says(client, url, folder)
        else:
            environment = {"PATH": os.environ["PATH"], "STATE": str(folder), "CONTEXT": "262144"}
            result = subprocess.run(["bash", runner, client, url, TASK], env=environment)
    sys.exit(result.returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
