"""Time a long conversation's resumption from RAM and from disk, and four agents against one.

The targets are for the full-size stand-in with scripted routing:
    python -m benchmarks.standin model.gguf --size full --routing typical
"""

from __future__ import annotations

import argparse
import itertools
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.profile.__main__ import assignment, machine
from benchmarks.profile.daemon import Daemon, launch
from benchmarks.profile.ours import REPEAT_SHIFT, TRACE_STEPS
from benchmarks.profile.profiles import PROFILES
from benchmarks.profile.session import Record, Session
from moe_engine.errors import UserError
from moe_engine.gguf_file import read_gguf
from moe_gateway.bench.client import Completion, Prompt
from moe_gateway.bench.prompts import CountingPrompts
from moe_gateway.bench.traffic import traffic
from moe_gateway.control.client import Control

AGENTS = 4
AGENT_PROMPT = 256
FILLER_PROMPT = 4096
GREEDY = {"temperature": 0}
TARGETS = {"from_ram": 0.3, "from_disk": 2.0}  # seconds
TARGET_GAIN = 1.5


class Measurements:
    def __init__(self, session: Session, home: Path, vocabulary: int) -> None:
        self.session, self.options, self.home = session, session.options, home
        self.record = session.record(self.options.profile, "agents")
        self.settings = PROFILES[self.options.profile].settings() | dict(self.options.set)
        self._vocabulary, self._laps = vocabulary, itertools.count(1)
        self._control = Control(folder=home / "moe-gateway")
        self._resumed: Prompt = []
        self._id = ""  # of the long conversation's session

    def all(self) -> None:
        """The first daemon is killed, so the second finds only what was saved in passing."""
        for steps in ((self.read, self.agents, self.from_ram), (self.from_disk,)):
            self.record.setdefault("launches", []).append(started := {})
            with (
                self.session.step("launch", self.record),
                launch(self.session, self.settings, started, self.home) as daemon,
            ):
                for step in steps:
                    with (
                        self.session.step(step.__name__, self.record),
                        daemon.program.deadline(self.session.seconds_for_step()),
                    ):
                        self.record[step.__name__] = step(daemon)

    def read(self, daemon: Daemon) -> Record:
        prompts = self._prompts(0)
        prompt = prompts.fresh(self.options.tokens)
        reply = daemon.client.complete(prompt, 8, GREEDY)
        self._resumed, start = prompts.continued(prompt, reply), time.monotonic()
        self._id = self._control.ask("GET", "/sessions")["sessions"][0]["id"]
        while self._held()["saved_tokens"] < len(prompt) - 1:
            time.sleep(0.1)
        return {
            "tokens": reply.prompt_tokens,
            "seconds": reply.first_token_seconds,
            "saved_after_seconds": time.monotonic() - start,
            "disk_bytes": self._held()["disk_bytes"],
        }

    def agents(self, daemon: Daemon) -> Record:
        """The same four parts of the trace, one after another and then together."""
        alone = [self._decode(daemon, [agent]) for agent in range(AGENTS)]
        together = self._decode(daemon, list(range(AGENTS)))
        one = len(alone) / sum(1 / run["tok_s"] for run in alone)
        return {"one_tok_s": one, "gain": together["tok_s"] / one, "alone": alone, "four": together}

    def from_ram(self, daemon: Daemon) -> Record:
        while self._held()["vram_bytes"]:  # other conversations push it out
            daemon.client.complete(self._prompts(0).fresh(FILLER_PROMPT), 1, GREEDY)
        return self._resume(daemon, "ram")

    def from_disk(self, daemon: Daemon) -> Record:
        figures = self._resume(daemon, "disk")
        other = self.record.get("from_ram", figures)
        if figures["cached"] == other["cached"] and figures["token_ids"] != other["token_ids"]:
            raise UserError("the replies from RAM and from disk differ")
        return figures

    def _resume(self, daemon: Daemon, tier: str) -> Record:
        """From sending the request to receiving its first token, with a few new tokens to read."""
        if (held := self._held())["tier"] != tier:
            raise UserError(f"the conversation is in {held['tier']}, not in {tier}")
        reply = daemon.client.complete(self._resumed, 8, GREEDY)
        if reply.cached_tokens < self.options.tokens - 1:
            raise UserError(f"only {reply.cached_tokens} of {reply.prompt_tokens} were cached")
        figures = {"seconds": reply.first_token_seconds, "cached": reply.cached_tokens}
        return {**figures, "held": held, "token_ids": reply.token_ids}

    def _decode(self, daemon: Daemon, agents: list[int]) -> Record:
        """The clock runs from the first request to the last token, after an untimed third."""
        client, tokens = daemon.client, self.options.decode
        sources = [self._prompts(agent * REPEAT_SHIFT) for agent in agents]
        prompts = [source.fresh(AGENT_PROMPT) for source in sources]

        def complete_all(count: int) -> list[Completion]:
            with ThreadPoolExecutor(len(agents)) as threads:
                return list(threads.map(lambda p: client.complete(p, count, GREEDY), prompts))

        settled = complete_all(max(tokens // 3, 1))
        prompts = [s.continued(p, r) for s, p, r in zip(sources, prompts, settled, strict=True)]
        before, start = client.status(), time.perf_counter()
        made = sum(reply.completion_tokens for reply in complete_all(tokens))
        seconds, after = time.perf_counter() - start, client.status()
        steps = after["engine"]["decode_steps"] - before["engine"]["decode_steps"]
        return {"tok_s": made / seconds, "tokens_per_step": made / steps, **traffic(before, after)}

    def _prompts(self, shift: int) -> CountingPrompts:
        """Each begins with tokens of its own, at this step of the trace."""
        first = next(self._laps) * TRACE_STEPS + shift
        return CountingPrompts(first, vocabulary=self._vocabulary)

    def _held(self) -> Record:
        held: Record = self._control.ask("GET", f"/sessions?id={self._id}")["sessions"][0]["held"]
        return held


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.agents",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--model", type=Path, required=True)
    add("--out", type=Path, default=Path("build/agents.json"), help="a .log goes beside it")
    add("--profile", choices=PROFILES, default="16gb")
    add("--tokens", type=int, default=30_000, help="of the conversation that resumes")
    add("--decode", type=int, default=384, help="timed tokens of each agent")
    add("--folder", type=Path, help="on the disk to hold checkpoints; default: the temporary one")
    add("--set", type=assignment, action="append", default=[], metavar="KEY=VALUE")
    add("--step-seconds", type=float, default=60, help="limit for each launch and each step")
    add("--total-seconds", type=float, default=180, help="limit for everything")
    return parser.parse_args()


def summary(record: Record) -> list[str]:
    lines = [
        f"{name}: {record[name]['seconds']:.3f} s (target: under {target})"
        for name, target in TARGETS.items()
        if name in record
    ]
    if agents := record.get("agents"):
        four, one = agents["four"]["tok_s"], agents["one_tok_s"]
        lines.append(
            f"{AGENTS} agents: {four:.1f} tok/s against {one:.1f}"
            f" for one, {agents['gain']:.2f}x (target: {TARGET_GAIN}x)"
        )
    return lines + record.get("errors", [])


def main() -> None:
    options = parse_options()
    try:
        file = read_gguf(options.model)
    except UserError as error:
        sys.exit(str(error))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # still ends what it started
    session = Session(options)
    session.results |= {"machine": machine(), "model": file.metadata.get("general.name")}
    with tempfile.TemporaryDirectory(dir=options.folder) as home:
        vocabulary = file.tensors["token_embd.weight"].shape[0]
        measurements = Measurements(session, Path(home).absolute(), vocabulary)
        measurements.all()
    print(*summary(measurements.record), f"\nWritten to {options.out}", sep="\n")
    sys.exit(session.failed)


if __name__ == "__main__":
    main()
