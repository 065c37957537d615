"""From settings to a runner with its weights loaded."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from moe_engine import _native
from moe_engine.backends.card_memory import CardMemory
from moe_engine.backends.cpu.ops import CpuOps
from moe_engine.backends.cpu.vision import CpuVisionOps
from moe_engine.backends.cuda import probe
from moe_engine.backends.device_choice import (
    RAM_HEADROOM,
    GpuBudgets,
    StartPlan,
    plan_start,
    vram_to_end_spill,
)
from moe_engine.checkpoints.identity import hash_with_evidence
from moe_engine.errors import GpuFault, UserError
from moe_engine.experts.host import HostExperts
from moe_engine.experts.learning import LearnedSuite, learned_path
from moe_engine.experts.tier import ExpertTier
from moe_engine.host import machine
from moe_engine.host.cores import auto_threads
from moe_engine.memory.arena import Arena, Refused
from moe_engine.memory.base import Block, Memory, mebibytes
from moe_engine.memory.host import HostMemory
from moe_engine.memory.scratch import Scratch
from moe_engine.model_file.gds import VramReader
from moe_engine.model_file.projector import Projector, read_projector
from moe_engine.model_file.reader import Disk
from moe_engine.models.base import Model
from moe_engine.models.weights import load_tensor, total_bytes
from moe_engine.ops.tensors import KV_FORMATS
from moe_engine.ops.vision import VisionOps
from moe_engine.protocol import EngineSettings
from moe_engine.runner.embedding import Embeddings
from moe_engine.runner.image_encoder import ImageEncoder
from moe_engine.runner.memory_plan import (
    CPU_PACING,
    Budget,
    MemoryPlan,
    decode_scratch_bytes,
)
from moe_engine.runner.ngram_rows import NgramRows
from moe_engine.runner.prefetch_routers import CPU_DEPTH, GPU_DEPTH, enable_prefetch
from moe_engine.runner.runner import Runner
from moe_engine.runner.spill import NO_SPILL, Spill

if TYPE_CHECKING:
    from moe_engine.backends.cuda.driver import Gpu
    from moe_engine.backends.cuda.setup import GpuSetup

Progress = Callable[[str, float], None]

LOAD_TRIES = 4  # on a card whose driver refuses memory that it had just reported as free
LOAD_RETRY_SECONDS = 1.0


@dataclass
class Engine:
    runner: Runner
    device: str
    settings: EngineSettings  # these and the plan follow live changes
    plan: MemoryPlan
    notes: tuple[str, ...]
    ram: Arena
    vram: Arena | None = None
    awaited_vram: int | None = None  # see `Ready`
    image_encoder: ImageEncoder | None = None

    @property
    def context(self) -> int:
        return self.plan.context


def load_engine(
    model: Model, settings: EngineSettings, progress: Progress = lambda *_: None
) -> Engine:
    loader = _Loader(model, settings, progress)
    while True:
        try:
            start = plan_start(model, settings, loader)
            loader.model = start.model
            return loader.load_on_gpu(start) if start.memory.vram else loader.load_on_cpu(start)
        except Refused as refusal:  # another program was quicker, so measure and plan again
            loader.close_gpu()
            loader.refusals.append(str(refusal))
        time.sleep(LOAD_RETRY_SECONDS)


class _Loader:
    """Measures this machine's devices for `plan_start`, and then loads the model on one."""

    cpu_remedy = "pass --device cpu"

    def __init__(self, model: Model, settings: EngineSettings, progress: Progress) -> None:
        self.model = model
        self.settings = settings
        self.progress = progress
        self.kv = KV_FORMATS[settings.kv_type]
        self.ram_limit = machine.ram_limit(settings.ram_limit)
        self.disk = Disk(model.file.paths, threads=settings.read_threads)
        self.refusals: list[str] = []  # one for each load that the driver has ended
        # These three are set while the GPU is open.
        self._gpu: Gpu | None = None
        self._gpu_setup: GpuSetup | None = None
        self._gpu_experts: HostExperts | None = None

    def glance_at_gpu(self, model: Model) -> GpuBudgets:
        vram = CardMemory.of(self._card()).budget(model, self.settings, self.ram_limit)
        return GpuBudgets(self._ram_budget(), vram, ())

    def open_gpu(self, model: Model) -> GpuBudgets:
        self.model = model
        gpu = self._card()
        from moe_engine.backends.cuda.setup import GpuSetup

        self._gpu_experts = self._experts(on_gpu=True)
        self.progress("preparing the GPU's kernels", 0.0)
        self._gpu_setup = GpuSetup(gpu, model, self.settings, self.ram_limit)
        return GpuBudgets(self._ram_budget(), self._gpu_setup.budget, tuple(self._gpu_setup.notes))

    def check_gpu_is_faster(self) -> None:
        assert self._gpu_setup and self._gpu_experts
        self._gpu_setup.check_faster_than(self._gpu_experts.cpu)

    def close_gpu(self) -> None:
        if self._gpu_setup:
            self._gpu_setup.pinned.close()
        if self._gpu:
            with contextlib.suppress(GpuFault):  # a kernel's fault fails every later call
                self._gpu.close()
        self._gpu = None
        self._gpu_setup = None
        self._gpu_experts = None

    def cpu_budget(self) -> Budget:
        return self._ram_budget()

    def load_on_cpu(self, start: StartPlan) -> Engine:
        model = self.model
        plan = start.memory
        experts = self._experts(on_gpu=False)
        ram = self._ram_arena(HostMemory(), plan.ram)
        self._lend_ram(plan, ram, experts)
        self._load_trunk(ram, experts)
        scratch = Scratch(ram, decode_scratch_bytes(model, CPU_PACING))
        ops = CpuOps(ram.memory, scratch, experts, self.kv)
        embeddings = self._embeddings(plan, ram, experts)
        runner = Runner(model, ops, ram, experts, embeddings, self._ngrams(plan, ram, experts))
        ram.refill()
        engine = Engine(
            runner, "cpu", self.settings, plan, start.notes, ram, None, start.awaited_vram
        )
        make_ops = partial(CpuVisionOps, ram.memory, scratch, experts.cpu)
        return self._with_image_encoder(engine, lambda _: make_ops)

    def load_on_gpu(self, start: StartPlan) -> Engine:
        assert self._gpu and self._gpu_setup and self._gpu_experts
        setup = self._gpu_setup
        experts = self._gpu_experts
        plan = start.memory
        assert plan.vram
        setup.vram.resize(plan.vram.limit)
        ram = self._ram_arena(setup.pinned, plan.ram)
        buffer = self._load_trunk(setup.vram, experts, setup.vram_reader, plan.spill)
        spilled = None
        if plan.spill.matrices:
            spilled = self._load_spill(ram, experts, plan.spill), buffer
        embeddings = self._embeddings(plan, ram, experts)
        ngrams = self._ngrams(plan, ram, experts)
        runner = setup.runner(experts, embeddings, ngrams, ram, plan.context, spilled)
        self.progress("setting up the expert tiers", 0.0)
        self._lend_ram(plan, ram, experts, setup.settle)  # only now: pinned RAM may be capped
        ram.refill()
        setup.vram.refill()
        awaited = vram_to_end_spill(plan, self.settings, self._gpu.total_bytes())
        engine = Engine(
            runner, self._gpu.name, self.settings, plan, start.notes, ram, setup.vram, awaited
        )
        return self._with_image_encoder(engine, partial(setup.vision_ops, runner, ram))

    def _with_image_encoder(
        self, engine: Engine, ops_for: Callable[[Projector], Callable[[], VisionOps]]
    ) -> Engine:
        """Reads only the projector's header. One that has gone bad since the gateway checked it
        must not keep text from being served."""
        if path := self.settings.projector_path:
            try:
                projector = read_projector(Path(path), self.model.file)
            except UserError as error:
                return replace(engine, notes=(*engine.notes, f"images are refused: {error}"))
            identity = hash_with_evidence(b"", projector.file)
            engine.image_encoder = ImageEncoder(
                projector, identity, engine.ram, ops_for(projector), on_gpu=bool(engine.vram)
            )
        return engine

    def _card(self) -> Gpu:
        if len(self.refusals) >= LOAD_TRIES:
            raise probe.GpuAway(f"{self.refusals[-1]}; close other programs that use the card")
        if not self._gpu:
            self._gpu = probe.open_gpu()
            if self.settings.multiprocessor_limit:
                self._gpu.confine(self.settings.multiprocessor_limit)
        return self._gpu

    def _ram_budget(self) -> Budget:
        return Budget(
            self.ram_limit, self.settings.gateway_ram + machine.resident_bytes() + RAM_HEADROOM
        )

    def _experts(self, on_gpu: bool) -> HostExperts:
        layout = self.model.experts
        folder = self.settings.learned_dir
        learned = LearnedSuite(learned_path(folder, self.model.file) if folder else None, layout)
        threads = auto_threads(on_gpu)
        layers = self.model.expert_layers
        return HostExperts(layout, self.disk, self.settings, threads, learned, layers)

    def _ram_arena(self, memory: Memory, budget: Budget) -> Arena:
        arena = Arena(memory, budget.limit)
        arena.reserve("runtime", budget.runtime)
        return arena

    def _lend_ram(
        self,
        plan: MemoryPlan,
        ram: Arena,
        experts: HostExperts,
        settle: Callable[[], None] = lambda: None,
    ) -> None:
        pools = self.model.experts.pools
        cap = self.settings.experts_ram
        ram.lender = ExpertTier(experts.store, _native.Tier.RAM, pools, ram.memory, cap, settle)
        if "prefetch" in plan.ram_needs:
            enable_prefetch(self.model, experts, ram, GPU_DEPTH if plan.vram else CPU_DEPTH)

    def _load_trunk(
        self,
        arena: Arena,
        experts: HostExperts,
        direct: VramReader | None = None,
        spill: Spill = NO_SPILL,
    ) -> int:
        """Loads all but the spill, and returns the address of the spill's buffer."""
        kept = [matrix for matrix in self.model.weights.matrices if matrix not in spill.matrices]
        address = arena.allocate("trunk", total_bytes(kept) + spill.buffer_bytes).address
        self.model.weights.load(
            kept,
            self.disk,
            experts.cpu,
            arena.memory,
            address,
            lambda done: self.progress("loading weights", done),
            direct,
        )
        return address + total_bytes(kept)

    def _load_spill(self, ram: Arena, experts: HostExperts, spill: Spill) -> Block:
        block = ram.allocate("trunk", spill.ram_bytes)
        if not block.gpu_address:
            raise Refused(
                f"the trunk does not fit the card, and its driver does not pin the "
                f"{mebibytes(block.nbytes)} of RAM for the rest"
            )
        self.model.weights.load(
            spill.matrices,
            self.disk,
            experts.cpu,
            ram.memory,
            block.address,
            lambda done: self.progress("loading weights into RAM", done),
        )
        for matrix in spill.matrices:
            matrix.address += block.gpu_address - block.address
        return block

    def _ngrams(self, plan: MemoryPlan, ram: Arena, experts: HostExperts) -> NgramRows | None:
        if not self.model.ngram_table:
            return None
        ram.reserve("n-grams", plan.ram_needs["n-grams"])
        return NgramRows(self.model.ngram_table, self.model.file.paths, self.disk, experts.cpu)

    def _embeddings(self, plan: MemoryPlan, ram: Arena, experts: HostExperts) -> Embeddings:
        model = self.model
        info = self.model.embedding
        rows = plan.embedding_rows
        address = model.output.address
        if rows:  # which only the CPU reads
            ram.reserve("embeddings", ram.memory.rounded(rows * info.row_bytes))
            address = ram.memory.allocate_unmapped(rows * info.row_bytes).address
        if rows == model.vocab:
            load_tensor(self.disk, info, ram.memory, address)
        return Embeddings(
            info, model.config.embedding_scale, self.disk, experts.cpu, address, rows or model.vocab
        )
