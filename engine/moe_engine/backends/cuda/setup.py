"""Puts the GPU's parts together, in the steps that the loader takes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from moe_engine import _native
from moe_engine.backends import bandwidth
from moe_engine.backends.card_memory import CardMemory
from moe_engine.backends.cuda import card_traits, compiler
from moe_engine.backends.cuda.driver import Gpu
from moe_engine.backends.cuda.expert_link import ExpertLink
from moe_engine.backends.cuda.launcher import Launcher
from moe_engine.backends.cuda.matmul import rows_at_once
from moe_engine.backends.cuda.memory import DeviceMemory, PinnedMemory, allocate_mapped
from moe_engine.backends.cuda.ops import CudaOps
from moe_engine.backends.cuda.probe import GpuAway, GpuUnusable
from moe_engine.backends.cuda.runner import GraphRunner
from moe_engine.backends.cuda.self_test import verdict
from moe_engine.backends.cuda.spilled_ops import SpilledOps
from moe_engine.backends.cuda.vision_setup import tested_vision_ops
from moe_engine.errors import GpuFault
from moe_engine.experts.host import HostExperts
from moe_engine.experts.tier import ExpertTier
from moe_engine.memory.arena import Arena
from moe_engine.memory.base import MIB, Block
from moe_engine.memory.scratch import Scratch
from moe_engine.model_file.gds import open_vram_reader
from moe_engine.model_file.projector import Projector
from moe_engine.models.base import Model
from moe_engine.models.mixed_streams import MixedStreams
from moe_engine.models.sparse_attention import SparseAttentionSpec
from moe_engine.models.streams import Streams
from moe_engine.ops.tensors import KV_FORMATS
from moe_engine.ops.vision import VisionOps
from moe_engine.protocol import EngineSettings
from moe_engine.runner.embedding import Embeddings
from moe_engine.runner.memory_plan import (
    GPU_PACING,
    SMALL_BUFFERS,
    decode_scratch_bytes,
)
from moe_engine.runner.ngram_rows import NgramRows


def kernel_defines(model: Model, kv_type: str) -> dict[str, object]:
    formats = compiler.format_defines(
        (matrix.format.name for matrix in model.weights.matrices),
        (part.format.name for layer in model.experts.layers for part in layer.parts),
    )
    return {**formats, "KV_FORMAT": KV_FORMATS[kv_type].struct}


def kernel_needs(model: Model) -> set[compiler.Need]:
    specs = model.attention_specs
    needs: set[compiler.Need] = {"latent", "latent_expanded"} if model.latent_specs else set()
    if model.has_delta_net:
        needs |= {"delta_prompt", "deltanet"}
    if not model.experts.dense:
        needs.add("exact_gemm")
    if isinstance(model.residual, Streams):
        needs |= {"stream_gates", "streams"}
    if isinstance(model.residual, MixedStreams):
        needs |= {"entries", "streams"} if model.ngram_table else {"entries"}
    if any(isinstance(spec, SparseAttentionSpec) for spec in specs):
        needs |= {"indexer", "attention_selected"}
    return needs | {compiler.AttentionShape(s.dim, s.heads // s.kv_heads) for s in specs}


def _tested_kernels(gpu: Gpu, model: Model, settings: EngineSettings) -> Launcher:
    """Compiles and loads the model's kernels. Raises GpuUnusable unless they work."""
    defines = kernel_defines(model, settings.kv_type)
    needs = kernel_needs(model)
    try:
        images = compiler.compile_kernels(gpu.capability, defines, needs, settings.cache_dir)
        launch = Launcher(gpu, images)
        verdict.require_right_results(launch, images, model, settings)
    except compiler.CompileError as error:
        raise GpuUnusable(
            f"NVRTC {compiler.release()} cannot compile its kernels ({error.summary}); "
            "update the nvidia-cuda-nvrtc package"
        ) from None
    except GpuFault as error:
        raise GpuAway(
            f"the {gpu.name} failed in a trial of its kernels ({error}); "
            "check what nvidia-smi says, and update the driver"
        ) from None
    return launch


