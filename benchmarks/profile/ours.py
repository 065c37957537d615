"""The measurements of moe-gateway, all through HTTP."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from benchmarks.profile.company import LONG_PROMPT, prompt_alone, prompt_in_company
from benchmarks.profile.daemon import Daemon, launch
from benchmarks.profile.profiles import FOUND_SHARE, PROFILES
from benchmarks.profile.session import Record, Session
from moe_engine.model_file.header import read_gguf
from moe_gateway.ctl.bench.conversation import converse
from moe_gateway.ctl.bench.prompts import CountingPrompts
from moe_gateway.ctl.bench.workload import Run, Workload, medians, run, warm_up

TRACE_STEPS = 3072  # prompts this far apart differ as tokens but route alike
REPEAT_SHIFT = 768
LONG_PROMPTS = (32_768 - 2048, 65_536 - 4096)
SAMPLED = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5, "seed": 1}
IDLE_SECONDS = 5
IDLE_TRIES = 6
THROTTLES: dict[str, dict[str, object]] = {
    "none": {},
    "bus-3": {"engine.bus_limit": "3GB"},
    "bus-12": {"engine.bus_limit": "12GB"},
    "threads-2": {"engine.threads": 2},
}


class Measurements:
    """Measures our daemon under one profile.

    Each public method but `all` is one choice of --measure.
    """

    def __init__(self, session: Session, name: str) -> None:
        self.session = session
        self.name = name
        self.options = session.options
        self.workload = session.workload(PROFILES[name])
        self.brief = Workload(min(512, self.workload.prompt), 64, min(128, self.workload.decode), 0)
        self.settings = PROFILES[name].settings()
        if "long" in self.options.measure:
            self.settings["model.context"] = 65_536
        if self.options.multiprocessors:
            self.settings["engine.multiprocessor_limit"] = self.options.multiprocessors
        file = read_gguf(self.options.model)
        if "stand-in" in str(file.metadata.get("general.name")):
            self.settings["engine.prefetch_limit"] = FOUND_SHARE
        self.settings |= dict(self.options.set)
        self.vocabulary = file.tensors["token_embd.weight"].shape[0]
        self._laps = itertools.count(1 + self.options.repeats * REPEAT_SHIFT // TRACE_STEPS)

    def all(self) -> None:
        """Takes every chosen measurement.

        One daemon serves them all, unless a failed one takes it down.
        """
        record = self.session.record(self.name, "ours")
        pending = list(self.options.measure)
        while pending:
            record.setdefault("launches", []).append(started := {})
            waiting = len(pending)
            with (
                self.session.step(f"{self.name}: launch", record),
                launch(self.session, self.settings, started) as daemon,
            ):
                self._warm_up(daemon)
                while pending and daemon.program.process.poll() is None:
                    self._measure(pending.pop(0), daemon, record)
            if len(pending) == waiting:
                break

    def speed(self, daemon: Daemon) -> Iterator[Record]:
        runs = []
        for repeat in range(self.options.repeats):
            runs.append(self._run(daemon, self.workload, repeat * REPEAT_SHIFT))
            yield {"median": medians(runs), "runs": runs}

    def conversation(self, daemon: Daemon) -> Iterator[Record]:
        lengths = self.session.conversation()
        with daemon.program.deadline(self.session.seconds_for_step()):
            yield converse(daemon.client, self._prompts(self._lap()), lengths)

    def company(self, daemon: Daemon) -> Iterator[Record]:
        """Measures a long prompt alone, and then beside a stream and a short request."""
        tokens = self.options.prompt or LONG_PROMPT
        prompts = CountingPrompts(self._lap(), TRACE_STEPS, self.vocabulary)
        for _ in range(3):  # the other prompts take the next laps
            self._lap()
        with daemon.program.deadline(self.session.seconds_for_step()):
            yield (alone := prompt_alone(daemon.client, prompts, tokens))
            yield prompt_in_company(daemon.client, prompts, tokens, alone["alone_seconds"] / 4)

    def sampling(self, daemon: Daemon) -> Iterator[Record]:
        """Measures what sampling costs against greedy decoding.

        Greedy and sampled runs take turns on one part of the trace, after an untimed one.
        """
        self._run(daemon, self.brief, self._lap())
        seconds = {"greedy": 0.0, "sampled": 0.0}
        for kind in ("greedy", "sampled", "sampled", "greedy"):
            workload = replace(self.brief, sampling=SAMPLED) if kind == "sampled" else self.brief
            seconds[kind] += 1 / self._run(daemon, workload, self._lap())["decode_tok_s"]
        speeds = {f"{kind}_tok_s": 2 / total for kind, total in seconds.items()}
        yield {**speeds, "cost": 1 - seconds["greedy"] / seconds["sampled"]}

    def long(self, daemon: Daemon) -> Iterator[Record]:
        """Measures prefill and decode speed with long prompts.

        Each prompt ends where `speed`'s first does in the trace, so decoding routes alike.
        """
        for tokens in LONG_PROMPTS:
            first = self._lap() + (self.workload.prompt - tokens) % TRACE_STEPS
            workload = replace(self.workload, prompt=tokens, follow_up=0)
            yield {str(tokens): self._run(daemon, workload, first)}

    def idle(self, daemon: Daemon) -> Iterator[Record]:
        """Measures the CPU use of an idle daemon.

        The first interval in which it neither saves a checkpoint nor fills a cache counts.
        """

        def background_work() -> object:
            engine = daemon.client.status()["engine"]
            return engine["prompts"]["written_bytes"], engine["experts"], engine["warming"]

        for _ in range(IDLE_TRIES):
            state = background_work()
            before = daemon.program.cpu_seconds()
            time.sleep(IDLE_SECONDS)
            cores = (daemon.program.cpu_seconds() - before) / IDLE_SECONDS
            yield {"cores": cores, "settled": (settled := background_work() == state)}
            if settled:
                return

    def hash(self, daemon: Daemon) -> Iterator[Record]:
        """Hashes a greedy reply, which must not depend on limits or shares.

        It says most on a model without scripted routing.
        """
        yield {"sha256": self._run(daemon, Workload(300, 16, 48, 0), 1000)["output_sha256"]}

    def sweep(self, daemon: Daemon) -> Iterator[Record]:
        """Decoding speed by upload share. Every point decodes the same part of the trace."""
        points: Record = {}
        keys = [key for throttle in THROTTLES.values() for key in throttle]
        unthrottled = {key: self.settings.get(key, "auto") for key in keys}
        try:
            self._run(daemon, self.brief, self._lap())
            for throttle, share in itertools.product(self.options.throttles, self.options.shares):
                daemon.change(unthrottled | THROTTLES[throttle] | {"engine.upload_share": share})
                points.setdefault(throttle, {})[share] = self._run(daemon, self.brief, self._lap())
                yield points
        finally:
            share = self.settings.get("engine.upload_share", "auto")
            daemon.change(unthrottled | {"engine.upload_share": share})

    def _measure(self, name: str, daemon: Daemon, record: Record) -> None:
        measure: Callable[[Daemon], Iterator[Record]] = getattr(self, name)
        with self.session.step(f"{self.name}: {name}", record):
            for figures in measure(daemon):
                record.setdefault(name, {}).update(figures)
                self.session.save()

    def _lap(self) -> int:
        return next(self._laps) * TRACE_STEPS

    def _warm_up(self, daemon: Daemon) -> None:
        tokens = min(self.workload.prompt, PROFILES[self.name].warm_up)
        workload = replace(self.workload, prompt=tokens)
        with daemon.program.deadline(self.session.seconds_for_step()):
            warm_up(daemon.client, self._prompts(REPEAT_SHIFT // 2), workload)

    def _run(self, daemon: Daemon, workload: Workload, first: int) -> Run:
        with daemon.program.deadline(self.session.seconds_for_step()):
            return run(daemon.client, self._prompts(first), workload)

    def _prompts(self, first: int) -> CountingPrompts:
        return CountingPrompts(first, vocabulary=self.vocabulary)
