"""/v1/models, with OpenAI's fields and Anthropic's."""

import asyncio
import time

from moe_gateway.json_input import Json
from moe_gateway.library.entry import Entry, described
from moe_gateway.serving.deployments import Deployments
from moe_gateway.serving.traits import sees


async def with_details(entry: Entry) -> Entry:
    """Adds what the model's file says now. The configured model's entry has only its names."""
    return await asyncio.to_thread(described, entry)


async def servable(deployments: Deployments) -> list[Entry]:
    """The default, and then the other models that can be served."""
    default = await with_details(deployments.default)
    others = (e for e in await deployments.entries() if e.path != default.path and not e.problem)
    return [default, *others]


async def list_models(deployments: Deployments, created: int) -> Json:
    data = [await _describe(deployments, entry, created) for entry in await servable(deployments)]
    return {"object": "list", "data": data, "has_more": False}


async def show_model(deployments: Deployments, name: str, created: int) -> Json:
    """Describes the model that a request with this name would get."""
    entry = await with_details(await deployments.resolve(name))
    return await _describe(deployments, entry, created)


async def _describe(deployments: Deployments, entry: Entry, created: int) -> Json:
    context = deployments.context_of(entry)  # under each name that clients look for
    inputs = ["text", "image"] if await sees(deployments, entry) else ["text"]
    return {
        "id": entry.name,
        "aliases": entry.aliases,
        "object": "model",
        "created": created,
        "owned_by": "moe-gateway",
        "type": "model",
        "lifecycle": "active",
        "display_name": entry.name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created)),
        "context_length": context,
        "max_model_len": context,
        "max_input_tokens": context,
        "max_tokens": context,
        "architecture": {"input_modalities": inputs, "output_modalities": ["text"]},
        "meta": {"n_ctx": context, "n_ctx_train": entry.trained_context or context},
    }
