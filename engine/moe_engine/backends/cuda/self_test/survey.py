"""Finds the checks that a model needs, by running it over ops that only take notes.

`Survey` implements `Ops` itself, so a new op cannot be added without a check. A test fails if
the checks of all the stand-in models leave any kernel unlaunched.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from moe_engine._native import DELTA_DIM, LATENT_RANK
from moe_engine.backends.cuda import matmul
from moe_engine.backends.cuda.self_test import (
    attention_checks,
    indexer_checks,
    recurrent_checks,
    row_checks,
    stream_checks,
)
from moe_engine.backends.cuda.self_test.checks import Results
from moe_engine.backends.cuda.self_test.entry_survey import EntrySurvey
from moe_engine.experts.layout import Activation, ExpertLayout, LayerExperts, SlotPart
from moe_engine.model_file.formats import F32
from moe_engine.models.base import Model
from moe_engine.ops.indexer import Indexer
from moe_engine.ops.operands import Readers, can_prepare
from moe_engine.ops.phase import Phase
from moe_engine.ops.streams import Branch, Gates
from moe_engine.ops.tensors import (
    NO_WINDOW,
    SOFTMAX,
    Attention,
    Convolution,
    DeltaRule,
    Latent,
    Matrix,
    Ring,
    Routing,
    Scoring,
    Selection,
    Tensor,
    Tile,
)
from moe_engine.runner.dry_run import CpuCountingOps

EXPERT_SIZE = 512  # both ways: two of the largest blocks
SPARE_EXPERTS = 2  # in a layer, beside those that a token uses


class Check(NamedTuple):
    subject: str  # for the user
    run: Callable[..., Results]  # takes a bench, then the arguments
    arguments: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"{self.run.__name__}{self.arguments}"


class CheckList(NamedTuple):
    checks: list[Check]
    experts: ExpertLayout  # of the benches: a small layer for each kind that the model has


def list_checks(model: Model, multiprocessors: int) -> CheckList:
    survey = Survey(model.experts, multiprocessors)
    tiles = [Tile(0, 1, 0)]
    model.step(survey, survey.empty(1, model.hidden), tiles)
    if model.draft_head:
        inputs = survey.empty(1 + model.draft_head.summary_rows, model.hidden)
        model.draft_head.draft(model.vocab, survey, inputs, tiles)
    survey.note("sampling", row_checks.sampling)
    layout = ExpertLayout(survey.kinds, survey.used + SPARE_EXPERTS, survey.used, survey.used)
    return CheckList(list(survey.found.values()), layout)


class Survey(EntrySurvey):
    """Notes a check for each op. It keeps a layer's options, and makes its sizes small."""

    def __init__(self, experts: ExpertLayout, multiprocessors: int) -> None:
        counting = CpuCountingOps(experts, 0)  # for its addresses with nothing behind them
        super().__init__(counting.memory, counting.scratch, experts, counting.kv)
        self._multiprocessors = multiprocessors
        self.used = max(experts.used, 2)  # so that each device gets one
        self.kinds: list[LayerExperts] = []
        self.found: dict[str, Check] = {}

    def note(self, subject: str, run: Callable[..., Results], *arguments: Any) -> None:
        check = Check(subject, run, arguments)
        self.found[repr(check)] = check

    def norm(self, x: Tensor, weight: Matrix, epsilon: float, gate: Tensor | None = None) -> Tensor:
        self.note("norms", row_checks.norm, weight.width, gate is not None)
        return x

    def norm_for(
        self,
        readers: Readers,
        x: Tensor,
        weight: Matrix,
        epsilon: float,
        gate: Tensor | None = None,
        sigmoid_gate: bool = False,
    ) -> Tensor:
        if can_prepare(Phase.PREFILL, readers, x, weight):
            runs = min(x.width // weight.width, 4)
            for format in dict.fromkeys(reader.format for reader in readers):
                arguments = format, weight.width, runs, gate is not None, sigmoid_gate
                self.note("norms", row_checks.norm_for_product, *arguments)
        return super().norm_for(readers, x, weight, epsilon, gate, sigmoid_gate)

    def linear(self, x: Tensor, *matrices: Matrix) -> list[Tensor]:
        for format in (matrix.format for matrix in matrices):
            subject = f"{format.name} matrices"
            tall = matmul.tall_rows(self._multiprocessors) + 1
            self.note(subject, row_checks.products, format)
            self.note(subject, row_checks.few_rows, format)
            self.note(subject, row_checks.tall_product, format, tall)
        return [self.empty(x.rows, matrix.rows) for matrix in matrices]

    def add_linear(
        self,
        total: Tensor,
        x: Tensor,
        matrix: Matrix,
        scale: float = 1.0,
        gate: Tensor | None = None,
    ) -> None:
        self.linear(x, matrix)

    def activate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        self.note("activations", row_checks.activate, activation)
        return gate

    def add(self, total: Tensor, x: Tensor) -> None:
        self.note("sums", row_checks.add)

    def add_norm(
        self, total: Tensor, x: Tensor, weight: Matrix, epsilon: float, factor: Matrix | None = None
    ) -> None:
        self.note("norms", row_checks.add_norm, x.width, factor is not None)

    def soft_cap(self, x: Tensor, limit: float) -> None:
        self.note("the cap on logits", row_checks.soft_cap)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, layer: Attention, tile: Tile) -> Tensor:
        if layer.heads:  # a layer that only stores KV also attends in a draft
            heads = attention_checks.KV_HEADS * layer.heads // layer.kv_heads
            small = replace(
                layer,
                heads=heads,
                kv_heads=attention_checks.KV_HEADS,
                values_before=2 * layer.dim,
                index_before=0,
                scale=layer.dim**-0.5,
                window=NO_WINDOW if layer.window == NO_WINDOW else attention_checks.WINDOW,
                sinks=layer.sinks and Matrix(F32, 1, heads),
                ring=layer.ring and Ring(0, 0, 0),  # the check gives it its sizes
            )
            self.note("attention", attention_checks.attention, small)
        return self.empty(q.rows, layer.heads * layer.dim)

    def latent_attention(self, q: Tensor, kv: Tensor, layer: Latent, tile: Tile) -> Tensor:
        if layer.heads:  # a layer that only stores latents also attends in a draft
            heads = min(layer.heads, attention_checks.LATENT_HEADS)
            to_latent = replace(layer.to_latent, rows=heads * LATENT_RANK)
            from_latent = replace(layer.from_latent, rows=heads * attention_checks.LATENT_VALUE_DIM)
            small = replace(
                layer, heads=heads, to_latent=to_latent, from_latent=from_latent, values_before=64
            )
            self.note("latent attention", attention_checks.latent_attention, small)
        return self.empty(q.rows, layer.from_latent.rows)

    def select_groups(
        self, queries: Tensor | None, keys: Tensor, layer: Indexer, tile: Tile
    ) -> Selection:
        self.note("sparse attention", indexer_checks.group_keys)
        self.note("sparse attention", indexer_checks.choice_of_groups)
        return Selection(0, attention_checks.KEPT_GROUPS)

    def spread(self, x: Tensor, streams: int) -> Tensor:
        self.note("residual streams", stream_checks.streams)
        return self.empty(x.rows, streams * x.width)

    def grouped_norm(
        self, x: Tensor, weight: Matrix, epsilon: float, gate: Tensor | None = None
    ) -> Tensor:
        self.note("norms", stream_checks.grouped_norm, weight.rows, weight.width, gate is not None)
        return x

    def read_streams(self, out: Tensor, x: Tensor, gates: Gates, branch: Branch | None) -> None:
        self.linear(x, *gates.inputs, gates.up)
        formats = (matrix.format for matrix in (gates.up, *gates.inputs))
        self.note("residual streams", stream_checks.stream_gates, *formats)

    def add_to_streams(self, x: Tensor, branch: Branch) -> None:
        self.note("residual streams", stream_checks.streams)

    def table_rows(self, tile: Tile, width: int) -> Tensor:
        self.note("n-grams", stream_checks.ngram_values)
        return self.empty(tile.rows, width)

    def gate_by_match(self, out: Tensor, keys: Tensor, queries: Tensor, value: Tensor) -> None:
        self.note("n-grams", stream_checks.ngram_values)

    def add_spaced_convolution(
        self, total: Tensor, x: Tensor, layer: Convolution, spacing: int, tile: Tile
    ) -> None:
        self.note("n-grams", stream_checks.spaced_convolution, spacing)

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        self.note("drafts", row_checks.join)
        return self.empty(left.rows, 2 * left.width)

    def delay(self, x: Tensor, state_offset: int, tile: Tile) -> Tensor:
        self.note("drafts", recurrent_checks.delay)
        return x

    def convolve(self, x: Tensor, layer: Convolution, tile: Tile) -> Tensor:
        small = replace(layer, taps=replace(layer.taps, rows=8 * DELTA_DIM), state_offset=0)
        self.note("convolutions", recurrent_checks.convolution, small)
        return x

    def delta_rule(
        self, qkv: Tensor, alpha: Tensor, beta: Tensor, layer: DeltaRule, tile: Tile
    ) -> Tensor:
        vector = Matrix(F32, 1, 4)
        small = replace(
            layer, key_heads=2, value_heads=4, decay=vector, bias=vector, state_offset=0
        )
        self.note("DeltaNet", recurrent_checks.delta_rule, small)
        self.note("DeltaNet", recurrent_checks.delta_chunks, small)
        return self.empty(qkv.rows, layer.value_heads * DELTA_DIM)

    def route(self, u: Tensor, logits: Tensor, layer: int, scoring: Scoring = SOFTMAX) -> Routing:
        vector = Matrix(F32, 1, max(logits.width, self.used))
        choice_bias = scoring.choice_bias and vector
        blank = replace(scoring, choice_bias=choice_bias, scales=scoring.scales and vector)
        self.note("routing", row_checks.routing, vector.width, blank)
        return Routing(layer, 0, 0)

    def add_experts(self, total: Tensor, u: Tensor, routing: Routing, scale: float = 1.0) -> None:
        kind = _small_experts(self.experts.layers[routing.layer])
        if kind not in self.kinds:
            formats = "/".join(dict.fromkeys(part.format.name for part in kind.matrices))
            self.note(f"{formats} experts", row_checks.experts, len(self.kinds), self.experts.dense)
            self.kinds.append(kind)


def _small_experts(layer: LayerExperts) -> LayerExperts:
    gate, up, down = (SlotPart(p.format, EXPERT_SIZE, EXPERT_SIZE, 0, 0) for p in layer.matrices)
    biases = tuple(SlotPart(p.format, 1, EXPERT_SIZE, 0, 0) for p in layer.biases)
    return replace(layer, gate=gate, up=up, down=down, biases=biases)
