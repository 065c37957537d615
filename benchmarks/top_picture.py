"""Put a running gateway under an agent-like load, and save what moe-top shows meanwhile.

    python -m benchmarks.top_picture FOLDER [--port 8090] [--seconds 60]

FOLDER gets moe-top.svg, moe-top-80x24.svg, once.txt and snapshot.json. Three clients each keep
adding a module of Python's standard library to a conversation, and ask about it.
"""

import argparse
import asyncio
import itertools
import json
import re
import subprocess
import sys
import sysconfig
import threading
import time
import urllib.request
from pathlib import Path

from moe_gateway.control.client import Control
from moe_tui.app import Top

CLIENTS = ("reviewer", "explainer", "tester")
TURNS = 4  # of a conversation, before it is compacted
SIZES = {"moe-top.svg": (132, 46), "moe-top-80x24.svg": (80, 24)}
SOURCES = sorted(
    p for p in Path(sysconfig.get_path("stdlib")).glob("*.py") if p.stat().st_size > 40_000
)


def converse(arguments, index):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    headers = {"User-Agent": CLIENTS[index], "X-Session-Id": f"{CLIENTS[index]}-{time.time():.0f}"}
    messages = []
    time.sleep(index * arguments.seconds / 12)
    for source in itertools.cycle(SOURCES[index :: len(CLIENTS)]):
        if len(messages) == 2 * TURNS:
            del messages[:-2]
        text = source.read_text()[: arguments.characters]
        messages.append({"role": "user", "content": f"{text}\n\nExplain this code in detail."})
        body = {"messages": messages, "max_tokens": arguments.reply_tokens, "ignore_eos": True}
        url = f"http://127.0.0.1:{arguments.port}/v1/chat/completions"
        with opener.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
            messages.append(json.load(reply)["choices"][0]["message"])


def is_telling(status):
    """A prompt is part read while another request decodes."""
    requests = status["activity"]["requests"]
    reading = any(request["seconds_left"] for request in requests)
    return reading and any(request["stage"] == "decoding" for request in requests)


async def picture(control, size):
    app = Top(control)
    async with app.run_test(size=size) as pilot:
        deadline = time.monotonic() + 10
        while not (app.status and (is_telling(app.status) or time.monotonic() > deadline)):
            await asyncio.sleep(0.2)
        await pilot.pause(0.2)
        return re.sub(r"\s*@font-face \{.*?\}", "", app.export_screenshot(), flags=re.DOTALL)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--port", type=int, default=8090)
    parser.add_argument("--seconds", type=float, default=60, help="of load, before the pictures")
    parser.add_argument("--characters", type=int, default=16_000, help="that each turn adds")
    parser.add_argument("--reply-tokens", type=int, default=300)
    arguments = parser.parse_args()
    control, folder = Control(arguments.port), arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(len(CLIENTS)):
        threading.Thread(target=converse, args=(arguments, index), daemon=True).start()
    for _ in range(round(arguments.seconds)):
        control.ask("GET", "/status")
        time.sleep(1)
    snapshot = {"status": control.ask("GET", "/status"), **control.ask("GET", "/sessions")}
    (folder / "snapshot.json").write_text(json.dumps(snapshot))
    once = [sys.executable, "-m", "moe_tui", "--once", "--port", str(arguments.port)]
    (folder / "once.txt").write_bytes(subprocess.check_output(once))
    for name, size in SIZES.items():
        (folder / name).write_text(asyncio.run(picture(control, size)))


if __name__ == "__main__":
    main()
