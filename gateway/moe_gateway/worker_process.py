"""One run of the engine worker: its process and its socket."""

import asyncio
import contextlib
import signal
import socket
import sys
from collections.abc import AsyncIterator, Sequence

from moe_engine import protocol

ENGINE_COMMAND = (sys.executable, "-P", "-m", "moe_engine.worker")
EXIT_SECONDS = 5.0
SAVE_SECONDS = 15.0  # more than the worker allows itself for its checkpoints


class WorkerProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer

    @classmethod
    async def start(cls, command: Sequence[str]) -> "WorkerProcess":
        ours, theirs = socket.socketpair()
        with theirs:
            # In a group of its own, Ctrl-C reaches only the gateway, which then stops the worker.
            process = await asyncio.create_subprocess_exec(
                *command,
                str(theirs.fileno()),
                pass_fds=[theirs.fileno()],
                stdin=asyncio.subprocess.DEVNULL,
                process_group=0,
            )
        return cls(process, *await asyncio.open_connection(sock=ours))

    @property
    def pid(self) -> int:
        return self._process.pid

    def send(self, command: protocol.Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(protocol.encode(command))

    async def events(self) -> AsyncIterator[protocol.Event]:
        """Ends when the worker's side of the socket closes."""
        decoder = protocol.Decoder[protocol.Event](protocol.Event)
        with contextlib.suppress(ConnectionError):
            while data := await self._reader.read(1 << 16):
                for event in decoder.feed(data):
                    yield event

    async def stop(self, saving: bool) -> str:
        """Ends the process if need be, and says how it ended."""
        self._writer.transport.abort()
        try:
            await asyncio.wait_for(self._process.wait(), EXIT_SECONDS + saving * SAVE_SECONDS)
        except TimeoutError:
            self._process.kill()
        status = await self._process.wait()
        if status == -signal.SIGKILL:
            return "the engine was killed, perhaps for lack of memory; try a lower limits.ram"
        if status < 0:
            return f"the engine crashed ({signal.strsignal(-status)})"
        return f"the engine exited with status {status}"
