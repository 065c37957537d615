"""A request's life, from its conversation to its end, without HTTP or an engine."""

import asyncio
import contextlib
import functools

import pytest

from moe_engine import protocol
from moe_engine.sampling.constraints import ConstraintsFactory
from moe_gateway.config.settings import Settings
from moe_gateway.conversation import Conversation, Message, Thinking
from moe_gateway.library.listing import configured_entry
from moe_gateway.replies import Content
from moe_gateway.request_log.entry import LogEntry
from moe_gateway.request_log.log import RequestLog
from moe_gateway.serving.controls import Controls, SamplingOverrides
from moe_gateway.serving.deployment import Deployment
from moe_gateway.serving.log_recorder import LogRecorder
from moe_gateway.serving.model import load_model
from moe_gateway.serving.reply_stream import Done, Failed
from moe_gateway.serving.request_budget import RequestBudget
from moe_gateway.serving.request_builder import RequestBuilder
from moe_gateway.serving.request_run import RequestRun
from moe_gateway.sessions.caller import Caller
from moe_gateway.sessions.registry import Sessions
from moe_gateway.sessions.store import SessionStore
from moe_gateway.status.snapshot import Monitor
from moe_gateway.workers.process import WorkerProcess
from tests.support.gateway.fake_worker import FakeWorkers

QUESTION = Message("user", "Tell me about marmots. " * 5)
CALLER = Caller("scope", name="task")


class Rig:
    def __init__(self, deployment, worker):
        self.deployment = deployment
        self.worker = worker
        self.monitor = Monitor()
        self.budget = RequestBudget(64 << 20, places=2)

    @contextlib.contextmanager
    def run(self, *messages, streamed=True, tenant="tenant", **controls):
        deployment = self.deployment
        recall = deployment.sessions.recall_for(CALLER.name)
        builder = RequestBuilder(deployment.model, deployment.settings, 8192, CALLER.scope, recall)
        conversation = Conversation([QUESTION, *messages], thinking=Thinking(enabled=False))
        self.prepared = builder.chat(conversation, Controls(**controls))
        self.share = self.budget.open(tenant, evict=lambda: None)
        run = RequestRun(
            deployment,
            self.monitor,
            self.prepared,
            CALLER,
            self.budget,
            self.share,
            streamed=streamed,
            logged=LogRecorder(RequestLog(), LogEntry("POST", "/test", "")),
        )
        with contextlib.closing(run):
            yield run

    @property
    def request(self):
        return self.worker.requests[-1]

    @property
    def session(self):
        return self.deployment.sessions.recent_first()[0]

    @property
    def activity(self):
        return self.monitor.activity.describe()

    async def prefills(self, cached=0):
        request = self.request
        done = len(request.prompt)
        await self.worker.says(
            protocol.Progress(id=request.id, cached_tokens=cached, done_tokens=done)
        )

    async def decodes(self, text):
        tokens = self.deployment.model.tokenizer.encode(text, special=True)
        await self.worker.says(*(protocol.Token(id=self.request.id, token=t) for t in tokens))

    async def finishes(self, reason="eos", **fields):
        await self.worker.says(protocol.Finished(id=self.request.id, reason=reason, **fields))


@pytest.fixture(scope="module")
def model(text_model):
    return load_model(text_model, Settings())


@pytest.fixture
def rig(model, text_model, tmp_path, monkeypatch):
    """Opens a `Rig`, on the test's event loop."""
    workers = FakeWorkers()
    monkeypatch.setattr(WorkerProcess, "start", workers.start)
    sessions = Sessions(SessionStore(tmp_path / "sessions", bytes(32)), 8192, saving=False)

    @contextlib.asynccontextmanager
    async def opened():
        async with workers.supervised() as supervisor:
            deployment = Deployment(
                configured_entry(text_model, ""), Settings(), model, supervisor, sessions
            )
            yield Rig(deployment, await workers.next_ready())

    return opened


def on_event_loop(test):
    @functools.wraps(test)
    def run(rig, **parameters):
        async def scenario():
            async with rig() as opened:
                await test(opened, **parameters)

        asyncio.run(scenario())

    return run


@on_event_loop
async def test_the_engine_is_asked_with_the_requests_id_owner_and_sampling(rig):
    sampling = SamplingOverrides(temperature=0.0, seed=7)
    with rig.run(sampling=sampling), rig.run(cached=False):
        first, second = rig.worker.requests
        assert list(rig.deployment.supervisor.jobs) == [first.id, second.id]
    assert first.owner == protocol.Owner(scope="scope", session=rig.session.id)
    assert second.owner.scope not in ("", "scope")
    assert (first.sampling.temperature, first.sampling.seed, first.sampling.top_k) == (0, 7, 20)
    assert second.sampling.temperature == 0.7


