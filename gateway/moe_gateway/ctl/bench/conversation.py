"""A whole agent conversation: a long prompt and ten follow-ups, each with a reply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moe_gateway.ctl.bench.client import Client
from moe_gateway.ctl.bench.prompts import Prompts
from moe_gateway.ctl.bench.traffic import disk_use, draft_use
from moe_gateway.ctl.bench.workload import GREEDY, Run, digest, refuse_cached

FIRST_PROMPT = 12_000
FOLLOW_UPS = (40, 300, 1500, 120, 4000, 60, 800, 250, 2000, 500)
REPLY = 150


@dataclass(frozen=True)
class Lengths:
    """The new tokens of each turn. All keep their proportion to the first prompt."""

    prompt: int = FIRST_PROMPT

    @property
    def follow_ups(self) -> list[int]:
        return [self._scaled(tokens) for tokens in FOLLOW_UPS]

    @property
    def reply(self) -> int:
        return self._scaled(REPLY)

    def _scaled(self, tokens: int) -> int:
        return max(2, tokens * self.prompt // FIRST_PROMPT)


class TurnTimes(NamedTuple):
    first_token_seconds: float
    decode_seconds: float


def converse(client: Client, prompts: Prompts, lengths: Lengths) -> Run:
    """Times the conversation, with no pause between its turns."""
    before = client.status()
    prompt = prompts.fresh(lengths.prompt)
    replies = [client.complete(prompt, lengths.reply, GREEDY)]
    refuse_cached(replies[0].cached_tokens, prompts)
    for tokens in lengths.follow_ups:
        prompt = prompts.continued(prompt, replies[-1], tokens)
        replies.append(client.complete(prompt, lengths.reply, GREEDY))
    turns = [TurnTimes(reply.first_token_seconds, reply.decode_seconds) for reply in replies]
    after = client.status()
    return {
        **totals(turns),
        "tokens": replies[-1].prompt_tokens + replies[-1].completion_tokens,
        **disk_use(before, after),
        **draft_use(before, after, sum(reply.completion_tokens for reply in replies)),
        "output_sha256": digest(*replies),
    }


def totals(turns: Sequence[TurnTimes]) -> Run:
    parts = {
        "first_prompt_seconds": turns[0].first_token_seconds,
        "follow_ups_seconds": sum(turn.first_token_seconds for turn in turns[1:]),
        "decoding_seconds": sum(turn.decode_seconds for turn in turns),
    }
    return {"whole_seconds": sum(parts.values()), **parts, "turns": list(turns)}
