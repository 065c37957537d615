"""Runs the decoder's process, one at a time, in RAM that the engine sets aside for it."""

import asyncio
import contextlib
import hashlib
import sys
import time
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from moe_engine.errors import UserError
from moe_gateway.config.sizes import format_size
from moe_gateway.images.decoder_messages import ANSWER, LONGEST_MESSAGE, TASK, Outcome
from moe_gateway.images.limits import TOKEN_SIDE, TokenRange
from moe_gateway.images.pictures import UNKNOWN_FORMAT, Finding, ImageFile, Picture, Unreadable
from moe_gateway.workers.process import child_environment, why_uninstalled
from moe_gateway.workers.supervisor import Supervisor

PROCESS_BYTES = 24 << 20  # Python and Pillow
USUAL_ALLOWANCE = 64 << 20  # for a screenshot of up to 1440p; a larger image asks for more
MOST_ALLOWANCE = 2 << 30
PIXEL_COPIES = 3  # in the gateway: the kept ones, and two on their way to the worker
LINGER_SECONDS = 60  # before the engine gets its memory back
IMAGE_SECONDS = 30
REQUEST_SECONDS = 120  # for all of a request's new images
BATCH = 4  # images for one process, after which other requests have a turn
MOST_KNOWN = 2048  # findings, of 400 bytes each

_COMMAND = (sys.executable, "-P", "-m", "moe_gateway.images.decoder_process")
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(256 << 10)}  # glibc then returns what an image frees
_TOO_SLOW = Unreadable("took too long to decode", "send fewer or smaller images")
_CRASHED = Unreadable("stopped the decoder", "save it again, or try once more")


class DecoderUnavailable(Exception):
    """The process could not be started."""


class _Answer(NamedTuple):
    outcome: Outcome
    first: int
    second: int
    payload: bytes


