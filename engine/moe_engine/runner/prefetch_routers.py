"""Gives the CPU its own copy of the routers, with which decoding guesses the next experts."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_engine.arithmetic import round_up
from moe_engine.experts.host import HostExperts
from moe_engine.memory.arena import Arena
from moe_engine.memory.base import MIB
from moe_engine.model_file.formats import Q8_0
from moe_engine.models.base import Model
from moe_engine.models.feed_forward import Router
from moe_engine.models.parallel_feed_forward import EXPERTS_NORM, ROUTER_NORM, ParallelSpec
from moe_engine.models.token_routing import ListedExpertsSpec
from moe_engine.models.weights import ALIGNMENT, read_floats

# A GPU gets through several layers while the disk reads one expert; the CPU does not. Looking 1, 3
# and 5 layers ahead saved 7%, 17% and 22% of the wait for a disk of 2.4 GB/s.
GPU_DEPTH = 5
CPU_DEPTH = 1

Floats = NDArray[np.float32]


def routers_bytes(model: Model) -> int:
    routers = sum(_router_bytes(model, router) for router in _routers(model).values())
    own_norms = sum(isinstance(spec, ParallelSpec) for spec in model.config.expert_specs)
    return round_up(routers + own_norms * round_up(4 * model.hidden, ALIGNMENT), MIB)


def enable_prefetch(model: Model, experts: HostExperts, ram: Arena, depth: int) -> None:
    """Loads the routers as Q8_0: that is exact enough for a guess, and each layer reads several.

    They meet the input of an earlier layer's experts. Where routers have a norm to themselves, its
    weights are folded in, and those of the experts' norm are divided out of that input."""
    nbytes = ram.memory.rounded(routers_bytes(model))
    ram.reserve("prefetch", nbytes)
    address = ram.memory.allocate_unmapped(nbytes).address
    prefetcher = experts.compute.prefetcher
    routers = _routers(model)

    def read(name: str) -> Floats:
        return read_floats(experts.disk, experts.cpu, model.file.tensors[name])

    def store(values: NDArray[Any]) -> int:
        nonlocal address
        ram.memory.write(start := address, values)
        address += round_up(values.nbytes, ALIGNMENT)
        return start

    for layer, spec in enumerate(model.config.expert_specs):
        block = f"blk.{model.experts.numbering.model_layers[layer]}"
        has_own_norm = isinstance(spec, ParallelSpec)
        if has_own_norm:
            prefetcher.set_input_factors(layer, store(_inverses(read(f"{block}.{EXPERTS_NORM}"))))
        if not (router := routers.get(layer)):
            continue
        weights = read(f"{block}.ffn_gate_inp.weight")
        if has_own_norm:
            weights *= read(f"{block}.{ROUTER_NORM}")
        bias = f"{block}.ffn_gate_inp.bias"
        prefetcher.set_router(
            layer=layer,
            weights=store(_as_q8_0(weights)),
            format=Q8_0.id,
            rows=router.experts,
            width=model.hidden,
            bias=store(read(bias)) if bias in model.file.tensors else 0,
            score=router.score.value,
            choice_bias=store(read(f"{block}.exp_probs_b.bias")) if router.choice_bias else 0,
        )
    prefetcher.depth = depth


def _routers(model: Model) -> dict[int, Router]:
    """By expert layer. No layer comes before the first, and a draft head's has another input."""
    specs = list(enumerate(model.config.expert_specs))[1 : model.expert_layers]
    return {
        layer: spec.router
        for layer, spec in specs
        if spec.router.has_matrix and not isinstance(spec, ListedExpertsSpec)
    }


def _router_bytes(model: Model, router: Router) -> int:
    """With room for both biases."""
    sizes = Q8_0.row_bytes(model.hidden), 4, 4
    return sum(round_up(router.experts * size, ALIGNMENT) for size in sizes)


def _inverses(weights: Floats) -> Floats:
    """What a weight of 0 has erased stays 0."""
    inverses = np.zeros_like(weights)
    np.divide(1, weights, out=inverses, where=np.abs(weights) > 1e-20)
    return inverses


def _as_q8_0(values: Floats) -> NDArray[np.uint8]:
    groups = values.reshape(-1, 32)
    with np.errstate(all="ignore"):  # damaged weights only spoil the guesses
        scales = np.abs(groups).max(axis=1, keepdims=True) / 127
        steps = np.nan_to_num(np.rint(groups / scales)).astype(np.int8)
        return np.hstack([scales.astype("<f2").view(np.uint8), steps.view(np.uint8)])
