"""moe-gateway as a benchmark runs it: nothing learned, no drafts, and other settings as given."""

from __future__ import annotations

import os
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gauges import drop_from_page_cache
from benchmarks.profile.confined import Confined
from benchmarks.profile.session import Record, Session
from moe_engine.errors import UserError
from moe_gateway.client.control import Control
from moe_gateway.config import folders
from moe_gateway.config.sizes import parse_size
from moe_gateway.ctl.bench.client import Client
from moe_gateway.ctl.bench.workload import wait_until_warm

# A stand-in's reply repeats its prompt, so drafts from lookups would flatter it.
NO_DRAFTS = {"engine.draft_tokens": 0}
SHORT_PROMPT = list(range(100, 132))
_OWN_FOLDERS = (
    *(f"XDG_{name}_HOME" for name in ("CONFIG", "DATA", "STATE", "CACHE")),
    "XDG_RUNTIME_DIR",
)


@dataclass(frozen=True)
class Daemon:
    program: Confined
    client: Client
    control: Control

    def change(self, settings: Mapping[str, object]) -> None:
        values = {key: str(value) for key, value in settings.items()}
        self.control.ask("POST", "/settings", {"set": values}, seconds=60)


@contextmanager
def launch(
    session: Session, settings: Mapping[str, object], record: Record, home: Path | None = None
) -> Iterator[Daemon]:
    """Starts a daemon, and yields it once it is warm.

    Its start-up times, peaks and last status go into `record`. Its files go into `home`, or into a
    folder that goes away with it.
    """
    seconds = session.seconds_for_step()
    settings = {**NO_DRAFTS, **settings}
    model = session.options.model
    port = _free_port()
    command = [sys.executable, "-m", "moe_gateway", "--model", str(model), "--port", str(port)]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    ram = str(settings.get("limits.ram", "auto"))
    record["settings"] = dict(settings)
    drop_from_page_cache(model)
    with tempfile.TemporaryDirectory() as fresh, session.log.open("ab") as log:
        env = {name: value for name, value in os.environ.items() if not name.startswith("MOE_")}
        env |= dict.fromkeys(_OWN_FOLDERS, str(home or fresh))
        own = Path(home or fresh) / "moe-gateway"
        _copy_kernels(folders.cache_dir(), own)
        start = time.monotonic()
        limit = None if ram == "auto" else parse_size(ram)
        program = Confined(command, limit, env=env, stdout=log, stderr=log)
        client = Client(f"http://127.0.0.1:{port}")
        try:
            with program.deadline(seconds):
                _first_token(program, client)
                record["first_token_seconds"] = time.monotonic() - start
                wait_until_warm(client)
                record["warm_seconds"] = time.monotonic() - start
                record["device"] = client.status()["device"]
            yield Daemon(program, client, Control(port, own))
            with program.deadline(10):
                record["status"] = client.status()
        finally:
            record |= program.close()
            _copy_kernels(own, folders.cache_dir())


def _copy_kernels(source: Path, target: Path) -> None:
    """Copies the compiled kernels, the one part of the cache that launches share.

    A link would not do, since the sandbox follows none out.
    """
    target.mkdir(0o700, parents=True, exist_ok=True)
    if (source / "kernels").is_dir():
        shutil.copytree(source / "kernels", target / "kernels", dirs_exist_ok=True)


def _first_token(program: Confined, client: Client) -> None:
    while not client.is_ready():
        if program.process.poll() is not None:
            raise UserError(f"moe-gateway ended with status {program.process.returncode}")
        time.sleep(0.1)
    client.model = client.first_model()
    client.complete(SHORT_PROMPT, 1, {"temperature": 0})


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
