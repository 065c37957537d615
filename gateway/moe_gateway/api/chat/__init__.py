"""OpenAI's chat completions."""

from moe_gateway.api.chat.request import ChatRequest
from moe_gateway.api.chat.writer import ChatWriter
from moe_gateway.api.exchange import Reply
from moe_gateway.planning import Planner


def create(planner: Planner, request: ChatRequest) -> Reply:
    top_logprobs = request.top_logprobs if request.logprobs or request.top_logprobs else None
    controls = request.controls(request.max_completion_tokens, top_logprobs)
    plan = planner.chat(request.conversation(), controls)
    return Reply(plan, ChatWriter(planner.model, request.stream_options), request.stream)
