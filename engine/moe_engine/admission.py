"""Who runs next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from moe_engine.protocol import Owner

MAX_RUNNING = 4


def next_in_line(waiting: Sequence[Owner], running: Iterable[Owner]) -> int:
    """The index of the earliest request among those whose API key, and then whose agent with its
    subagents, has the fewest running. So a burst from one client delays only that client."""
    families = Counter(map(_family, running))
    scopes = Counter(scope for scope, _ in families.elements())
    return min(
        range(len(waiting)), key=lambda i: (scopes[waiting[i].scope], families[_family(waiting[i])])
    )


def _family(owner: Owner) -> tuple[str, str]:
    return owner.scope, owner.parent or owner.session