class GpuSetup:
    """Making one loads and tests the kernels, and measures what the driver has taken."""

    def __init__(self, gpu: Gpu, model: Model, settings: EngineSettings, ram_limit: int) -> None:
        self._gpu = gpu
        self._model = model
        self._settings = settings
        self._ram_limit = ram_limit
        widest = max(model.hidden, *(layer.up.rows for layer in model.experts.layers))
        if not rows_at_once(widest):
            raise GpuUnusable(f"its kernels take no experts of size {widest}; choose another model")
        self._launch = _tested_kernels(gpu, model, settings)
        self.vram_reader, self.notes = open_vram_reader(model.file.paths, settings, gpu.name)
        card = CardMemory.of(gpu)
        self.budget = card.budget(model, settings, ram_limit)
        self.notes += card.notes(settings) + card_traits.speed_notes(gpu.name)
        self._driver_bytes = self.budget.runtime - SMALL_BUFFERS
        self.vram = Arena(DeviceMemory(gpu), self.budget.limit)
        self.pinned = PinnedMemory(gpu)
        self._link: ExpertLink | None = None

    def check_faster_than(self, cpu: _native.Cpu) -> None:
        """Raises GpuUnusable if the GPU reads its memory more slowly than the CPU does. Misses are
        shared with the CPU by measured rates, so only the trunk can lose."""
        on_gpu = bandwidth.vram_rate(self._gpu, 32 * MIB)
        on_cpu = bandwidth.ram_rate(cpu, 64 * MIB)
        if on_gpu < on_cpu:  # the card may have been at idle clocks, and the RAM in a cache
            on_gpu = bandwidth.vram_rate(self._gpu, 32 * MIB, bandwidth.WAKING_SECONDS)
            on_cpu = bandwidth.ram_rate(cpu, min(bandwidth.PROBE_BYTES, self._ram_limit // 4))
        if on_gpu < on_cpu:
            raise GpuUnusable(
                f"the {self._gpu.name} moves {on_gpu / 1e9:.0f} GB/s, and the CPU "
                f"{on_cpu / 1e9:.0f}; pass --device cuda to use it anyway"
            )

    def settle(self) -> None:
        if self._link:
            self._link.settle()

    def vision_ops(
        self, runner: GraphRunner, ram: Arena, projector: Projector
    ) -> Callable[[], VisionOps]:
        """What makes the image encoder's ops, when they are first needed."""
        assert self._link and isinstance(runner.ops, CudaOps)
        parts = runner.ops, self._link, self.vram, ram, runner.experts.cpu
        return partial(tested_vision_ops, *parts, projector, self._settings.cache_dir)

    def runner(
        self,
        experts: HostExperts,
        embeddings: Embeddings,
        ngrams: NgramRows | None,
        ram: Arena,
        context: int,
        spilled: tuple[Block, int] | None,
    ) -> GraphRunner:
        """`spilled` is the trunk's part in RAM, and the address of its buffer in VRAM."""
        model = self._model
        settings = self._settings
        vram = self.vram
        vram.reserve("CUDA", self._driver_bytes)
        tokens = allocate_mapped(ram, 4 * _native.MAX_ROWS)
        self._link = link = ExpertLink(self._launch, experts, vram, ram, settings, self.vram_reader)
        scratch = Scratch(vram, decode_scratch_bytes(model, GPU_PACING))
        make_ops = partial(SpilledOps, *spilled) if spilled else CudaOps
        ops = make_ops(
            self._launch,
            vram.memory,
            scratch,
            experts,
            link,
            KV_FORMATS[settings.kv_type],
            self.pinned,
        )
        vram.lender = ExpertTier(
            experts.store,
            _native.Tier.VRAM,
            model.experts.pools,
            vram.memory,
            settings.experts_vram,
            link.settle,
        )
        runner = GraphRunner(
            model, ops, vram, ram, experts, embeddings, ngrams, link, context, tokens
        )
        runner.choose_headroom(settings.vram_limit)
        return runner
