"""The life of one request, from its submission to its end, whatever delivers its reply."""

import asyncio
import logging
from collections.abc import Iterator

from moe_engine.protocol import Progress, Token
from moe_gateway.replies import ToolCall
from moe_gateway.serving.deployment import Deployment
from moe_gateway.serving.log_recorder import LogRecorder
from moe_gateway.serving.pixel_source import PixelSource
from moe_gateway.serving.prepared_request import PreparedRequest
from moe_gateway.serving.reply_stream import Done, Event, Failed, ReplyStream
from moe_gateway.serving.request_budget import RequestBudget, Share
from moe_gateway.serving.request_cost import ReplyMeter
from moe_gateway.serving.session_recorder import SessionRecorder
from moe_gateway.sessions.caller import Caller
from moe_gateway.status.snapshot import Monitor
from moe_gateway.workers.record import JobEvent

log = logging.getLogger(__name__)

DISPLACED = "the queue is full, and this key had the most requests in it; try again"
_REPLY_TOO_LARGE = (
    "the reply has outgrown the memory for requests; ask for fewer tokens or log-probabilities"
)


class RequestRun:
    """Holds a request's turn in its session, its job at the engine, and its entries in the status
    and the request log.

    Making one submits the request, and `close` cancels it unless it has ended. A `streamed` reply
    is not kept, so its events are refunded as they are read.
    """

    def __init__(
        self,
        deployment: Deployment,
        monitor: Monitor,
        prepared: PreparedRequest,
        caller: Caller,
        budget: RequestBudget,
        share: Share,
        streamed: bool,
        logged: LogRecorder,
    ) -> None:
        supervisor = deployment.supervisor
        vocabulary = deployment.model.tokenizer.vocabulary
        self.result: Done | Failed | None = None  # the last event, once it has been read
        self._supervisor = supervisor
        self._budget = budget
        self._share = share
        self._streamed = streamed
        self._logged = logged
        self._meter = ReplyMeter(prepared.options.sampling, vocabulary)
        self._recorder = SessionRecorder(
            deployment.sessions, caller, prepared, vocabulary.end_tokens
        )

        self._job = supervisor.submit(prepared.command(supervisor.new_id(), self._recorder.owner))
        self._job.on_event = self._arrive
        self._pixels = PixelSource(deployment, self._job, prepared.images)
        share.displace = lambda: supervisor.fail_job(self._job, DISPLACED)

        self.finished = self._job.finished  # the engine has, though the client may still be reading
        self.record = self._job.record
        self.record.observers.append(self._recorder)
        self._recorder.session.model = deployment.model.name
        monitor.follow(self.record, share.tenant)
        logged.begin(deployment.model, prepared, self.record, self._recorder.session)
        self._reply_stream = ReplyStream(prepared, self.record, vocabulary)
        if prepared.keystroke:
            deployment.editors.add(supervisor, self._job, prepared.keystroke, logged.arrived_at)

    async def wait(self) -> None:
        """Returns once there is something to `read`."""
        await self._job.wait()

    async def gather(self, seconds: float) -> None:
        """Lets tokens pile up for this long, unless some are waiting or none are being decoded."""
        if self.record.stage == "decoding" and not self._job.has_backlog:
            await asyncio.wait([self._job.finished], timeout=seconds)

    def read(self, most: int) -> Iterator[Event]:
        """Translates up to `most` of the engine's unread events, each only when it is asked for."""
        for job_event, encoded_bytes in self._job.read(most):
            if self._streamed and isinstance(job_event, Token):
                self._budget.refund(self._share, encoded_bytes)
            if self.result:
                continue
            if isinstance(job_event, Token):
                self._recorder.add_token(job_event.token)
            for event in self._reply_stream.feed(job_event):
                if isinstance(event, Done | Failed):
                    self._conclude(event)
                else:
                    self._recorder.add_to_reply(event)
                    self._logged.add_to_reply(event)
                if isinstance(event, ToolCall) and event.problem:
                    log.info("the model's arguments for a tool do not fit its schema")
                yield event
            if self._reply_stream.is_complete:
                self._supervisor.end_job(self._job)

    def close(self) -> None:
        """Cancels the job unless it has finished, and ends the record and the session's turn."""
        self._supervisor.release(self._job)
        self._job.on_event = None
        self._pixels.close()
        self._share.displace = None
        self.record.end("failed" if isinstance(self.result, Failed) else "cancelled")
        if not isinstance(self.result, Done):
            self._recorder.finish(self.record, None)
        self._logged.finish(self.result)

    def _conclude(self, result: Done | Failed) -> None:
        self.result = result
        self._logged.finish(result)
        if isinstance(result, Done):  # before the client hears the end, and asks again
            self._recorder.finish(self.record, result)

    def _arrive(self, event: JobEvent, encoded_bytes: int) -> None:
        if isinstance(event, Progress):
            self._budget.refund(self._share, self._pixels.drop_covered(event.cached_tokens))
        self._logged.add_to_output(event)
        self._charge(event, encoded_bytes)

    def _charge(self, event: JobEvent, encoded_bytes: int) -> None:
        """Charges an arriving event to the budget, and cancels a reply that no longer fits."""
        share = self._share
        share.displace = None
        share.growing = not self._job.finished.done()
        if not share.growing:
            return
        if not self._budget.grow(share, self._meter.bytes_of(event, encoded_bytes)):
            self._supervisor.cancel_job(self._job, _REPLY_TOO_LARGE)
