"""Times switches between two models against starts, and watches the gateway's size meanwhile.

python -m benchmarks.switching FIRST.gguf SECOND.gguf [--switches 50] [--set KEY=VALUE]...

A start runs from the launch to the first token. A switch runs from a request for the model that is
not loaded to its first token, so it includes stopping the other. It ends with status 1 if a switch
takes longer than a start, or if the gateway grows.
"""

import argparse
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.gauges import drop_from_page_cache

PROMPT = [100, 101]  # short, so that the load is what is timed
SETTLING_SWITCHES = 4  # modules and threads that come on first use
MOST_GROWTH_BYTES = 2 << 20  # the heap's own unrest
NAMES = ("first", "second")


@dataclass(frozen=True)
class Size:
    resident_bytes: int
    descriptors: int
    threads: int

    @classmethod
    def of(cls, pid: int) -> "Size":
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        descriptors, threads = (len(os.listdir(f"/proc/{pid}/{name}")) for name in ("fd", "task"))
        return cls(pages * os.sysconf("SC_PAGE_SIZE"), descriptors, threads)

    def __str__(self) -> str:
        mebibytes = self.resident_bytes / (1 << 20)
        return f"{mebibytes:.1f} MiB, {self.descriptors} descriptors, {self.threads} threads"


@contextlib.contextmanager
def gateway(home: Path, model: str, settings: Sequence[str]) -> Iterator[tuple[httpx.Client, int]]:
    """Yields a client and the process's id, once the gateway is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "moe_gateway", "--model", model, "--port", str(port)]
    command += [f"--set={setting}" for setting in ("engine.draft_tokens=0", *settings)]
    env = {k: v for k, v in os.environ.items() if not k.startswith(("MOE_", "XDG_", "LLAMA_"))}
    with (home / "log").open("w") as log:
        process = subprocess.Popen(command, env=env | {"HOME": str(home)}, stdout=log, stderr=log)
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=900, trust_env=False
        ) as http:
            while not _is_ready(http):
                if process.poll() is not None:
                    sys.exit((home / "log").read_text())
                time.sleep(0.02)
            yield http, process.pid
    finally:
        process.terminate()
        process.wait()


def _is_ready(http: httpx.Client) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return http.get("/health").is_success
    return False


def first_token(http: httpx.Client, model: str) -> None:
    response = http.post(
        "/v1/completions", json={"model": model, "prompt": PROMPT, "max_tokens": 1}
    )
    if response.json().get("model") != model:
        sys.exit(f"{model} did not answer: {response.text}")


def time_start(home: Path, name: str, file: Path, settings: Sequence[str]) -> float:
    drop_from_page_cache(file)
    began = time.monotonic()
    with gateway(home, name, settings) as (http, _):
        first_token(http, name)
        return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs=2, type=Path, help="two files; a hard link is a second")
    parser.add_argument("--switches", type=int, default=50)
    parser.add_argument("--starts", type=int, default=3, help="of each model")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    files = {name: path.resolve() for name, path in zip(NAMES, options.models, strict=True)}
    starts: dict[str, list[float]] = {name: [] for name in NAMES}
    switches: dict[str, list[float]] = {name: [] for name in NAMES}
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        library = home / ".local/share/moe-gateway/models"
        library.mkdir(parents=True)
        for name, file in files.items():
            (library / f"{name}.gguf").symlink_to(file)
            time_start(home, name, file, options.set)  # compiles kernels, and learns a suite
            starts[name] = [
                time_start(home, name, file, options.set) for _ in range(options.starts)
            ]

        with gateway(home, NAMES[0], options.set) as (http, pid):

            def switch_there_and_back() -> None:
                for name in reversed(NAMES):
                    drop_from_page_cache(files[name])
                    began = time.monotonic()
                    first_token(http, name)
                    switches[name].append(time.monotonic() - began)

            for _ in range(SETTLING_SWITCHES // 2):
                switch_there_and_back()
            before = Size.of(pid)
            for _ in range(options.switches // 2):
                switch_there_and_back()
            after = Size.of(pid)

    slower = False
    for name, file in files.items():
        start = statistics.median(starts[name])
        switch = statistics.median(switches[name])
        slower |= switch > start
        longest = max(switches[name])
        print(f"{file.name}: start {start:.2f} s, switch {switch:.2f} s (longest {longest:.2f} s)")
    print(f"gateway before: {before}\nafter {options.switches // 2 * 2} switches: {after}")
    grew = after.resident_bytes > before.resident_bytes + MOST_GROWTH_BYTES
    sys.exit(slower or grew or after.descriptors > before.descriptors)


if __name__ == "__main__":
    main()
