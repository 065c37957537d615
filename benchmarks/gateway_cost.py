"""Measure what the gateway process itself costs: latency, CPU time while streaming, and memory.

    python -m benchmarks.gateway_cost model.gguf

Only the file's tokenizer and template are used. The tests' scripted worker stands in for the
engine and answers at once, so a request's time is the gateway's, plus a little
for the worker and the client. The request is an agent's: 20 tools, and a history in which it read
modules of Python's standard library.
"""

import argparse
import itertools
import json
import statistics
import sysconfig
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.gateway.harness import CHAT, MESSAGES, RESPONSES, Gateway, frames, xml_call

TARGET_MS = 50
STREAM_RATE = 250  # tokens a second
RESULT_CHARACTERS = 3000
SOURCE = "".join(
    p.read_text() for p in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-e]*.py"))
)


def bodies(turns, shift):
    """The same conversation in each API. `shift` moves its texts, so that no request repeats."""
    starts = itertools.count(shift, RESULT_CHARACTERS)
    fields = {f"option_{n}": {"type": "string", "description": "Says how."} for n in range(5)}
    schema = {"type": "object", "properties": {"path": {"type": "string"}, **fields}}
    tools = [{"name": f"tool_{n}", "description": SOURCE[n * 600 :][:600]} for n in range(20)]
    chat, messages, items = ([{"role": "user", "content": "Review the code."}] for _ in range(3))
    for turn, start in zip(range(turns), starts, strict=False):
        result = SOURCE[start:][:RESULT_CHARACTERS]
        key = f"c{turn}"
        arguments = {"path": "a.py"}
        function = {"name": "tool_0", "arguments": json.dumps(arguments)}
        chat.append({"role": "assistant", "tool_calls": [{"id": key, "function": function}]})
        chat.append({"role": "tool", "tool_call_id": key, "content": result})
        use = {"type": "tool_use", "id": key, "name": "tool_0", "input": arguments}
        answer = {"type": "tool_result", "tool_use_id": key, "content": result}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [answer]}]
        items.append({"type": "function_call", "call_id": key, **function})
        items.append({"type": "function_call_output", "call_id": key, "output": result})
    functions = [tool | {"parameters": schema} for tool in tools]
    return {
        CHAT: {"messages": chat, "tools": [{"function": function} for function in functions]},
        MESSAGES: {"messages": messages, "tools": [t | {"input_schema": schema} for t in tools]},
        RESPONSES: {"input": items, "tools": functions},
    }


def cpu_seconds(process):
    return sum(
        int(Path(f"/proc/{process.pid}/task/{thread.id}/schedstat").read_text().split()[0]) / 1e9
        for thread in process.threads()
    )


def measure_latency(gateway, process, path, turns, repeats):
    gateway.will_say("a")
    wall = []
    cpu = []
    for repeat in range(repeats):
        body = json.dumps(bodies(turns, 37 * repeat)[path] | {"stream": True})
        gateway.forget_commands()
        cpu_before = cpu_seconds(process)
        start = time.perf_counter()
        gateway.http.post(path, content=body).raise_for_status()
        wall.append(1000 * (time.perf_counter() - start))
        cpu.append(1000 * (cpu_seconds(process) - cpu_before))
    print(
        f"{path}: {len(gateway.request['prompt'])} tokens, median {statistics.median(wall):.1f} ms "
        f"({statistics.median(cpu):.1f} ms of CPU); fastest {min(wall):.0f}, first {wall[0]:.0f}"
    )
    return statistics.median(wall)


def measure_streaming(gateway, process):
    call = xml_call("tool_0", path=SOURCE[5000:9000])
    gateway.will_say(f"{SOURCE[:3000]}</think>{call}", pause=1 / STREAM_RATE)
    before = cpu_seconds(process)
    reply = gateway.post(CHAT, stream=True, **bodies(0, 0)[CHAT])
    tokens = list(frames(reply.text.split("\n")))[-1]["usage"]["completion_tokens"]
    each = (cpu_seconds(process) - before) / tokens
    print(f"streaming: {each * 1e6:.0f} µs a token, {each * STREAM_RATE:.1%} of a core at 250/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=30_000)
    parser.add_argument("--repeats", type=int, default=21)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Gateway(folder, "--model", arguments.model, "--set=engine.draft_tokens=0") as gateway,
    ):
        gateway.wait_until_ready()
        process = psutil.Process(gateway.process.pid)
        idle = process.memory_info().rss
        set_aside = gateway.commands("Load")[0]["settings"]
        turns = next(
            n
            for n in itertools.count(1)
            if gateway.ask(f"{MESSAGES}/count_tokens", **bodies(n, 0)[MESSAGES])["input_tokens"]
            >= arguments.tokens
        )
        medians = [
            measure_latency(gateway, process, path, turns, arguments.repeats)
            for path in (CHAT, MESSAGES, RESPONSES)
        ]
        measure_streaming(gateway, process)
        print(
            f"memory: {idle >> 20} MiB idle, {process.memory_info().rss >> 20} MiB afterwards, "
            f"{set_aside['gateway_ram'] >> 20} MiB set aside"
        )
    raise SystemExit(f"over the target of {TARGET_MS} ms" if max(medians) > TARGET_MS else 0)


if __name__ == "__main__":
    main()
