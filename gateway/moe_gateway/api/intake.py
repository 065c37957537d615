"""Takes a POST from its first byte to its response, inside the request budget."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from moe_engine.errors import UserError
from moe_engine.host.machine import release_free_memory
from moe_gateway.api.access import Access
from moe_gateway.api.errors import ApiError
from moe_gateway.api.exchange import Exchange, Framer, Reply
from moe_gateway.api.fields.bodies import Fields, decode_body
from moe_gateway.api.handlers import Handler, LibraryHandler, PromptHandler, TokenizerHandler
from moe_gateway.api.json_output import JsonResponse
from moe_gateway.api.refusals import identity_of
from moe_gateway.api.uploads import STEP_BYTES, read_body
from moe_gateway.api.waiting_room import WaitingRoom
from moe_gateway.config.model_settings import every_value
from moe_gateway.config.sizes import format_size
from moe_gateway.images.decoder import DecoderUnavailable
from moe_gateway.images.pictures import NeedsDecoding, RequestImages
from moe_gateway.json_input import Json
from moe_gateway.library.entry import Entry
from moe_gateway.replies import TRIAL_BYTES, NeedsCompiling
from moe_gateway.serving import request_cost
from moe_gateway.serving.deployment import Deployment
from moe_gateway.serving.deployments import Lease
from moe_gateway.serving.log_recorder import LogRecorder
from moe_gateway.serving.request_budget import STALL_SECONDS, RequestBudget, Share
from moe_gateway.serving.request_builder import RequestBuilder
from moe_gateway.serving.request_run import DISPLACED, RequestRun
from moe_gateway.serving.service import Service
from moe_gateway.sessions.caller import Caller, caller_of

# Parsing and rendering stay off the event loop, where they would stall other streams. With two
# threads a small request can pass a large one, and a third is left for the other tenants.
THREADS_PER_TENANT = 2
INTAKE_THREADS = 3
USUAL_BYTES_PER_TOKEN = 4
# These become the prompt's tokens, and are then freed.
_PROMPT_FIELDS = {"messages", "system", "input", "prompt", "images", "context", "suffix"}
_PROMPT_FIELDS |= {"input_prefix", "input_suffix", "input_extra"}

T = TypeVar("T")


@dataclass(frozen=True)
class _Decoded:
    """A request whose body has been read."""

    request: Request
    handler: Handler
    fields: Fields
    body_bytes: int
    text_bytes: int
    images: dict[str, str]  # see `Body`
    intake_bytes: dict[int, int]  # to prepare it, by the limit on its text

    @property
    def share(self) -> Share:
        share: Share = self.request.scope["share"]
        return share

    @property
    def parsed(self) -> object:
        """All that it holds of its body."""
        return self.fields, self.images

    def caller(self) -> Caller:
        access: Access = self.request.scope["access"]
        names = (getattr(self.fields, name, None) for name in ("prompt_cache_key", "metadata"))
        return access.for_caller(caller_of(access.scope, self.request.headers, *names))


class Intake:
    def __init__(self, service: Service, budget: RequestBudget) -> None:
        self._service = service
        self._budget = budget
        self._threads = ThreadPoolExecutor(INTAKE_THREADS, "intake")
        self._thread_quotas = WeakValueDictionary[str, asyncio.Semaphore]()  # by tenant

    async def respond(self, request: Request, handler: Handler) -> ASGIApp:
        """Reads and handles the request, and returns its response. Raises one of `REFUSALS`."""
        deployments = self._service.deployments
        decoded = await self._decode(request, handler)
        entry = await deployments.resolve(getattr(decoded.fields, "model", ""))
        if isinstance(handler, LibraryHandler):
            return JsonResponse(await handler.handle(deployments, entry, decoded.fields))
        shortcut = handler.shortcut if isinstance(handler, PromptHandler) else None
        if shortcut and (answer := await shortcut(deployments, entry, decoded.fields)):
            return JsonResponse(answer)
        lease = deployments.lease(entry)
        try:
            if lease.is_settled:
                return _holding(lease, await self._prepare(decoded, lease))
            prepare = partial(self._prepare_in_turn, decoded, lease)
            return _holding(lease, WaitingRoom(prepare, _waiting_framer(decoded, entry)))
        except BaseException:
            lease.release()
            raise

    async def _decode(self, request: Request, handler: Handler) -> _Decoded:
        """Reads and parses the body. Its model is not known until then, so the loaded one's context
        stands in."""
        service = self._service
        share: Share = request.scope["share"]
        most_text = request_cost.text_limit(service.deployments.context_of(service.current.entry))
        body = await read_body(request, self._budget, service.settings.server.max_body, most_text)
        size = len(body)
        estimate = partial(self._off_loop, share, request_cost.intake_bytes, body)
        estimates = {most_text: await estimate(most_text, self._budget.largest)}
        await self._reserve_intake(share, estimates[most_text], in_use=size)
        widest = request_cost.text_limit(max(every_value(service.settings, "model.context")))
        if min(size, widest) > most_text:
            estimates[widest] = await estimate(widest, sys.maxsize)
        try:
            fields, text_bytes, images = await self._off_loop(
                share, decode_body, body, handler.kind, request_cost.LEAST_TEXT_BYTES
            )
        finally:
            _tidy_up_after(size)
        return _Decoded(request, handler, fields, size, text_bytes, images, estimates)

    async def _prepare_in_turn(self, decoded: _Decoded, lease: Lease) -> ASGIApp:
        """Waits for the model like a queued request, with only the parsed body's memory."""
        share = decoded.share
        parsed = await self._off_loop(share, request_cost.object_bytes, decoded.parsed)
        self._budget.accept(share, parsed)
        share.displace = partial(lease.refuse, DISPLACED)
        logged = decoded.request.scope["entry"]
        logged.model = lease.entry.name
        logged.session = identity_of(decoded.caller())
        cancel = partial(lease.refuse, kind=UserError)
        try:
            with self._service.request_log.waiting_for_model(logged, cancel):
                await lease.granted()
        finally:
            share.displace = None
            share.accepted = False
        most_text = request_cost.text_limit(self._service.deployments.context_of(lease.entry))
        estimates = decoded.intake_bytes
        limit = min((limit for limit in estimates if limit >= most_text), default=max(estimates))
        await self._reserve_intake(share, estimates[limit], in_use=parsed)
        return await self._prepare(decoded, lease)

    async def _prepare(self, decoded: _Decoded, lease: Lease) -> ASGIApp:
        """Makes the response of a request whose model is the current one."""
        deployments = self._service.deployments
        deployment = deployments.current
        share = decoded.share
        await deployment.catch_up()
        model = deployment.model
        try:
            caller, result, nbytes = await self._handle(decoded, deployment)
        finally:
            _tidy_up_after(decoded.body_bytes)
        if model.tokenizer is not deployment.model.tokenizer:
            raise ApiError(503, "the model's file has changed; try again")
        self._budget.accept(share, nbytes)
        deployments.keep_alive(lease.entry, decoded.fields.keep_alive_seconds())
        if not isinstance(result, Reply):
            return JsonResponse(result)
        start = partial(
            RequestRun,
            deployment,
            self._service.monitor,
            result.prepared,
            replace(caller, scope=result.prepared.scope),
            self._budget,
            share,
            streamed=result.stream,
            logged=LogRecorder(self._service.request_log, decoded.request.scope["entry"]),
        )
        return Exchange(result, _running(lease, start))

    async def _reserve_intake(self, share: Share, nbytes: int, in_use: int) -> None:
        most = self._budget.largest
        if nbytes > most:
            raise ApiError(
                413,
                f"the request would take more than {format_size(most)} of memory to read; "
                "send less text, or fewer messages, tools and JSON values",
            )
        await self._budget.reserve(share, nbytes, in_use)

    async def _handle(
        self, decoded: _Decoded, deployment: Deployment
    ) -> tuple[Caller, Reply | Json, int]:
        """Calls the handler. Returns who asked, the handler's result, and the bytes that the result
        keeps."""
        request = decoded.request
        handler = decoded.handler
        assert not isinstance(handler, LibraryHandler)
        fields = decoded.fields
        share = decoded.share
        text_bytes = decoded.text_bytes
        context = self._service.deployments.context_of(deployment.entry)
        most_text = request_cost.text_limit(context)
        caller = decoded.caller()
        request.scope["entry"].session = identity_of(caller)
        self._service.tend()
        recall = deployment.sessions.recall_for(caller.name)
        settings = deployment.request_settings
        model = deployment.model

        images = RequestImages(caller.scope, deployment.decoder.known, decoded.images)

        def work(may_compile: bool) -> tuple[Reply | Json, int]:
            result: Reply | Json
            if isinstance(handler, TokenizerHandler):
                result = handler.handle(model, fields)
            elif text_bytes > most_text:
                tokens = max(text_bytes // USUAL_BYTES_PER_TOKEN, context + 1)
                return handler.if_too_long(tokens, context), 0
            else:
                builder = RequestBuilder(
                    model, settings, context, caller.scope, recall, may_compile, images
                )
                result = handler.handle(builder, fields)
            return result, _kept_bytes(fields, result)

        may_compile = False
        while True:
            try:
                return caller, *await self._off_loop(share, work, may_compile)
            except NeedsDecoding as need:
                try:
                    images.found.update(await deployment.decoder.inspect(need.files))
                except DecoderUnavailable as error:
                    raise ApiError(503, str(error)) from None
            except NeedsCompiling:
                await self._reserve_trial(share, decoded.parsed)
                may_compile = True

    async def _reserve_trial(self, share: Share, request: object) -> None:
        """Adds what trying out a new grammar takes. Only the parsed request is held meanwhile."""
        parsed = await self._off_loop(share, request_cost.object_bytes, request)
        nbytes = min(max(share.nbytes, parsed + TRIAL_BYTES), self._budget.largest)
        await self._budget.reserve(share, nbytes, in_use=parsed)

    async def _off_loop(self, share: Share, work: Callable[..., T], *arguments: object) -> T:
        """Runs `work` on an intake thread, once the share's tenant may have another."""
        quota = self._thread_quotas.setdefault(share.tenant, asyncio.Semaphore(THREADS_PER_TENANT))
        async with quota:
            return await asyncio.wrap_future(self._threads.submit(work, *arguments))


def _waiting_framer(decoded: _Decoded, entry: Entry) -> Framer | None:
    handler = decoded.handler
    waiting = handler.waiting if isinstance(handler, PromptHandler) else None
    streams = getattr(decoded.fields, "stream", False)
    return waiting(entry.name, decoded.fields) if waiting and streams else None


def _holding(lease: Lease, response: ASGIApp) -> ASGIApp:
    """The response, which releases the lease however it ends."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await response(scope, receive, send)
        finally:
            lease.release()

    return respond


@contextlib.contextmanager
def _running(lease: Lease, start: Callable[[], RequestRun]) -> Iterator[RequestRun]:
    """Runs the request. A client that does not read its finished reply holds up no other model."""
    loop = asyncio.get_running_loop()
    with contextlib.closing(start()) as run:
        run.finished.add_done_callback(lambda _: loop.call_later(STALL_SECONDS, lease.release))
        yield run


def _tidy_up_after(body_bytes: int) -> None:
    if body_bytes > STEP_BYTES:
        release_free_memory()


def _kept_bytes(fields: Fields, result: Reply | Json) -> int:
    if not isinstance(result, Reply):
        return request_cost.object_bytes(result)
    names = (name for name in fields.__struct_fields__ if name not in _PROMPT_FIELDS)
    prepared = result.prepared
    kept = [prepared.fingerprint, prepared.demands, *(getattr(fields, name) for name in names)]
    return request_cost.queued_bytes(prepared, [*kept, result.kept])
