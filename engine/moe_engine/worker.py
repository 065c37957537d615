"""The engine's process: `python -m moe_engine.worker FD`, speaking `protocol` on that socket."""

from __future__ import annotations

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # numpy would start a pool that nothing here uses

import contextlib
import logging
import math
import select
import signal
import socket
import sys
import traceback
from collections import deque
from pathlib import Path

from msgspec.structs import replace

from moe_engine import _native
from moe_engine.backends.loader import load_engine
from moe_engine.errors import GpuFault, UserError
from moe_engine.host.log_lines import level_prefix
from moe_engine.memory.arena import OutOfMemory
from moe_engine.model_file.header import read_gguf
from moe_engine.model_file.reader import explain_read_error
from moe_engine.model_file.shards import draft_files, model_files
from moe_engine.model_file.watch import ModelWatch
from moe_engine.models.draft_file import build_with_draft_file
from moe_engine.protocol import (
    Command,
    Decoder,
    Event,
    Fatal,
    Load,
    Loading,
    Ready,
    encode,
    greeting,
)
from moe_engine.sampling.constraints import ConstraintsFactory
from moe_engine.sandbox.confinement import confine, sandbox_hint
from moe_engine.scheduler.cache_setup import build_cache
from moe_engine.scheduler.card_watch import CardWatch
from moe_engine.scheduler.memory_watch import RAM_SECONDS, MemoryWatch
from moe_engine.scheduler.scheduler import Scheduler
from moe_engine.text.vocabulary import Vocabulary


class Connection:
    """The socket to the gateway. Raises ConnectionError once the gateway has gone."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(True)
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)
        self._decoder: Decoder[Command] = Decoder(Command)
        self._received: deque[Command] = deque()

    def send(self, event: Event) -> None:
        self._socket.sendall(encode(event))

    def hang_up(self) -> None:
        """Stops receiving, so that the loop ends as if the gateway had gone."""
        self._socket.shutdown(socket.SHUT_RD)

    def receive(self, seconds: float) -> Command | None:
        """The next command, or None if none comes within `seconds`."""
        timeout = None if seconds == math.inf else min(seconds, 3600) * 1000
        while not self._received and self._poll.poll(timeout):
            if not (data := self._socket.recv(1 << 16)):
                raise ConnectionResetError
            self._received += self._decoder.feed(data)
        return self._received.popleft() if self._received else None


def serve(connection: Connection) -> None:
    """Loads the model that the gateway names, then runs the scheduler until the gateway hangs up
    or only a new worker can serve."""
    connection.send(greeting())
    load = connection.receive(math.inf)
    assert isinstance(load, Load)
    if load.gpu_failure:
        load = replace(load, settings=replace(load.settings, device="cpu"))
    path = Path(load.settings.model_path)
    drafts = draft_files(path)  # the sandbox allows no look into folders
    confinement = confine(load.settings, drafts)
    file = read_gguf(path)
    model_watch = ModelWatch(model_files(path), load.settings.model_stamps)
    model = build_with_draft_file(file, load.settings, drafts)
    constraints = ConstraintsFactory(Vocabulary.from_gguf(file), model.vocab)
    for key in ("tokens", "merges", "token_type", "scores"):  # 45 MB for Qwen3.6
        file.metadata.pop(f"tokenizer.ggml.{key}", None)
    try:
        engine = load_engine(
            model,
            load.settings,
            lambda stage, done: connection.send(Loading(stage=stage, fraction=done)),
        )
        loaded = engine.runner.model.file
        model_watch.add(loaded.paths[len(file.paths) :], loaded.stamps[len(file.paths) :])
        cache = build_cache(engine, load.settings)
        model_watch.check_paths()
    except _native.ReadError as error:
        raise UserError(explain_read_error(file.path, error)) from None
    except OutOfMemory as error:
        raise UserError(
            f"{error}; close other programs, or lower limits.ram or limits.vram"
        ) from None

    def poll(seconds: float = 0) -> None:
        """Hands the scheduler every command that has come. Waits `seconds` for the first."""
        while command := connection.receive(seconds):
            scheduler.handle(command)
            seconds = 0

    scheduler = Scheduler(engine, cache, constraints, connection.send, poll, model_watch)
    ready = Ready(
        device=engine.device,
        context=engine.context,
        notes=list(engine.notes),
        confinement=confinement,
        awaited_vram=engine.awaited_vram,
    )
    if load.gpu_failure:
        note = f"running on the CPU, because {load.gpu_failure}"
        ready = replace(ready, notes=[note, *ready.notes], awaited_vram=0)
    card_watch = CardWatch(engine) if engine.vram else None
    connection.send(ready)
    signal.signal(signal.SIGTERM, lambda *_: connection.hang_up())
    memory_watch = MemoryWatch(engine, cache, connection.send)
    try:
        while not scheduler.failure:
            if memory_watch.work(busy=not scheduler.seconds_until_work()):
                scheduler.warm_again()
            poll(min(scheduler.seconds_until_work(), RAM_SECONDS))
            if card_watch:
                card_watch.check()
            scheduler.work()
        # Only a new worker can open the file again after a remount, or plan for a fuller card.
        connection.send(Fatal(message=scheduler.failure))
    except ConnectionError:
        pass
    scheduler.close()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the gateway decides when to stop
    logging.basicConfig(format=level_prefix(logging.WARNING) + "%(message)s")
    connection = Connection(int(sys.argv[1]))
    try:
        serve(connection)
        os._exit(0)
    except ConnectionError:
        os._exit(0)
    except Exception as error:
        message = str(error)
        if gpu_fault := isinstance(error, GpuFault):
            message = f"the GPU has failed ({error})"
        elif not isinstance(error, UserError):
            traceback.print_exc()
            message = f"the engine failed: {type(error).__name__}: {error}{sandbox_hint(error)}"
        with contextlib.suppress(ConnectionError):
            connection.send(Fatal(message=message, gpu_fault=gpu_fault))
        os._exit(1)  # a stuck GPU would hold up an orderly exit


if __name__ == "__main__":
    main()
