"""One back end's ops without a model, with helpers that move arrays in and out."""

import contextlib
from types import SimpleNamespace

from moe_engine import _native
from moe_engine.backends.cpu.ops import CpuOps
from moe_engine.backends.cuda import compiler, probe
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.backends.cuda.memory import DeviceMemory
from moe_engine.backends.cuda.ops import CudaOps
from moe_engine.backends.cuda.self_test.arrays import Arrays
from moe_engine.memory.arena import Arena
from moe_engine.memory.base import MIB
from moe_engine.memory.host import HostMemory
from moe_engine.memory.scratch import Scratch
from moe_engine.model_file.formats import F32
from moe_engine.ops.phase import Phase
from moe_engine.ops.tensors import KV_FORMATS, Matrix
from tests.support.engine.driver import kernel_cache
from tests.support.engine.emulator import emulated_gpu

EXPERTS_USED = 6
ONE_LAYER = SimpleNamespace(up=SimpleNamespace(width=32))


class Rig(Arrays):
    def __init__(self, ops, arena):
        super().__init__(ops)
        self.arena = arena

    def matrix(self, format, blocks, width):
        return Matrix(format, len(blocks), width, self.place(blocks))

    def tile(self, feeds, decoding):
        return self.begin(Phase.DECODE if decoding else Phase.PREFILL, feeds)


@contextlib.contextmanager
def rig(
    backend,
    kv="q8_0",
    dim=256,
    group=2,
    instruction_set="",
    formats=(F32,),
    latent=False,
    optional=(),
):
    """Besides the driver's back ends there is `turing`: a real GPU on that generation's code."""
    host = SimpleNamespace(
        layout=SimpleNamespace(used=EXPERTS_USED, layers=[ONE_LAYER], staging_bytes=0)
    )
    with contextlib.ExitStack() as stack:
        if backend == "emulated":
            stack.enter_context(emulated_gpu())
        on_gpu = backend not in ("reference", "cpu")
        if on_gpu:
            gpu = stack.enter_context(contextlib.closing(probe.open_gpu()))
        memory = DeviceMemory(gpu) if on_gpu else HostMemory()
        arena = Arena(memory, 1 << 40)
        scratch = Scratch(arena, 4 * MIB)
        if on_gpu:
            defines = {"KV_FORMAT": KV_FORMATS[kv].struct}
            defines |= compiler.format_defines(format.name for format in formats)
            defines |= {"AS_TURING": 1} if backend == "turing" else {}
            shape = compiler.AttentionShape(dim, group)
            attention = ["latent", "latent_expanded"] if latent else [shape]
            needs = [*attention, "delta_prompt", "deltanet", *optional]
            launch = Launcher(
                gpu, compiler.compile_kernels(gpu.capability, defines, needs, kernel_cache())
            )
            link = SimpleNamespace(mailbox=0, state=0)
            ops = CudaOps(launch, memory, scratch, host, link, KV_FORMATS[kv], HostMemory())
        elif backend == "cpu":
            host.cpu = _native.Cpu(2, instruction_set)
            ops = CpuOps(memory, scratch, host, KV_FORMATS[kv])
        else:
            from moe_engine.backends.reference.ops import ReferenceOps

            ops = ReferenceOps(memory, scratch, host.layout, KV_FORMATS[kv], ())
        yield Rig(ops, arena)