class ImageDecoder:
    """Remembers what it has found in each file, so that a conversation's earlier images cost only
    a hash. Use it on the event loop, though any thread may read `known`."""

    def __init__(self, tokens: TokenRange, sandbox: bool, supervisor: Supervisor) -> None:
        self.known: dict[bytes, Finding] = {}  # the oldest first
        self._tokens = tokens
        self._sandbox = sandbox
        self._supervisor = supervisor
        self._most_pixel_bytes = 3 * tokens.most * TOKEN_SIDE**2
        self._turn = asyncio.Lock()
        self._process: asyncio.subprocess.Process | None = None
        self._allowance = 0  # of that process
        self._latest: tuple[Picture, bytes] | None = None  # the engine usually asks for it next
        self._rest: asyncio.TimerHandle | None = None

    async def inspect(self, files: Sequence[ImageFile]) -> dict[bytes, Finding]:
        """Decodes the files, and gives what each holds by its key. Raises DecoderUnavailable."""
        findings: dict[bytes, Finding] = dict.fromkeys((file.key for file in files), _TOO_SLOW)
        deadline = time.monotonic() + REQUEST_SECONDS
        for first in range(0, len(files), BATCH):
            if time.monotonic() < deadline:
                async with self._own_turn():
                    for file in files[first : first + BATCH]:
                        findings[file.key] = self.known.get(file.key) or await self._decode(file)
        return findings

    async def pixels(self, file: ImageFile, picture: Picture) -> bytes:
        """The pixels of a file that `inspect` has seen. Raises UserError and DecoderUnavailable."""
        if not self._latest or self._latest[0] != picture:
            async with self._own_turn():
                finding = await self._decode(file)
            if finding != picture:
                why = finding.why if isinstance(finding, Unreadable) else "has changed"
                raise UserError(f"an image {why}; try again")
        assert self._latest
        return self._latest[1]

    @contextlib.asynccontextmanager
    async def _own_turn(self) -> AsyncIterator[None]:
        """No process outlives a turn, so none sees the images of two requests."""
        async with self._turn:
            if self._rest:
                self._rest.cancel()
            try:
                yield
            finally:
                self._rest = asyncio.get_running_loop().call_later(LINGER_SECONDS, self._let_go)
                await self._stop()
                self._supervisor.set_aside_at_most(self._bytes_for(USUAL_ALLOWANCE))

    def _let_go(self) -> None:
        self._latest = None
        self._supervisor.set_aside_at_most(0)

    def _bytes_for(self, allowance: int) -> int:
        return PROCESS_BYTES + allowance + PIXEL_COPIES * self._most_pixel_bytes

    async def _decode(self, file: ImageFile) -> Finding:
        """Findings that another try might change are not remembered."""
        allowance = max(USUAL_ALLOWANCE, 5 * len(file.text))  # undoing base64 takes copies
        for _ in range(2):
            nbytes = self._bytes_for(allowance)
            if not await self._supervisor.set_aside(nbytes):
                why = f"needs {format_size(nbytes)} of RAM to decode, which limits.ram lacks"
                return Unreadable(why, "send a smaller one, or raise the limit")
            self._supervisor.expect_image()
            try:
                async with asyncio.timeout(IMAGE_SECONDS):
                    answer = await self._ask(file, allowance)
            except (TimeoutError, EOFError, ConnectionError, ValueError) as error:
                await self._stop()
                return _TOO_SLOW if isinstance(error, TimeoutError) else _CRASHED
            if answer.outcome != Outcome.NEEDS_MEMORY:
                return self._remember(file, await self._finding_of(answer))
            allowance = min(answer.first, MOST_ALLOWANCE)
        return _CRASHED

    async def _finding_of(self, answer: _Answer) -> Finding:
        outcome, rows, columns, payload = answer
        if outcome == Outcome.UNKNOWN_FORMAT:
            return UNKNOWN_FORMAT
        if outcome == Outcome.FAULTY:
            why = payload[:LONGEST_MESSAGE].decode("ascii", "ignore")
            return Unreadable(why, "send a whole file within the limits")
        if not payload or len(payload) != 3 * rows * columns * TOKEN_SIDE**2:
            return _CRASHED
        digest = await asyncio.to_thread(hashlib.sha256, payload)
        digest.update(b"%d" % columns)
        self._latest = Picture(rows, columns, digest.digest()), payload
        return self._latest[0]

    def _remember(self, file: ImageFile, finding: Finding) -> Finding:
        self.known[file.key] = finding
        if len(self.known) > MOST_KNOWN:
            del self.known[next(iter(self.known))]
        return finding

    async def _ask(self, file: ImageFile, allowance: int) -> _Answer:
        """Raises ValueError for an answer that no sound process gives."""
        if not self._process or self._allowance < allowance:
            await self._stop()
            self._process = await self._start(allowance)
            self._allowance = allowance
        tasks = self._process.stdin
        answers = self._process.stdout
        assert tasks and answers
        tasks.write(TASK.pack(len(file.text) - file.start))
        for piece in file.pieces():
            tasks.write(piece)
            await tasks.drain()
        outcome, first, second, length = ANSWER.unpack(await answers.readexactly(ANSWER.size))
        if length > self._most_pixel_bytes:
            raise ValueError(length)
        return _Answer(Outcome(outcome), first, second, await answers.readexactly(length))

    async def _start(self, allowance: int) -> asyncio.subprocess.Process:
        if why := why_uninstalled():
            raise DecoderUnavailable(why)
        try:
            return await asyncio.create_subprocess_exec(
                *_COMMAND,
                *map(str, (allowance, *self._tokens, int(self._sandbox))),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env=child_environment() | _MALLOC,
                process_group=0,  # so that Ctrl-C reaches only the gateway
            )
        except OSError as error:
            why = f"the decoder of images cannot be started ({error.strerror}); try again"
            raise DecoderUnavailable(why) from None

    async def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()  # which empties and closes its pipes
