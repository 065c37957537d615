"""All sessions. They are hints for accounting, fairness and eviction: caches match by prefix."""

import asyncio
import secrets
import time

from moe_engine.errors import UserError
from moe_gateway.sessions.caller import Caller
from moe_gateway.sessions.outline import Outline
from moe_gateway.sessions.session import Session
from moe_gateway.sessions.store import SessionStore
from moe_gateway.sessions.turns import Turn, TurnIndex

MOST_SESSIONS = 200
MOST_BYTES = 16 << 20


class Sessions:
    """Use it from the event loop only, `recall` aside."""

    def __init__(self, store: SessionStore | None, context: int) -> None:
        self._store, self._context = store, context
        self._all = {session.id: session for session in (store.load() if store else ())}
        self._sizes = {id: session.nbytes for id, session in self._all.items()}
        self._reindex()

    def recent_first(self) -> list[Session]:
        return sorted(self._all.values(), key=lambda session: -session.used_at)

    def recall(self, place: bytes, reasoning: bytes) -> Turn | None:
        return self._turns.recall(place, reasoning)

    def identify(self, caller: Caller, outline: Outline) -> Session:
        id = caller.session_id(caller.name) or self._by_prefix(caller, outline)
        if id not in self._all:
            now = time.time()
            self._all[id] = Session(
                id=id,
                scope=caller.scope,
                client=caller.client,
                name=caller.name,
                parent=caller.session_id(caller.parent),
                started_at=now,
                used_at=now,
            )
        return self._all[id]

    def named(self, name: str) -> Session:
        """By our id or the client's own, or by the start of either."""
        name, sessions = name.strip(), self.recent_first()
        found = [s for s in sessions if name and name in (s.id, s.name)] or [
            s for s in sessions if name and (s.id.startswith(name) or s.name.startswith(name))
        ]
        if len(found) != 1:
            count = f"{len(found)} sessions begin" if found else "no session begins"
            raise UserError(f"{count} with {name[:80]!r}; take an id from `moe-ctl sessions`")
        return found[0]

    def family(self, session: Session) -> list[Session]:
        """It and its subagents."""
        members = {session.id: session}
        while more := {
            s.id: s for s in self._all.values() if s.parent in members and s.id not in members
        }:
            members |= more
        return list(members.values())

    def update(self, session: Session, turns: list[Turn]) -> None:
        """After a request, unless the session was dropped meanwhile."""
        if self._all.get(session.id) is not session:
            return
        if session.remember(turns, 2 * self._context):
            self._reindex()
        for turn in turns:
            self._turns.add(turn)
        self._sizes[session.id] = session.nbytes
        if self._store:
            self._store.save(session)
        while len(self._all) > MOST_SESSIONS or sum(self._sizes.values()) > MOST_BYTES:
            older = self.recent_first()[len(self._all) // 4 :]
            self.forget(min(older, key=lambda s: (s.requests > 1, s.used_at)))

    def forget(self, session: Session | None) -> asyncio.Future[None] | None:
        """None forgets all. The result is done once the files are gone."""
        for gone in [session] if session else list(self._all.values()):
            self._all.pop(gone.id, None)
            self._sizes.pop(gone.id, None)
        self._reindex()
        if not self._store:
            return None
        return asyncio.wrap_future(self._store.erase(session.id if session else None))

    def _by_prefix(self, caller: Caller, outline: Outline) -> str:
        unnamed = [s for s in self._all.values() if s.scope == caller.scope and not s.name]
        scored = [(s.outline.likeness(outline), s.used_at, s.id) for s in unnamed]
        likeness, _, id = max(scored, default=(0, 0, ""))
        return id if likeness else secrets.token_hex(6)

    def _reindex(self) -> None:
        oldest_first = self.recent_first()[::-1]
        self._turns = TurnIndex(turn for session in oldest_first for turn in session.turns)
