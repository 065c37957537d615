"""Keeps one engine worker running, and routes its events to the requests that they belong to."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal

import msgspec

from moe_engine import protocol
from moe_engine.errors import UserError
from moe_gateway.workers.gpu_recovery import GpuRecovery
from moe_gateway.workers.holds import Holds
from moe_gateway.workers.job import Job
from moe_gateway.workers.process import OtherRelease, WorkerHung, WorkerProcess

log = logging.getLogger(__name__)

RESTART_SECONDS = (0, 1, 2, 5, 15, 30)  # by the number of failures in a row
STABLE_SECONDS = 60  # a worker that served this long ends a row of failures
STATS_SECONDS = 2.0
RENEW_SECONDS = 2.0  # without requests, before an outdated worker is replaced
DRAIN_CHECK_SECONDS = 0.05  # while a hold waits for replies
NOT_RUNNING = "the engine is not running; try again once it has loaded"

Question = (
    protocol.GetHoldings | protocol.Drop | protocol.Configure | protocol.SetAside | protocol.Trace
)


class Supervisor:
    """Jobs submitted while there is no worker wait for the next. Use it on the event loop only."""

    def __init__(
        self, command: Sequence[str], settings: protocol.EngineSettings, holds: Holds | None = None
    ) -> None:
        self.settings = settings
        self.state: Literal["loading", "ready", "restarting", "asleep"] = "loading"
        self.loading = protocol.Loading(stage="starting", fraction=0.0)
        self.ready: protocol.Ready | None = None  # the latest; it outlives a restart
        self.restarts = 0
        self.failure = ""  # why the latest restart was needed
        self.used_at = time.monotonic()
        self.jobs: dict[int, Job] = {}
        self.before_start: Callable[[], Awaitable[None]] | None = None  # may raise UserError
        self._command = command
        self._holds = holds or Holds()
        self._kept: set[int] = set()  # the jobs that a hold has kept from the worker
        self._gpu = GpuRecovery()
        self._release = protocol.installed_release()  # ours, before an upgrade can replace it
        self._worker: WorkerProcess | None = None  # set while it takes requests
        self._outdated = False  # the worker has asked to be replaced
        self._set_aside = 0  # bytes of RAM that every worker leaves to the decoder of images
        self._ids = itertools.count(1)
        self._stats: protocol.Stats | None = None
        self._stats_arrived = asyncio.Event()
        self._wanted = asyncio.Event()  # ends a sleep
        self._awake = asyncio.Event()  # clear from a sleep until the next worker is ready or fails
        self._awake.set()
        self.worker_gone = asyncio.Event()  # clear while a worker's process exists
        self.worker_gone.set()
        self._questions: dict[int, asyncio.Future[Any]] = {}

    @property
    def worker_pid(self) -> int | None:
        return self._worker.pid if self._worker else None

    @property
    def on_gpu(self) -> bool:
        """Whether the latest worker that got ready did so on this machine's card."""
        return self.ready is not None and self.ready.device != "cpu" and not self.settings.upstream

    def new_id(self) -> int:
        """An id that no other job or question has."""
        return next(self._ids)

    def submit(self, request: protocol.Generate) -> Job:
        """Sends the request to the worker, or keeps it for the next. The caller must `release`
        the job."""
        job = Job(request)
        if self._holds.reason:
            self._kept.add(request.id)
        elif self._worker:
            self._worker.send(job.request)
        self.jobs[job.request.id] = job
        self._wanted.set()
        return job

    def release(self, job: Job) -> None:
        """Forgets the job, and has the worker stop it unless it has finished."""
        self.used_at = time.monotonic()
        if self.jobs.pop(job.request.id, None) and self._worker:
            self._worker.send(protocol.Cancel(id=job.request.id))

    def send_pixels(self, job: Job, index: int, rgb: bytes) -> None:
        if self._worker:
            self._worker.send(protocol.Pixels(id=job.request.id, index=index, rgb=rgb))

    def expect_image(self) -> None:
        if self._worker:
            self._worker.send(protocol.ExpectImage())

    async def set_aside(self, nbytes: int) -> bool:
        """Has the worker leave at least this much RAM to the decoder of images, once its step has
        ended. False if it cannot. One caller at a time."""
        before = self._set_aside
        self._set_aside = max(nbytes, before)
        if nbytes > before and self._worker:
            answer = await self._ask(protocol.SetAside(id=self.new_id(), nbytes=nbytes), None)
            if answer and answer.refusal:
                self._set_aside = before
        return self._set_aside >= nbytes

    def set_aside_at_most(self, nbytes: int) -> None:
        if nbytes < self._set_aside:
            self._set_aside = nbytes
            if self._worker:
                self._worker.send(protocol.SetAside(id=self.new_id(), nbytes=nbytes))

    def end_job(self, job: Job) -> None:
        """Ends the job as its token limit would, unless it has finished."""
        record = job.record
        finished = protocol.Finished(
            id=job.request.id,
            reason="length",
            prompt_seconds=record.first_token_at - record.started_at,
            decode_seconds=record.advanced_at - record.first_token_at,
        )
        if not job.finished.done():
            job.deliver(finished)
            self.release(job)

    def fail_job(self, job: Job, why: str) -> None:
        """Ends the job with an error that its client may retry."""
        job.deliver(protocol.Finished(id=job.request.id, reason="error", detail=why))
        self.release(job)

    def fail_all_jobs(self, why: str) -> None:
        for job in list(self.jobs.values()):
            self.fail_job(job, why)

    def cancel_job(self, job: Job, why: str) -> None:
        """Ends the job with a refusal, which its client should not retry."""
        id = job.request.id
        job.deliver(protocol.Finished(id=id, reason="cancelled", detail=why, refused=True))
        self.release(job)

    def sleep(self) -> None:
        """Has an idle worker save its checkpoints and exit, which frees all that it holds."""
        if self._stop_if_idle():
            log.info("idle, so the engine stops until the next request")

    def start_asleep(self) -> None:
        """Has the next `run` start no worker until one is needed."""
        self.state = "asleep"
        self._wanted.clear()
        self._awake.clear()

    async def wake(self) -> bool:
        """Ends a sleep, and waits for the worker. Returns whether there is one."""
        self._wanted.set()
        await self._awake.wait()
        self.used_at = time.monotonic()
        return bool(self._worker)

    def renew_if_outdated(self) -> None:
        """Replaces a worker that has asked for it, once requests have paused."""
        paused = time.monotonic() - self.used_at >= RENEW_SECONDS
        if self._outdated and paused and self._stop_if_idle():
            self._wanted.set()

    def _stop_if_idle(self) -> bool:
        if not self._worker or self.jobs or self._questions:
            return False
        self._worker.hang_up()
        self._worker = None
        self.start_asleep()
        return True

    async def stats(self) -> protocol.Stats | None:
        """Fresh figures, or the last ones if the worker is too busy to answer."""
        if self.settings.upstream:
            return None
        if self._worker:
            self._stats_arrived.clear()
            self._worker.send(protocol.GetStats())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stats_arrived.wait(), STATS_SECONDS)
        return self._stats

    async def holdings(self) -> dict[str, protocol.Holding]:
        """Each session's checkpoints. Empty while the worker is away or too busy to answer."""
        answer = await self._ask(protocol.GetHoldings(id=self.new_id()), STATS_SECONDS)
        return answer.sessions if answer else {}

    async def drop(self, session: str | None) -> None:
        """Has a running worker forget the session's checkpoints. It wakes none."""
        if self._worker:
            await self._ask(protocol.Drop(id=self.new_id(), session=session), None)

    async def configure(
        self, settings: protocol.EngineSettings, caps: list[str]
    ) -> protocol.Configured | None:
        """Asks the worker to change its settings. Those that it takes hold for later workers."""
        self._need_local_engine("changing limits, caches or threads")
        question = protocol.Configure(id=self.new_id(), settings=settings, caps=caps)
        answer: protocol.Configured | None = await self._ask(question, None)
        if answer and not answer.refusal and self.ready:
            self.settings = settings
            self.ready = msgspec.structs.replace(self.ready, context=answer.context)
        return answer

    async def trace(self, on: bool) -> protocol.RoutingTrace | None:
        self._need_local_engine("recording routing")
        question = protocol.Trace(id=self.new_id(), on=on)
        answer: protocol.RoutingTrace | None = await self._ask(question, None)
        return answer

    def _need_local_engine(self, what: str) -> None:
        if self.settings.upstream:
            raise UserError(f"{what} needs the local engine; restart without engine.url")

    async def _ask(self, question: Question, seconds: float | None) -> Any:
        """Sends a question and returns the answer, or None if there is none in time. Without a
        deadline, it first wakes a sleeping worker."""
        if seconds is None:
            await self.wake()
        if not self._worker:
            return None
        self._worker.send(question)
        answer: asyncio.Future[Any] = asyncio.Future()
        self._questions[question.id] = answer
        try:
            await asyncio.wait([answer], timeout=seconds)
            return answer.result() if answer.done() else None
        finally:
            self._questions.pop(question.id, None)

    async def run(self, on_first_ready: Callable[[protocol.Ready], None]) -> None:
        """Runs one worker after another until it is cancelled. Raises UserError if the first never
        gets ready, or if one is of another release. After a cancellation, `worker_gone` tells when
        the last one has saved its checkpoints and exited."""
        try:
            await self._run_workers(on_first_ready)
        finally:
            self._awake.set()

    async def _run_workers(self, on_first_ready: Callable[[protocol.Ready], None]) -> None:
        failures = 0
        while True:
            await self._end_of_sleep()
            started = time.monotonic()
            why = await self._run_worker(on_first_ready)
            if self.ready is None and self.state != "asleep" and not self._gpu.failure:
                raise UserError(why)
            if self.state == "asleep":
                failures = 0
                continue
            if time.monotonic() - started > STABLE_SECONDS:
                failures = 0
            delay = RESTART_SECONDS[min(failures, len(RESTART_SECONDS) - 1)]
            failures += 1
            self.restarts += 1
            self.failure = why
            log.error("%s; restarting it in %d s", why, delay)
            await asyncio.sleep(delay)

    async def _end_of_sleep(self) -> None:
        if self.state == "asleep":
            await self._wanted.wait()
            self.state = "loading"

    async def _run_worker(self, on_first_ready: Callable[[protocol.Ready], None]) -> str:
        """Starts a worker and handles its events until it ends. Returns why it ended."""
        self._outdated = False
        try:
            worker = await self._start_worker()
        except (UserError, OSError) as error:
            why = str(error)
            if isinstance(error, OSError):
                why = f"the engine cannot be started ({error.strerror})"
            self._lose_worker(why, served=False)
            return why
        self.worker_gone.clear()
        why = ""
        watchers = [asyncio.create_task(self._give_way_to_holds(worker))]
        try:
            worker.send(protocol.Load(settings=self.settings, gpu_failure=self._gpu.take_failure()))
            async for event in worker.events(self._release):
                if isinstance(event, protocol.Fatal):
                    why = event.message
                    if event.gpu_fault and self.settings.device == "auto":
                        self._gpu.note_fault(why, while_loading=not self._worker)
                    break
                if self.state == "asleep":
                    continue
                first = self.ready is None
                self._handle(worker, event)
                if first and self.ready:
                    on_first_ready(self.ready)
                if isinstance(event, protocol.Ready) and event.awaited_vram is not None:
                    watchers.append(asyncio.create_task(self._return_to_gpu(event.awaited_vram)))
        except msgspec.DecodeError as error:
            why = f"the engine sent a message that cannot be read ({error})"
        except WorkerHung as error:
            why = str(error)
            worker.kill()
        except OtherRelease as error:
            why = str(error)
            worker.kill()
            raise
        finally:
            for watcher in watchers:
                watcher.cancel()
            served = bool(self._worker)
            self._worker = None
            self._stats = None
            if self.state != "asleep":
                self._lose_worker(why, served)
            stopping = asyncio.create_task(worker.stop(saving=served or self.state == "asleep"))
            stopping.add_done_callback(lambda _: self.worker_gone.set())
            stopping.add_done_callback(lambda _: self._holds.note_exit())
            ending = await asyncio.shield(stopping)
        return why or ending

    async def _start_worker(self) -> WorkerProcess:
        """Starts a process, once no hold is in force."""
        self.loading = protocol.Loading(stage=self._holds.reason or "starting", fraction=0.0)
        await self._holds.lifted()
        self._holds.note_start()
        try:
            if self.before_start:
                await self.before_start()
            return await WorkerProcess.start(self._command)
        except BaseException:
            self._holds.note_exit()
            raise

    async def _give_way_to_holds(self, worker: WorkerProcess) -> None:
        """Has the worker save and exit for a hold. Another starts when the hold ends."""
        holds = self._holds
        while True:
            if not holds.reason:
                self._send_kept()
                await holds.changed()
            elif self._has_work_in_flight() and not holds.urgent:
                await asyncio.sleep(DRAIN_CHECK_SECONDS)
            else:
                break
        if self.state == "asleep":
            return
        worker.hang_up()
        self._worker = None
        self.start_asleep()
        self._wanted.set()
        self._drop_questions()
        for job in list(self.jobs.values()):
            if job.record.stage != "queued":
                self.fail_job(job, f"{holds.reason}; try again")

    def _has_work_in_flight(self) -> bool:
        return bool(self._worker and (self._questions or self.jobs.keys() - self._kept))

    def _send_kept(self) -> None:
        for job in self.jobs.values():
            if self._worker and job.request.id in self._kept:
                self._worker.send(job.request)
        self._kept.clear()

    async def _return_to_gpu(self, free_bytes: int) -> None:
        if await self._gpu.await_gpu(free_bytes, is_idle=lambda: not self.jobs):
            log.info("the GPU can take the model now, so the engine restarts once requests pause")
            self._outdated = True

    def _lose_worker(self, why: str, served: bool) -> None:
        """Fails the jobs and questions of a worker that has gone. A job that it had not begun
        gets one more worker."""
        self.state = "restarting" if self.ready else "loading"
        self._awake.set()
        why = why or "the engine stopped unexpectedly and is restarting; try again"
        self.failure = why
        for job in list(self.jobs.values()):
            if served and job.record.stage == "queued" and not job.outlived_worker:
                job.outlived_worker = True
            else:
                self.fail_job(job, why)
        self._drop_questions()

    def _drop_questions(self) -> None:
        while self._questions:
            self._questions.popitem()[1].set_result(None)

    def _handle(self, worker: WorkerProcess, event: protocol.Event) -> None:
        match event:
            case protocol.Token() | protocol.Progress() | protocol.Finished():
                if job := self.jobs.get(event.id):
                    job.deliver(event)
                    if job.finished.done():
                        self.jobs.pop(event.id, None)
                if isinstance(event, protocol.Finished) and event.reason != "error" and self.on_gpu:
                    self._gpu.note_success()
            case protocol.WantPixels():
                job = self.jobs.get(event.id)
                if job and job.on_want:
                    job.on_want(event.index)
            case protocol.Stats():
                self._stats = event
                self._stats_arrived.set()
            case protocol.Holdings() | protocol.Configured() | protocol.RoutingTrace():
                if answer := self._questions.pop(event.id, None):
                    answer.set_result(event)
            case protocol.Outdated() if not self._outdated:
                log.warning("%s", event.reason)
                self._outdated = True
            case protocol.Loading():
                if event.stage != self.loading.stage:
                    log.info("loading: %s", event.stage)
                self.loading = event
            case protocol.Ready():
                for note in event.notes:
                    log.info("%s", note)
                if self.ready and self.ready.device != event.device:
                    log.warning("now on %s instead of %s", event.device, self.ready.device)
                self.state = "ready"
                self.ready = event
                self._worker = worker
                self.used_at = time.monotonic()
                self._awake.set()
                self._kept.clear()
                if self._set_aside:
                    worker.send(protocol.SetAside(id=self.new_id(), nbytes=self._set_aside))
                for job in self.jobs.values():
                    worker.send(job.request)
