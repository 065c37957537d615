"""From a config to a model: builds each block, and lays out the experts."""

from __future__ import annotations

from moe_engine._native import MAX_USED
from moe_engine.errors import UserError
from moe_engine.experts.layout import ExpertLayout
from moe_engine.model_file.header import GgufFile
from moe_engine.models.base import Layer, Model
from moe_engine.models.builder import Builder
from moe_engine.models.config import ModelConfig
from moe_engine.models.draft_head import DraftHead, PlainDraftHead
from moe_engine.models.header import Header
from moe_engine.models.stream_draft_head import StreamDraftHead
from moe_engine.models.streams import Streams
from moe_engine.models.unsupported import refuse_other_tensors
from moe_engine.ops.tensors import KV_FORMATS
from moe_engine.protocol import EngineSettings

MAX_EXPERTS = 1024


def assemble(
    header: Header, config: ModelConfig, settings: EngineSettings, with_head: bool = False
) -> Model:
    """Declares every tensor, and reads none. A head's parts of a page and of the state come last,
    so the rest of both is as without it."""
    file = header.file
    used, required = _experts_for_a_token(config, settings)
    _check_experts(header, config, used)

    builder = Builder(
        file, config.hidden, config.epsilon, KV_FORMATS[settings.kv_type], config.residual
    )
    embedding = file.tensor("token_embd.weight", config.vocab, config.hidden)
    tied = "output.weight" not in file.tensors
    output_name = embedding.name if tied else "output.weight"
    output = builder.weights.matrix(output_name, config.vocab, config.hidden)
    read_output = builder.residual.output()
    layers = tuple(
        Layer(spec.mixer.build(builder, number), spec.feed_forward.build(builder, number))
        for number, spec in enumerate(config.layers)
    )
    refuse_other_tensors(header, len(layers))

    draft_head: DraftHead | None = None
    if with_head and config.draft:
        block = len(layers)
        if isinstance(builder.residual, Streams):
            draft_head = StreamDraftHead(config.draft, builder, block, builder.residual, output)
        else:
            draft_head = PlainDraftHead(config.draft, builder, block, read_output, output)
    experts = [builder.experts.get(number) for number in range(len(layers) + bool(draft_head))]
    may_idle = bool(draft_head) and settings.draft_tokens is None
    return Model(
        file=file,
        config=config,
        weights=builder.weights,
        experts=ExpertLayout(experts, config.router.experts, used, required, may_idle),
        embedding=embedding,
        layers=layers,
        residual=builder.residual,
        read_output=read_output,
        output=output,
        tied=tied,
        kv_values=builder.kv_values,
        kv_parts=tuple(builder.kv_parts),
        index_values=builder.index_values,
        ngram_table=builder.ngram_table,
        ngram_layer=builder.ngram_layer,
        state_bytes=builder.state_bytes,
        draft_head=draft_head,
        draft_tokens=settings.draft_tokens,
    )


def draft_is_unpruned(file: GgufFile, config: ModelConfig) -> bool:
    """Whether the MTP block has more experts than the layers, as pruning leaves it. The cache takes
    one count for all, so such a block cannot run."""
    down = file.tensors.get(f"blk.{len(config.layers)}.ffn_down_exps.weight")
    return down is not None and down.shape[0] > config.router.experts


def _experts_for_a_token(config: ModelConfig, settings: EngineSettings) -> tuple[int, int]:
    """How many a token uses, and how many of those it waits for, with the settings applied."""
    own = config.router.used
    used = settings.experts_used or own
    if used > own:
        raise UserError(f"model.experts_used is {used}; use 1 to the model's {own}")
    required = settings.experts_required or used
    if required > used:
        raise UserError(
            f"model.experts_required is {required}; use 1 to the {used} that each token uses"
        )
    return used, required


def _check_experts(header: Header, config: ModelConfig, used: int) -> None:
    """Refuses experts that the kernels or the cache cannot take."""
    count = config.router.experts
    header.require(
        used <= min(count, MAX_USED) and count <= MAX_EXPERTS, f"{used} of {count} experts"
    )
    specs = config.expert_specs
    counts = {(spec.router.experts, spec.router.used) for spec in specs}
    header.require(len(counts) == 1, "layers with different numbers of experts")
    for spec in specs:
        header.require(spec.width % 32 == 0, f"experts of width {spec.width}")
