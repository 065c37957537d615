"""Chooses the device and makes its memory plan, for a real start and for `moe-ctl plan`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from moe_engine.backends.cuda.probe import GpuAway, GpuUnusable
from moe_engine.errors import UserError
from moe_engine.memory.base import MIB
from moe_engine.models import setting_notes
from moe_engine.models.base import Model
from moe_engine.protocol import EngineSettings
from moe_engine.runner.draft_memory import objection_to_head
from moe_engine.runner.memory_plan import Budget, DoesNotFit, MemoryPlan, make_plan, vram_headroom

# For what comes and goes outside the arena: read buffers, the kernels' own buffers, logits.
RAM_HEADROOM = 80 * MIB


@dataclass(frozen=True)
class GpuBudgets:
    ram: Budget
    vram: Budget
    notes: tuple[str, ...]


class Devices(Protocol):
    """Where the budgets come from. The loader measures them, and a forecast estimates them."""

    cpu_remedy: str  # how this command's user asks for the CPU

    def glance_at_gpu(self, model: Model) -> GpuBudgets:
        """The budgets before any kernel is compiled, which are a little too large. Raises
        GpuUnusable."""

    def open_gpu(self, model: Model) -> GpuBudgets:
        """Raises GpuUnusable."""

    def check_gpu_is_faster(self) -> None:
        """Raises GpuUnusable."""

    def close_gpu(self) -> None:
        """Undoes those two, even if they failed halfway."""

    def cpu_budget(self) -> Budget:
        """The RAM of an engine that runs without the GPU."""


@dataclass(frozen=True)
class StartPlan:
    model: Model  # without its MTP head, if that would cost too much
    memory: MemoryPlan  # which has a VRAM budget if the GPU was chosen
    notes: tuple[str, ...]  # for the user
    awaited_vram: int | None = None  # see `Ready`


class _HeadInTheWay(Exception):
    """Its text goes on from "the MTP head"."""


def plan_start(model: Model, settings: EngineSettings, devices: Devices) -> StartPlan:
    """Plans for the GPU if it can serve, and otherwise for the CPU. The GPU stays open only if it
    is chosen. Raises UserError if the model cannot start."""
    if settings.device == "cpu":
        return _plan_on(_plan_cpu, model, settings, devices)
    try:
        return _plan_on(_plan_gpu, model, settings, devices)
    except GpuUnusable as error:
        if settings.device == "cuda":
            raise UserError(f"the GPU cannot be used: {error}, or {devices.cpu_remedy}") from None
        reason = str(error)
        awaited = 0 if isinstance(error, GpuAway) else None
    except DoesNotFit as error:
        if error.key != "limits.vram" or settings.device == "cuda":
            raise
        reason = str(error)
        awaited = _vram_worth_waiting_for(error.least_bytes, settings.vram_limit)
    start = _plan_on(_plan_cpu, model, settings, devices)
    notes = (f"running on the CPU, because {reason}", *start.notes)
    return replace(start, notes=notes, awaited_vram=awaited)


def vram_to_end_spill(plan: MemoryPlan, settings: EngineSettings, card_bytes: int) -> int | None:
    """The free VRAM, beside this engine's own, with which a new one would hold the whole trunk.
    None unless it is other programs that keep it from that."""
    if not plan.vram or not plan.spill.matrices:
        return None
    whole = _vram_worth_waiting_for(plan.vram.limit + plan.lacking_vram, settings.vram_limit)
    return whole - plan.vram.limit if whole and whole <= card_bytes else None


def _vram_worth_waiting_for(needed: int, asked: int | None) -> int | None:
    """The free VRAM with which a start would fit, even beside a display. None if none would do."""
    if asked and asked < needed:
        return None
    return needed + vram_headroom(asked, drives_display=True)


def _plan_on(
    plan: Callable[[Model, EngineSettings, Devices], StartPlan],
    model: Model,
    settings: EngineSettings,
    devices: Devices,
) -> StartPlan:
    """Plans for one device. With `auto` drafts, a head that is in the way is left out, and the
    start is then that of a model that never had one."""
    if not _may_leave_head(model):
        return plan(model, settings, devices)
    try:
        return plan(model, settings, devices)
    except _HeadInTheWay as error:
        objection = str(error)
    except DoesNotFit:
        objection = "does not fit"
    except GpuUnusable:
        objection = "does not run on this card"
    start = plan(model.swapped(), settings, devices)
    note = (
        f"drafts come only from the conversation, because the MTP head {objection}; "
        "a number in engine.draft_tokens insists on it"
    )
    return replace(start, notes=(*start.notes, note))


def _may_leave_head(model: Model) -> bool:
    return bool(model.draft_head) and model.draft_tokens is None


def _plan_memory(
    model: Model, settings: EngineSettings, ram: Budget, vram: Budget | None
) -> MemoryPlan:
    plan = make_plan(model, settings, ram, vram)
    if _may_leave_head(model) and (objection := objection_to_head(model, settings, plan)):
        raise _HeadInTheWay(objection)
    return plan


def _plan_gpu(model: Model, settings: EngineSettings, devices: Devices) -> StartPlan:
    try:
        if _may_leave_head(model):  # which is best found before its kernels are compiled
            gpu = devices.glance_at_gpu(model)
            _plan_memory(model, settings, gpu.ram, gpu.vram)
        gpu = devices.open_gpu(model)
        plan = _plan_memory(model, settings, gpu.ram, gpu.vram)
        if settings.device == "auto":
            devices.check_gpu_is_faster()
    except BaseException:
        devices.close_gpu()
        raise
    return StartPlan(model, plan, (*gpu.notes, *plan.notes, *setting_notes(model, settings, True)))


def _plan_cpu(model: Model, settings: EngineSettings, devices: Devices) -> StartPlan:
    plan = _plan_memory(model, settings, devices.cpu_budget(), None)
    return StartPlan(model, plan, (*plan.notes, *setting_notes(model, settings, False)))
