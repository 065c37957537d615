"""The speeds of a short benchmark, beside those that `moe-ctl plan` gives for it."""

import functools
from dataclasses import dataclass
from pathlib import Path

import msgspec

from moe_engine.planning.forecast import StatedHardware, make_forecast
from moe_gateway.config.settings import Settings
from moe_gateway.ctl.bench.prompts import CodePrompts
from moe_gateway.ctl.check.own_gateway import OwnGateway
from moe_gateway.ctl.check.result import Result
from moe_gateway.ctl.plan.report import describe
from moe_gateway.serving.own_memory import headroom_bytes

PROMPT_SECONDS = 15
DECODE_SECONDS = 8
SLOW_SHARE = 0.5  # of the plan's speed
# Drafts change no token, and their gain depends on the text, so it could hide a slow machine.
WITHOUT_DRAFTS: dict[str, object] = {"engine.draft_tokens": 0}


@dataclass(frozen=True)
class SpeedPlan:
    prompt_tokens: int
    decode_tokens: int
    prompt_tok_s: float
    decode_tok_s: float


def plan_speeds(path: Path, settings: Settings) -> SpeedPlan:
    """Sizes the benchmark for this machine, and forecasts its speeds. No engine may be running."""
    engine = msgspec.structs.replace(settings.for_engine(str(path), 0), draft_tokens=0)
    headroom = functools.partial(headroom_bytes, settings)
    usual = describe("", make_forecast(engine, headroom, StatedHardware(), {}))
    most = min(usual["tokens"], usual["context"] // 2)
    tokens = min(max(round(usual["prompt_tok_s"] * PROMPT_SECONDS), 1024), most)
    rates = {name: rate["bytes_s"] for name, rate in usual["rates"].items()}
    engine = msgspec.structs.replace(engine, context=tokens)  # which is then the prompt's length
    plan = describe("", make_forecast(engine, headroom, StatedHardware(rates=rates), {}))
    decoded = min(max(round(plan["decode_tok_s"] * DECODE_SECONDS), 16), 256, most // 2)
    return SpeedPlan(tokens, decoded, plan["prompt_tok_s"], plan["decode_tok_s"])


def check_speeds(gateway: OwnGateway, plan: SpeedPlan) -> list[Result]:
    text = CodePrompts().fresh(2 * plan.prompt_tokens)
    tokens = gateway.post("/tokenize", {"content": text})["tokens"][: plan.prompt_tokens]
    reply = gateway.client.complete(tokens, plan.decode_tokens + 1, {"temperature": 0})
    return [
        _judge("prompt", len(tokens), reply.first_token_seconds, plan.prompt_tok_s),
        _judge("decode", reply.completion_tokens - 1, reply.decode_seconds, plan.decode_tok_s),
    ]


def _judge(name: str, tokens: int, seconds: float, planned: float) -> Result:
    speed = tokens / seconds
    detail = f"{speed:,.1f} tok/s over {tokens:,} tokens; the plan says {planned:,.1f}"
    figures = {"tok_s": speed, "planned_tok_s": planned, "tokens": tokens}
    if speed < SLOW_SHARE * planned:
        return Result(name, "warn", f"{detail}; see moe-ctl doctor", figures)
    return Result(name, "ok", detail, figures)
