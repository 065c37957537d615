"""The table of routes, and what all of them share."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from moe_gateway.api import chat, completions, infill, llama, lm_studio, messages, ollama, responses
from moe_gateway.api.chat.request import ChatRequest
from moe_gateway.api.errors import (
    REFUSALS,
    ApiError,
    ErrorBody,
    json_response,
    openai_error_body,
    refusal_for,
)
from moe_gateway.api.front_page import greeting_programs
from moe_gateway.api.guards import Guards
from moe_gateway.api.handlers import Handler, LibraryHandler, PromptHandler, TokenizerHandler
from moe_gateway.api.intake import Intake
from moe_gateway.api.markdown import markdown_route
from moe_gateway.api.messages.request import MessagesRequest
from moe_gateway.api.messages.writer import error_body as messages_error_body
from moe_gateway.api.model_list import list_models, show_model
from moe_gateway.api.not_found import why_not_found
from moe_gateway.api.ollama import models as ollama_models
from moe_gateway.api.ollama.request import GenerateRequest, OllamaRequest
from moe_gateway.api.ollama.writer import error_body as ollama_error_body
from moe_gateway.api.places import Places
from moe_gateway.api.refusals import RefusalWatch
from moe_gateway.api.responses.request import ResponsesRequest
from moe_gateway.chat_page import page_routes
from moe_gateway.json_input import Json
from moe_gateway.serving.deployments import Deployments
from moe_gateway.serving.request_budget import RequestBudget
from moe_gateway.serving.service import Service
from moe_gateway.status.metrics import CONTENT_TYPE, exposition

_HANDLERS: dict[str, Handler] = {
    "/v1/chat/completions": PromptHandler(ChatRequest, chat.create, waiting=chat.waiting),
    "/v1/completions": PromptHandler(
        completions.CompletionRequest, completions.create, waiting=completions.waiting
    ),
    "/v1/responses": PromptHandler(ResponsesRequest, responses.create, waiting=responses.waiting),
    "/v1/responses/input_tokens": PromptHandler(
        ResponsesRequest, responses.count_tokens, lambda tokens, _: responses.token_count(tokens)
    ),
    "/v1/messages": PromptHandler(MessagesRequest, messages.create, waiting=messages.waiting),
    "/v1/messages/count_tokens": PromptHandler(
        MessagesRequest, messages.count_tokens, lambda tokens, _: {"input_tokens": tokens}
    ),
    "/completion": PromptHandler(llama.NativeRequest, llama.complete, waiting=llama.waiting),
    "/infill": PromptHandler(infill.InfillRequest, infill.complete, waiting=llama.waiting),
    "/v1/fim/completions": PromptHandler(
        infill.FimRequest, infill.complete_as_chat, waiting=infill.waiting_as_chat
    ),
    "/apply-template": PromptHandler(ChatRequest, chat.apply_template),
    "/tokenize": TokenizerHandler(llama.TokenizeRequest, llama.tokenize),
    "/detokenize": TokenizerHandler(llama.DetokenizeRequest, llama.detokenize),
    "/api/chat": PromptHandler(
        OllamaRequest, ollama.chat, waiting=ollama.waiting, shortcut=ollama.load_or_unload
    ),
    "/api/generate": PromptHandler(
        GenerateRequest, ollama.generate, waiting=ollama.waiting, shortcut=ollama.load_or_unload
    ),
    "/api/show": LibraryHandler(ollama_models.ShowRequest, ollama_models.show),
}
# llama-server serves these too, so clients whose base URL lacks /v1 work there.
_HANDLERS |= {path: _HANDLERS[f"/v1{path}"] for path in ("/chat/completions", "/responses")}
_HANDLERS["/completions"] = _HANDLERS["/completion"]
# LM Studio's own routes take OpenAI's requests.
_HANDLERS |= {f"/api/v0{p}": _HANDLERS[f"/v1{p}"] for p in ("/chat/completions", "/completions")}

# By the start of the path, since guards refuse a request before it is routed. The first counts.
_ERROR_BODIES: dict[str, ErrorBody] = {
    "/v1/messages": messages_error_body,
    "/api/v0/": openai_error_body,
    "/api/": ollama_error_body,
    "": openai_error_body,
}


def build_app(service: Service, budget: RequestBudget) -> ASGIApp:
    server = service.settings.server
    routes = _Routes(service, Intake(service, budget))
    app = Starlette(
        routes=[
            *(routes.post(path, handler) for path, handler in _HANDLERS.items()),
            Route("/v1/models", routes.models),
            Route("/models", routes.models),
            Route("/v1/models/{name:path}", routes.model),
            Route("/api/version", routes.ollama_version),
            routes.listing("/api/tags", ollama_models.tags),
            routes.listing("/api/ps", ollama_models.running),
            routes.listing("/api/v0/models", lm_studio.list_models),
            Route("/api/v0/models/{name:path}", routes.lm_studio_model),
            Route("/props", routes.props),
            Route("/health", routes.health),
            Route("/v1/health", routes.health),
            Route("/status", routes.status),
            Route("/metrics", routes.metrics),
            *([*page_routes(), markdown_route(budget)] if server.chat_page else ()),
        ],
        exception_handlers=dict.fromkeys((*REFUSALS, HTTPException, Exception), _refuse),
    )
    guards = Guards(Places(greeting_programs(app), budget), lambda: service.settings.server)
    paths = {route.path for route in app.routes if isinstance(route, Route)}
    return _with_error_bodies(RefusalWatch(guards, service, paths))


def _with_error_bodies(app: ASGIApp) -> ASGIApp:
    """Leaves the `ErrorBody` of the request's API in `scope["error_body"]`."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        start = next(start for start in _ERROR_BODIES if scope["path"].startswith(start))
        scope["error_body"] = _ERROR_BODIES[start]
        await app(scope, receive, send)

    return respond


