"""The running gateway's parts, as its routes see them."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from moe_engine.errors import UserError
from moe_gateway.config.settings import Settings
from moe_gateway.job import Job
from moe_gateway.served_model import ServedModel
from moe_gateway.sessions.registry import Sessions
from moe_gateway.sessions.session import Session
from moe_gateway.status.snapshot import Monitor
from moe_gateway.supervisor import NOT_RUNNING, Supervisor


@dataclass
class Service:
    settings: Settings
    model: ServedModel
    supervisor: Supervisor
    sessions: Sessions
    monitor: Monitor = field(default_factory=Monitor, kw_only=True)

    async def status(self) -> dict[str, Any]:
        """The one snapshot that every display reads. What is not known yet is None."""
        supervisor = self.supervisor
        changing = await self.monitor.snapshot(supervisor, self.settings)
        model, ready, loading = self.model, supervisor.ready, supervisor.loading
        return {
            "state": supervisor.state,
            "loading": None if supervisor.state in ("ready", "asleep") else _fields(loading),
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
            "confinement": ready.confinement if ready else [],
            "worker_pid": supervisor.worker_pid,
            **changing,
        }

    async def describe_sessions(self, name: str | None) -> dict[str, Any]:
        """All of them, the most recent first, or the one named."""
        holdings = await self.supervisor.holdings()
        described = []
        for session in [self.sessions.named(name)] if name else self.sessions.recent_first():
            stages = {job.stage for job in self._jobs_of([session])}
            state = next((s for s in ("decoding", "reading", "queued") if s in stages), "idle")
            held = holdings.get(session.id)
            described.append(session.describe() | {"state": state, "held": held and _fields(held)})
        return {"sessions": described}

    def cancel_session(self, name: str) -> dict[str, Any]:
        jobs = self._jobs_of(self.sessions.family(self.sessions.named(name)))
        self.supervisor.fail_jobs("the request was cancelled with moe-ctl", jobs)
        return {"cancelled": len(jobs)}

    async def drop_session(self, name: str | None) -> dict[str, Any]:
        """With its subagents; None drops all. One that the engine could not drop stays listed."""
        sessions = self.sessions
        gone = sessions.recent_first() if name is None else sessions.family(sessions.named(name))
        for session in [None] if name is None else gone:
            jobs = self._jobs_of([session] if session else gone)
            self.supervisor.fail_jobs("the session was dropped with moe-ctl", jobs)
            if not await self.supervisor.drop(session.id if session else None):
                raise UserError(NOT_RUNNING)
            if erased := sessions.forget(session):
                await erased
        return {"dropped": [session.id for session in gone]}

    def _jobs_of(self, sessions: list[Session]) -> list[Job]:
        ids = {session.id for session in sessions}
        return [job for job in self.supervisor.jobs.values() if job.request.owner.session in ids]


def _fields(message: msgspec.Struct) -> dict[str, Any]:
    return {key: value for key, value in msgspec.to_builtins(message).items() if key != "type"}
