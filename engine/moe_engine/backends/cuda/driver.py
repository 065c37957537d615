"""The few calls of the CUDA driver that the engine makes. Handles are opaque."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import pynvml
from cuda.bindings import driver as cu

from moe_engine.errors import GpuFault
from moe_engine.memory.arena import Refused

# The context reserves this much for every thread that the card can run; the default is 1,024. It
# grows by itself if a kernel needs more.
STACK_BYTES = 64


class CudaError(GpuFault):
    """A driver call failed. The context may be unusable from here on."""


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise Refused("the GPU's driver has no more memory")
        raise CudaError(result[0].name)
    return result[1] if len(result) == 2 else result[1:]


def _done(result: tuple[Any, ...]) -> None:
    """Checks a call that the caches count as made, so that nothing may carry on without it."""
    if result[0]:
        raise CudaError(result[0].name)


def version() -> int:
    return int(_checked(cu.cuDriverGetVersion()))


class Gpu:
    """The first visible card. Use it from the thread that made it."""

    def __init__(self) -> None:
        _checked(cu.cuInit(0))
        self._device = _checked(cu.cuDeviceGet(0))
        self.name: str = _checked(cu.cuDeviceGetName(128, self._device)).split(b"\0")[0].decode()
        major = self._attribute("COMPUTE_CAPABILITY_MAJOR")
        minor = self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.capability = 10 * major + minor
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self.has_watchdog = bool(self._attribute("KERNEL_EXEC_TIMEOUT"))  # which ends long kernels
        self.shares_ram = bool(self._attribute("INTEGRATED"))  # as on DGX Spark and Jetson
        others, self._used_before = self._nvml_use()
        _checked(cu.cuCtxSetCurrent(_checked(cu.cuDevicePrimaryCtxRetain(self._device))))
        cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE, STACK_BYTES)
        self._green_context: Any = None  # see `confine`
        self.stream = self.new_stream()
        # In a container NVML knows this process by another id: the one that has just appeared.
        now = self._nvml_use()[0].keys()
        new = now - others.keys()
        self._pid = new.pop() if len(new) == 1 and os.getpid() not in now else os.getpid()

    def confine(self, multiprocessors: int) -> None:
        """Runs the main stream, and all later ones, on some of the multiprocessors. The driver
        rounds their number up, to a multiple of 8 on Hopper. No other program is affected."""
        if multiprocessors >= self.multiprocessors:
            return
        kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        whole = _checked(cu.cuDeviceGetDevResource(self._device, kind))
        parts, _, _ = _checked(cu.cuDevSmResourceSplitByCount(1, whole, 0, multiprocessors))
        description = _checked(cu.cuDevResourceGenerateDesc(parts[:1], 1))
        flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        self._green_context = _checked(cu.cuGreenCtxCreate(description, self._device, flags))
        self.multiprocessors = int(parts[0].sm.smCount)
        self.stream = self.new_stream()

    def close(self) -> None:
        if self._green_context is not None:
            cu.cuGreenCtxDestroy(self._green_context)
        _checked(cu.cuDevicePrimaryCtxRelease(self._device))

    def stack_bytes(self) -> int:
        """Of each thread: what the kernels that have run so far need."""
        return int(_checked(cu.cuCtxGetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE)))

    def reserve_stack(self, nbytes: int) -> None:
        """Takes now the VRAM that a kernel with so large a stack would take at its first launch."""
        if nbytes > self.stack_bytes():
            _checked(cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE, nbytes))

    def clock_hz(self) -> float:
        return 1e3 * self._attribute("CLOCK_RATE")

    def drives_display(self) -> bool:
        """Whether a display is set up on this card. Where NVML does not say, as in WSL, a limit on
        the time of kernels is taken as the sign."""
        with contextlib.suppress(pynvml.NVMLError), self._nvml_card() as card:
            return bool(pynvml.nvmlDeviceGetDisplayActive(card))
        return bool(self._attribute("KERNEL_EXEC_TIMEOUT"))

    def driver_release(self) -> str:
        """As nvidia-smi shows it, or else the version of CUDA that it supports."""
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            try:
                return str(pynvml.nvmlSystemGetDriverVersion())
            finally:
                pynvml.nvmlShutdown()
        return f"of CUDA {version()}"

    def free_bytes(self) -> int:
        return int(_checked(cu.cuMemGetInfo())[0])

    def total_bytes(self) -> int:
        return int(_checked(cu.cuMemGetInfo())[1])

    def used_bytes(self) -> int:
        """This process's VRAM, its context included, as nvidia-smi shows it. Where that figure is
        hidden, as in WSL, it is what the whole card has gained since the start."""
        processes, now = self._nvml_use()
        if own := processes.get(self._pid):
            return own
        if now is None or self._used_before is None:
            free, total = _checked(cu.cuMemGetInfo())
            return int(total - free)
        return max(now - self._used_before, 0)

    def reported_bytes(self) -> int | None:
        """As `used_bytes`, but None rather than a figure that other programs could move."""
        return self._nvml_use()[0].get(self._pid)

    def allocate(self, nbytes: int) -> int:
        return int(_checked(cu.cuMemAlloc(nbytes)))

    def free(self, address: int) -> None:
        _checked(cu.cuMemFree(address))

    def register(self, address: int, nbytes: int) -> int:
        """Pins RAM. Gives its address for kernels."""
        _checked(cu.cuMemHostRegister(address, nbytes, cu.CU_MEMHOSTREGISTER_DEVICEMAP))
        return int(_checked(cu.cuMemHostGetDevicePointer(address, 0)))

    def unregister(self, address: int) -> None:
        _checked(cu.cuMemHostUnregister(address))

    def copy(self, stream: Any, target: int, source: int, nbytes: int) -> None:
        """Starts a copy. A source in unpinned RAM has been read when this returns."""
        _done(cu.cuMemcpyAsync(target, source, nbytes, stream))

    def zero(self, address: int, nbytes: int) -> None:
        _checked(cu.cuMemsetD8Async(address, 0, nbytes, self.stream))

    def new_stream(self) -> Any:
        if self._green_context is None:
            return self.new_copy_stream()
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        return _checked(cu.cuGreenCtxStreamCreate(self._green_context, flags, 0))

    def new_copy_stream(self) -> Any:
        """One that is never confined. Copies need no multiprocessor, so the kernel that imitates
        a slower bus should not keep one from a block that needs all its registers."""
        return _checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def synchronize(self, stream: Any) -> None:
        _done(cu.cuStreamSynchronize(stream))

    def is_idle(self, stream: Any) -> bool:
        result = cu.cuStreamQuery(stream)
        return result[0] != cu.CUresult.CUDA_ERROR_NOT_READY and not _checked(result)

    def new_event(self) -> Any:
        return _checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def record(self, stream: Any, event: Any) -> None:
        _checked(cu.cuEventRecord(event, stream))

    def wait(self, stream: Any, event: Any) -> None:
        _checked(cu.cuStreamWaitEvent(stream, event, 0))

    def await_event(self, event: Any) -> None:
        _checked(cu.cuEventSynchronize(event))

    def load(self, code: bytes, names: list[str]) -> dict[str, Any]:
        module = _checked(cu.cuModuleLoadData(code))
        return {name: _checked(cu.cuModuleGetFunction(module, name.encode())) for name in names}

    def launch(
        self,
        stream: Any,
        function: Any,
        grid: tuple[int, int, int],
        threads: int,
        shared_bytes: int,
        parameters: int,
    ) -> None:
        _checked(
            cu.cuLaunchKernel(function, *grid, threads, 1, 1, shared_bytes, stream, parameters, 0)
        )

    def capture(self, work: Callable[[], None]) -> Any:
        """Records as a graph what `work` puts on the main stream."""
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _checked(cu.cuStreamBeginCapture(self.stream, mode))
        try:
            work()
        finally:
            ended = cu.cuStreamEndCapture(self.stream)
        graph = _checked(ended)
        try:
            executable = _checked(cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)
        return executable

    def free_graph(self, graph: Any) -> None:
        _checked(cu.cuGraphExecDestroy(graph))

    def replay(self, graph: Any) -> None:
        _checked(cu.cuGraphLaunch(graph, self.stream))

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked(cu.cuDeviceGetAttribute(attribute, self._device)))

    def _nvml_use(self) -> tuple[dict[int, int | None], int | None]:
        """Bytes in use by each process and by all, where they can be read."""
        each = {}
        everyone = None
        with contextlib.suppress(pynvml.NVMLError), self._nvml_card() as card:
            with contextlib.suppress(pynvml.NVMLError):  # which a card that shares RAM refuses
                everyone = pynvml.nvmlDeviceGetMemoryInfo(card).used
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
            each = {p.pid: p.usedGpuMemory for p in processes}
        return each, everyone

    @contextlib.contextmanager
    def _nvml_card(self) -> Iterator[Any]:
        pynvml.nvmlInit()
        try:
            bus = _checked(cu.cuDeviceGetPCIBusId(32, self._device)).split(b"\0")[0]
            yield pynvml.nvmlDeviceGetHandleByPciBusId(bus)
        finally:
            pynvml.nvmlShutdown()