class _Routes:
    def __init__(self, service: Service, intake: Intake) -> None:
        self._service = service
        self._intake = intake
        self._started = int(time.time())

    def post(self, path: str, handler: Handler) -> Route:
        async def endpoint(request: Request) -> Any:
            self._need_started()
            return await self._intake.respond(request, handler)

        return Route(path, endpoint, methods=["POST"])

    def listing(self, path: str, describe: Callable[[Deployments], Awaitable[Json]]) -> Route:
        async def endpoint(_: Request) -> Response:
            self._need_started()
            return json_response(await describe(self._service.deployments))

        return Route(path, endpoint)

    async def health(self, _: Request) -> Response:
        """Fails unless a request can be served. A sleep or a switch only makes one wait."""
        deployments = self._service.deployments
        if obstacle := deployments.obstacle:
            raise ApiError(503, obstacle, "unavailable")
        current = deployments.current
        is_default = current.entry.path == deployments.default.path and not deployments.arriving
        if is_default and current.supervisor.state not in ("ready", "asleep"):
            raise self._unavailable()
        return json_response({"status": "ok"})

    async def status(self, request: Request) -> Response:
        access = request.scope["access"]
        status = await self._service.status()
        if not access.sees_all:
            status |= self._service.monitor.view_of(access.tenant)
        for described in status["activity"]["requests"]:
            del described["session"]  # only the control socket names sessions
        return json_response(status)

    async def metrics(self, _: Request) -> Response:
        histograms = self._service.monitor.activity.latencies.registry
        return Response(
            exposition(await self._service.status(), histograms), 200, None, CONTENT_TYPE
        )

    async def props(self, request: Request) -> Response:
        self._need_started()
        name = request.query_params.get("model")
        entry = await self._service.deployments.resolve(name) if name else None
        current = self._service.current
        if entry and entry.path != current.entry.path:
            raise ApiError(400, f"{entry.name} is not loaded; /api/show describes any model")
        context = self._service.deployments.context_of(current.entry)
        return json_response(llama.props(current.model, current.request_settings, context))

    async def models(self, _: Request) -> Response:
        self._need_started()
        return json_response(await list_models(self._service.deployments, self._started))

    async def model(self, request: Request) -> Response:
        self._need_started()
        name = request.path_params["name"]
        return json_response(await show_model(self._service.deployments, name, self._started))

    async def lm_studio_model(self, request: Request) -> Response:
        self._need_started()
        name = request.path_params["name"]
        return json_response(await lm_studio.show_model(self._service.deployments, name))

    async def ollama_version(self, _: Request) -> Response:
        return json_response({"version": ollama_models.VERSION})

    def _need_started(self) -> None:
        """Raises ApiError until the first worker is ready."""
        if not self._service.deployments.has_started:
            raise self._unavailable()

    def _unavailable(self) -> ApiError:
        loading = self._service.current.supervisor.loading
        why = f"the model is loading ({loading.stage}, {loading.fraction:.0%}); try again shortly"
        return ApiError(503, why, "loading")


async def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return refusal_for(error).response(request.scope)
    why = why_not_found(request.scope["path"])
    if error.status_code == 405:
        why = f"the method {request.method} is not allowed on this path"
    response = ApiError(error.status_code, why).response(request.scope)
    response.headers.update(error.headers or {})
    return response
