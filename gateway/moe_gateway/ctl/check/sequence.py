"""Runs the checks in an order that needs only one engine's memory at a time."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from moe_engine.errors import UserError
from moe_engine.model_file.header import read_gguf
from moe_gateway.config.settings import Settings
from moe_gateway.ctl.check import scoring, speed
from moe_gateway.ctl.check.agent_turn import check_agent_turn
from moe_gateway.ctl.check.own_gateway import OwnGateway, own_gateway
from moe_gateway.ctl.check.reference import check_reference
from moe_gateway.ctl.check.result import Result
from moe_gateway.json_input import Json
from moe_gateway.status.wording import size

MOST_WARMING_SECONDS = 30
# One prefill uses each expert once, so a cache of them would only slow it.
ON_CPU = {"engine.device": "cpu", "cache.experts_ram": "1MiB", **speed.WITHOUT_DRAFTS}


def run_checks(path: Path, settings: Settings) -> Iterator[Result]:
    try:
        described = _describe_model(path)
        passage = scoring.passage_for(path, settings)
    except UserError as error:
        yield Result("model", "fail", str(error))
        return
    yield described
    yield from _or_failure("engine", lambda: _check_served(path, settings, passage))
    yield from _or_failure("reference", lambda: [check_reference(path, settings, passage.tokens)])


def _check_served(path: Path, settings: Settings, passage: scoring.Passage) -> Iterator[Result]:
    plan = speed.plan_speeds(path, settings)
    with own_gateway(settings, speed.WITHOUT_DRAFTS | {"model.path": str(path)}) as gateway:
        status = _status_once_warm(gateway)
        yield Result("engine", "ok", _describe_engine(status))
        try:
            scores = scoring.score(gateway, passage)
        except UserError as error:  # as with weights that are not numbers
            yield Result("perplexity", "fail", str(error))
            return
        yield scoring.judge_perplexity(passage, scores)
        yield from _or_failure("tool_call", lambda: check_agent_turn(gateway))
        yield from _or_failure("decode", lambda: speed.check_speeds(gateway, plan))
        if status["device"] == "cpu":
            yield Result("agreement", "n/a", "no GPU is in use")
            return
        try:
            opening = scoring.score(gateway, passage.opening(), following=())
        except UserError as error:
            yield Result("agreement", "fail", str(error))
            return
    yield _check_agreement(path, settings, passage, scores, opening)


def _check_agreement(
    path: Path,
    settings: Settings,
    passage: scoring.Passage,
    on_gpu: scoring.Scores,
    opening: scoring.Scores,
) -> Result:
    try:
        with own_gateway(settings, ON_CPU | {"model.path": str(path)}) as gateway:
            on_cpu = scoring.score(gateway, passage, on_gpu.decoded)
    except UserError as error:
        return Result("agreement", "warn", f"the CPU cannot run the model: {error}")
    return scoring.judge_agreement(passage, on_gpu, opening, on_cpu)


def _or_failure(check: str, run: Callable[[], Iterable[Result]]) -> Iterator[Result]:
    try:
        yield from run()
    except UserError as error:
        yield Result(check, "fail", str(error))


def _status_once_warm(gateway: OwnGateway) -> Json:
    """Waits a while for the expert caches to fill, which would skew the timings."""
    end = time.monotonic() + MOST_WARMING_SECONDS
    while True:
        status = gateway.status()
        if (status["engine"] and not status["engine"]["warming"]) or time.monotonic() > end:
            return status
        time.sleep(0.2)


def _describe_model(path: Path) -> Result:
    """Describes the file by its contents, since its name may be private."""
    file = read_gguf(path)
    by_format = Counter[str]()
    for tensor in file.tensors.values():
        by_format[tensor.format.name] += tensor.nbytes
    formats = ", ".join(name for name, _ in by_format.most_common())
    detail = f"{file.architecture}, {size(by_format.total())} in {formats}"
    return Result("model", "ok", detail, {"bytes": by_format.total()})


def _describe_engine(status: Json) -> str:
    where = f"moe-gateway {status['gateway_version']} on {status['device']}"
    if engine := status["engine"]:
        where += f", within {size(engine['ram_limit'])} of RAM"
        where += f" and {size(engine['vram_limit'])} of VRAM" if engine["vram_limit"] else ""
    return "; ".join([where, *status["notes"]])
