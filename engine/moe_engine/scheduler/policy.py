"""The scheduler's decisions: who is admitted, who is preempted, and what the next step does.

They are functions of owners, counts, sizes and times, and change nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from moe_engine.protocol import MAX_RUNNING, Owner

MAX_RESIDENT = 8  # requests that hold memory; past MAX_RUNNING they take turns in the steps
MAX_PREEMPTED = 4  # with this many waiting, a key's new requests no longer displace its others
GROWTH_TOKENS = 256  # a request joins others only if all of them have room for this many more

# In company a prefill pauses at the first tile or layer that ends after this long. Others then
# decode for a part of the time that it took, or longer while one of them lacks its first token.
SLICE_SECONDS = 0.4
DECODE_SHARE = 0.2
LEAST_CREDIT_SHARE = 0.01
FIRST_TOKEN_SECONDS = 1.0
# Beside a paused chunk another begins only if it can be this part of the largest, or whole.
SECOND_CHUNK_DIVISOR = 4
AWAITED_SHARE = 0.25  # a request waits for a paused chunk that spares it this part of that chunk
LEAST_SNAPSHOT_GAP = 16  # tokens; to prefill so few again is quicker than a snapshot

REVIEW_SECONDS = 0.25  # between two looks for requests that have waited too long
# How long a request waits for a free place before it is given a turn among the others.
PATIENCE_SECONDS = 2.0
SAME_SESSION_PATIENCE_SECONDS = 30.0
# How long a request decodes before it may lose its memory to an equal. Swapping two requests can
# cost a prefill each, so those that have had a turn swap seldom.
TURN_SECONDS = 2.0
REPEATED_TURN_SECONDS = 30.0


class Waiter(NamedTuple):
    owner: Owner
    seconds: float
    preempted: bool  # it has had a turn


class Resident(NamedTuple):
    owner: Owner
    decode_seconds: float  # since its latest start; 0 during prefill
    resume_seconds: float  # what getting back from its latest preemption took


def next_in_line(waiting: Sequence[Owner], running: Iterable[Owner]) -> int:
    """The index of the earliest request among those whose API key, and then whose agent with its
    subagents, has the fewest running. So a burst from one client delays only that client."""
    shares = _Shares(running)
    return min(range(len(waiting)), key=lambda index: shares.of(waiting[index]))


def fits(nbytes: int, held: Sequence[int], room: int) -> bool:
    """Whether a request may start beside those that hold these bytes. Alone, it may always try."""
    return not held or nbytes + sum(held) <= room


def enough_to_fit(
    nbytes: int, held: Sequence[int], victims: list[int], room: int
) -> list[int] | None:
    """The first few `victims`, which index `held`, without whom a request has a place and fits.
    None if all of them are too few."""
    for count in range(len(victims) + 1):
        leaving = victims[:count]
        staying = [size for index, size in enumerate(held) if index not in leaving]
        if len(staying) < MAX_RESIDENT and fits(nbytes, staying, room):
            return leaving
    return None


def needs_prefill(left: int, by_decode: int, scoring: bool) -> bool:
    """Whether `left` tokens are too many for decode steps, which are quicker for up to `by_decode`
    tokens but cannot score a prompt."""
    if scoring:
        return left > 1
    return left > max(1, by_decode)


def prefill_is_next(prefilling: int, decoding: int, starting: int, decode_credit: float) -> bool:
    """Whether a slice of prefill comes next, given how many requests need each kind of step and
    the seconds of decoding that the last slice still owes. `starting` counts those among the
    decoding that have no token yet."""
    least_credit = -FIRST_TOKEN_SECONDS if starting else 0
    return prefilling > 0 and (decoding == 0 or decode_credit <= least_credit)


def decode_credit(slice_seconds: float, left_over: float) -> float:
    """The seconds of decoding after a slice of prefill. Steps seldom fill them exactly, so what the
    last pause overdrew is taken off. Some are always left, which allows one step."""
    earned = DECODE_SHARE * slice_seconds
    return max(earned + min(left_over, 0), LEAST_CREDIT_SHARE * earned)


def share_rows(left: Sequence[int], rows: int) -> list[int]:
    """How many of a decode step's rows each request gets, given the tokens that each has left.
    All get one, and short prompts have the rest, the earliest first."""
    spare = rows - len(left)
    counts = []
    for tokens in left:
        extra = min(tokens - 1, spare)
        counts.append(1 + extra)
        spare -= extra
    return counts


def snapshot_positions(asked: Iterable[int], done: int, prompt_tokens: int, cut: int) -> list[int]:
    """Those of the positions asked for that are still ahead, and far enough apart. One inside the
    prefill moves back to where that may be cut, so that a resume from it keeps the bits."""
    positions = []
    last = done
    for position in sorted(asked):
        if position < prompt_tokens - 1:
            position -= (position - done) % cut
        if last + LEAST_SNAPSHOT_GAP <= position < prompt_tokens:
            positions.append(position)
            last = position
    return positions


def take_turns(owners: Sequence[Owner]) -> list[int]:
    """The indices of those in the next step. `owners` has the longest without a step first."""
    rest = list(range(len(owners)))
    chosen: list[int] = []
    while rest and len(chosen) < MAX_RUNNING:
        place = next_in_line([owners[i] for i in rest], (owners[i] for i in chosen))
        chosen.append(rest.pop(place))
    return chosen


def overdue(waiters: Sequence[Waiter], running: Sequence[Owner]) -> list[int]:
    """The indices of those that have waited long enough, the most deserving first."""
    sessions = {(owner.scope, owner.session) for owner in running}
    shares = _Shares(running)

    def patience(owner: Owner) -> float:
        served = (owner.scope, owner.session) in sessions
        return SAME_SESSION_PATIENCE_SECONDS if served else PATIENCE_SECONDS

    due = [i for i, waiter in enumerate(waiters) if waiter.seconds >= patience(waiter.owner)]
    return sorted(due, key=lambda i: (shares.of(waiters[i].owner), -waiters[i].seconds))


def victims(waiter: Waiter, residents: Sequence[Resident], preempted: int) -> Iterator[int]:
    """The indices of those that may give up their memory to `waiter`, in the order that they
    should. `preempted` counts the requests that have done so and are still waiting."""
    left = dict(enumerate(residents))
    while True:
        shares = _Shares(resident.owner for resident in left.values())
        allowed = [i for i in left if _gives_way(left[i], waiter, shares, preempted)]
        if not allowed:
            return
        victim = max(allowed, key=lambda i: (shares.of(left[i].owner), left[i].decode_seconds))
        del left[victim]
        yield victim


def _gives_way(resident: Resident, waiter: Waiter, shares: _Shares, preempted: int) -> bool:
    same_key = resident.owner.scope == waiter.owner.scope
    level = 1 if same_key else 0
    lead = shares.of(resident.owner)[level] - shares.of(waiter.owner)[level]
    if lead >= 2:  # the swap makes the shares more even, so it is never undone
        return True
    if lead < 0 or (lead == 0 and not same_key):
        return False
    if same_key and not waiter.preempted and preempted >= MAX_PREEMPTED:
        return False
    turn = REPEATED_TURN_SECONDS if waiter.preempted else TURN_SECONDS
    return resident.decode_seconds >= max(turn, resident.resume_seconds)


class _Shares:
    def __init__(self, running: Iterable[Owner]) -> None:
        self._families = Counter(map(_family, running))
        self._scopes = Counter(scope for scope, _ in self._families.elements())

    def of(self, owner: Owner) -> tuple[int, int]:
        """How many requests its API key has running, and how many its agent and subagents have."""
        return self._scopes[owner.scope], self._families[_family(owner)]


def _family(owner: Owner) -> tuple[str, str]:
    return owner.scope, owner.parent or owner.session
