"""The real gateway and engine, on an emulated card that comes and goes:
`python desk_gateway.py FOLDER [FLAG]...`.

FOLDER/card says how the card is now: `working`; `away`, so that CUDA does not start; `full` of
other programs' memory; `lost`, so that every call fails; or `faulty`, so that decode steps do.
"""

import json
import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[3]))

FREE_WHEN_FULL = 32 << 20


def card(folder):
    return Path(folder, "card").read_text()


def run_gateway(folder):
    from moe_gateway import cli
    from moe_gateway.workers import gpu_recovery, supervisor

    gpu_recovery.PROBE_COMMAND = (sys.executable, __file__, "probe", folder)
    gpu_recovery.PATIENCE_SECONDS = (0,)
    gpu_recovery.LEAST_PAUSE_SECONDS = gpu_recovery.MOST_PAUSE_SECONDS = 0.3
    supervisor.RENEW_SECONDS = 0
    supervisor.RESTART_SECONDS = (0,)
    cli.main([sys.executable, __file__, "worker", folder])


def run_probe(folder):
    with Path(folder, "probes").open("a") as probes:
        probes.write(".")
    if card(folder) == "working":
        print(json.dumps({"free": 4 << 30, "total": 4 << 30}))
    elif card(folder) == "full":
        print(json.dumps({"free": FREE_WHEN_FULL, "total": 4 << 30}))


def run_worker(folder):
    from moe_engine import worker
    from moe_engine.backends.cuda import probe, setup
    from moe_engine.backends.cuda.driver import CudaError
    from moe_engine.memory.arena import Refused
    from moe_engine.scheduler import card_watch, refusals
    from tests.support.engine.emulator import EmulatedGpu, emulated_gpu

    def fail_if(*states):
        if card(folder) in states:
            raise CudaError("CUDA_ERROR_LAUNCH_FAILED")

    class DeskGpu(EmulatedGpu):
        def __init__(self):
            if card(folder) in ("away", "lost"):
                raise probe.GpuAway("CUDA did not start (imitated); wait")
            super().__init__()

        def free_bytes(self):
            return FREE_WHEN_FULL if card(folder) == "full" else super().free_bytes()

        def allocate(self, nbytes):
            if card(folder) == "full":
                raise Refused("the GPU's driver has no more memory")
            return super().allocate(nbytes)

        def copy(self, *arguments):
            fail_if("lost")
            super().copy(*arguments)

        def replay(self, graph):
            super().replay(graph)
            fail_if("faulty")

    card_watch.CHECK_SECONDS = 0.1
    refusals.PATIENCE_SECONDS = 0
    with (
        emulated_gpu(),
        mock.patch.object(probe, "open_gpu", DeskGpu),
        mock.patch.object(setup.GpuSetup, "check_faster_than"),
    ):
        worker.main()


if __name__ == "__main__":
    role = sys.argv.pop(1) if sys.argv[1] in ("worker", "probe") else "gateway"
    {"gateway": run_gateway, "worker": run_worker, "probe": run_probe}[role](sys.argv.pop(1))
