"""`python -m tests.checkpoints.victim MODEL FOLDER`: kills 50 workers at random moments.

Each is a fork of this process, which saves 50 imports, and writes checkpoints without pause.
"""

import contextlib
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from moe_engine import worker as engine_worker
from moe_engine.checkpoints import policy, saver
from tests.checkpoints.rig import MIB, files_in, words
from tests.checkpoints.worker import Worker

KILLS = 50


class Fork:
    def __init__(self, fd):
        self.pid = os.fork()
        if not self.pid:
            os.closerange(3, fd)
            sys.argv[1:] = [str(fd)]
            engine_worker.main()

    def wait(self, _):
        os.waitpid(self.pid, 0)


def slow_write(*arguments, write=os.pwrite):
    """Gives kills a fair chance of landing between a write and its rename."""
    count = write(*arguments)
    time.sleep(0.002)
    return count


def main(model, folder):
    os.pwrite = slow_write
    policy.LEAST_PAUSE_SECONDS = saver.OVERDUE_SECONDS = saver.BUSY_GAP_SECONDS = 0
    policy.MOST_UNSAVED_TOKENS = 0
    rng, seen = random.Random(0), Counter()
    prompts = [words(64, 0)]
    for index in range(24):
        prompts.append(rng.choice(prompts[-4:]) + words(rng.choice((3, 20, 64)), index))
    with Worker(model, start=Fork, prompts_ram=0) as cold:
        expected = [cold.ask(prompt, 1).logprobs for prompt in prompts]
    for _ in range(KILLS):
        with Worker(model, folder, Fork, prompts_ram=MIB // 2, prompts_disk=3 * MIB // 2) as worker:
            kill = threading.Timer(
                rng.uniform(0, 0.05), os.kill, (worker.process.pid, signal.SIGKILL)
            )
            with contextlib.suppress(ConnectionError):
                for count in range(10_000):
                    index = rng.randrange(len(prompts))
                    reply = worker.ask(prompts[index], 1, snapshots=[len(prompts[index]) - 1])
                    assert reply.logprobs == expected[index], f"{reply.cached} were cached"
                    if not count:
                        seen["resumed"] += reply.cached > 0
                        kill.start()
            kill.join()
        seen["half-written"] += bool(files_in(folder, "*.partial"))
    print(seen["resumed"], seen["half-written"])


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