@pytest.mark.parametrize(
    "controls", [Controls(response_schema={"type": "object"}), Controls(response_pattern="yes|no")]
)
def test_a_raw_completion_cannot_escape_its_grammar_into_reasoning(model, controls):
    vocabulary = model.tokenizer.vocabulary
    prepared = RequestBuilder(model, Settings(), 8192).completion(["Answer:"], controls)
    command = prepared.command(1, protocol.Owner())
    mask = ConstraintsFactory(vocabulary, len(vocabulary)).create(command).constraint().mask
    word, bit = divmod(vocabulary.special["<think>"], 32)
    assert not mask[word] >> bit & 1


@on_event_loop
async def test_the_reply_the_status_and_the_session_agree(rig):
    with rig.run() as run:
        assert rig.activity["requests"][0]["stage"] == "queued"
        await rig.prefills(cached=10)
        assert rig.activity["requests"][0]["stage"] == "reading"
        await rig.decodes("Hi<|im_end|>")
        assert rig.activity["requests"][0]["output_tokens"] == 3  # though none has been read
        await rig.finishes(cached_tokens=10, prompt_seconds=2, decode_seconds=1)
        *events, done = run.read(100)
        assert rig.session.requests == 1  # before the run is closed
    assert "".join(event.text for event in events if isinstance(event, Content)) == "Hi"
    assert isinstance(done, Done) and run.result is done
    prompt = len(rig.request.prompt)
    for usage in (done, rig.session.total):
        assert (usage.prompt_tokens, usage.cached_tokens, usage.output_tokens) == (prompt, 10, 3)
        assert (usage.prompt_seconds, usage.decode_seconds) == (2, 1)
    totals = rig.activity["totals"]
    assert (totals["read_tokens"], totals["cached_tokens"]) == (prompt - 10, 10)
    assert (totals["output_tokens"], totals["completed"], totals["cancelled"]) == (3, 1, 0)
    assert rig.worker.commands[-1] is rig.request  # no Cancel followed


@on_event_loop
async def test_leaving_early_cancels_the_job_and_keeps_no_turn(rig):
    with pytest.raises(ConnectionError), rig.run():
        await rig.prefills()
        await rig.decodes("Hi")
        raise ConnectionError
    assert rig.worker.commands[-1] == protocol.Cancel(id=rig.request.id)
    assert rig.deployment.supervisor.jobs == {}
    assert (rig.activity["requests"], rig.activity["totals"]["cancelled"]) == ([], 1)
    assert (rig.session.requests, rig.session.total.output_tokens, rig.session.turns) == (1, 2, [])


@on_event_loop
async def test_an_engines_error_fails_the_request(rig):
    with rig.run() as run:
        await rig.finishes("error", detail="the disk failed")
        assert list(run.read(100)) == [Failed("the disk failed")]
    assert (rig.activity["totals"]["failed"], rig.session.requests) == (1, 1)


@on_event_loop
async def test_a_late_count_of_cached_tokens_withdraws_the_miss(rig):
    with rig.run() as run:
        await rig.prefills()
        await rig.decodes("Hi<|im_end|>")
        await rig.finishes()
        list(run.read(100))
    first_miss = rig.session.miss
    known = rig.session.read_tokens
    with rig.run(Message("assistant", "Hi"), Message("user", "More.")) as run:
        assert len(rig.prepared.restored) == 1
        await rig.prefills(cached=0)
        assert "evicted" in rig.session.miss.reason
        await rig.finishes(cached_tokens=known)
        *_, done = run.read(100)
    assert rig.session.miss is first_miss
    assert done.cached_tokens == rig.session.last.cached_tokens == known
    assert rig.activity["totals"]["cached_tokens"] == known


@pytest.mark.parametrize("streamed", [True, False])
@on_event_loop
async def test_only_a_stream_is_refunded_for_what_was_read(rig, streamed):
    with rig.run(streamed=streamed) as run:
        await rig.decodes("Marmots")
        unread = rig.budget.used
        list(run.read(100))
        assert unread > 0
        assert (rig.budget.used < unread) == streamed


@on_event_loop
async def test_a_reply_that_outgrows_the_budget_is_cancelled(rig):
    rig.budget.capacity = 1000
    with rig.run() as run:
        await rig.decodes("Marmots" * 10)
        assert rig.worker.commands[-1] == protocol.Cancel(id=rig.request.id)
        *_, failure = run.read(100)
    assert failure.refused and "outgrown" in failure.message


@on_event_loop
async def test_only_a_queued_request_can_be_displaced(rig):
    with rig.run() as queued, rig.run() as begun:
        await rig.prefills()
        rig.budget.open("another tenant", evict=lambda: None)
        assert (queued.record.outcome, begun.record.outcome) == ("failed", None)
        [failure] = queued.read(100)
    assert "the queue is full" in failure.message
