"""The running gateway's parts, as its routes see them."""

from dataclasses import dataclass
from typing import Any

import msgspec

from moe_gateway.config.settings import Settings
from moe_gateway.served_model import ServedModel
from moe_gateway.supervisor import Supervisor


@dataclass
class Service:
    settings: Settings
    model: ServedModel
    supervisor: Supervisor

    async def status(self) -> dict[str, Any]:
        """The one snapshot that every display reads. What is not known yet is None."""
        stats, supervisor = await self.supervisor.stats(), self.supervisor
        model, ready, loading = self.model, supervisor.ready, supervisor.loading
        return {
            "state": supervisor.state,
            "loading": None if supervisor.state == "ready" else _fields(loading),
            "model": {
                "name": model.name,
                "path": model.shown_path,
                "architecture": model.architecture,
            },
            "device": ready.device if ready else None,
            "context": ready.context if ready else None,
            "notes": ready.notes if ready else [],
            "requests": len(supervisor.jobs),
            "restarts": supervisor.restarts,
            "worker_pid": supervisor.worker_pid,
            "engine": _fields(stats) if stats else None,
        }


def _fields(message: msgspec.Struct) -> dict[str, Any]:
    return {key: value for key, value in msgspec.to_builtins(message).items() if key != "type"}
