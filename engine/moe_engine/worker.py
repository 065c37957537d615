"""The engine's process: `python -m moe_engine.worker FD`, speaking `protocol` on that socket."""

from __future__ import annotations

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # numpy would start a pool that nothing here uses

import contextlib
import select
import signal
import socket
import sys
import traceback
from collections import deque
from pathlib import Path

from moe_engine import _native
from moe_engine.errors import UserError
from moe_engine.gguf_file import read_gguf
from moe_engine.loader import load_engine
from moe_engine.memory.arena import OutOfMemory
from moe_engine.models import build_model
from moe_engine.protocol import Command, Decoder, Event, Fatal, Load, Loading, Ready, encode
from moe_engine.scheduler import Scheduler
from moe_engine.steering import SteeringFactory
from moe_engine.vocabulary import Vocabulary


class Connection:
    """Raises ConnectionError once the gateway has gone."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(True)
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)
        self._decoder: Decoder[Command] = Decoder(Command)
        self._received: deque[Command] = deque()

    def send(self, event: Event) -> None:
        self._socket.sendall(encode(event))

    def receive(self, wait: bool) -> Command | None:
        while not self._received and self._poll.poll(None if wait else 0):
            if not (data := self._socket.recv(1 << 16)):
                raise ConnectionResetError
            self._received += self._decoder.feed(data)
        return self._received.popleft() if self._received else None


def serve(connection: Connection) -> None:
    load = connection.receive(wait=True)
    assert isinstance(load, Load)
    file = read_gguf(Path(load.settings.model_path))
    model = build_model(file)
    steering = SteeringFactory(Vocabulary.from_gguf(file), model.vocab)
    for key in ("tokens", "merges", "token_type", "scores"):  # 45 MB for Qwen3.6
        file.metadata.pop(f"tokenizer.ggml.{key}", None)
    try:
        engine = load_engine(
            model,
            load.settings,
            lambda stage, done: connection.send(Loading(stage=stage, fraction=done)),
        )
    except _native.ReadError as error:
        raise UserError(
            f"{file.path} could not be read ({error}); check the file and its disk"
        ) from None
    except OutOfMemory as error:
        raise UserError(
            f"{error}; close other programs, or lower limits.ram or limits.vram"
        ) from None

    def poll(wait: bool = False) -> None:
        while command := connection.receive(wait):
            scheduler.handle(command)
            wait = False

    scheduler = Scheduler(engine, steering, connection.send, poll)
    connection.send(Ready(device=engine.device, context=engine.context, notes=list(engine.notes)))
    while True:
        poll(wait=not scheduler.busy)
        if scheduler.busy:
            scheduler.work()


def main() -> None:
    signal.signal(
        signal.SIGINT, signal.SIG_IGN
    )  # Ctrl-C reaches the whole group; the gateway decides
    connection = Connection(int(sys.argv[1]))
    try:
        serve(connection)
    except ConnectionError:
        os._exit(0)
    except Exception as error:
        message = str(error)
        if not isinstance(error, UserError):
            traceback.print_exc()
            message = f"the engine failed: {type(error).__name__}: {error}"
        with contextlib.suppress(ConnectionError):
            connection.send(Fatal(message=message))
        os._exit(1)  # a stuck GPU would hold up an orderly exit


if __name__ == "__main__":
    main()
