"""DeepSeek-V4 and V4.1: compressed attention and experts, on mixed residual streams.

In V4 each block has its own entries, and the first blocks route by token. In V4.1 a few blocks
make or choose the entries for those after them, and some add n-grams.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from moe_engine._native import (
    INDEX_DIM,
    INDEX_HEAD_GROUP,
    LATENT_HEAD_GROUP,
    LATENT_RANK,
    LATENT_ROTATED,
    MOST_INDEX_HEADS,
    RUN_ENTRIES,
    SWIGLU_LIMIT,
)
from moe_engine.experts.layout import Activation
from moe_engine.model_file.formats import FP8
from moe_engine.models.compressed_attention import ChooserSpec, CompressedSpec, CompressorSpec
from moe_engine.models.config import LayerSpec, MixerSpec, ModelConfig, make_config
from moe_engine.models.engram import WithEngram
from moe_engine.models.feed_forward import ExpertsSpec, read_router
from moe_engine.models.header import Header
from moe_engine.models.mixed_streams import read_mixed_streams
from moe_engine.models.ngram_table import read_mapped_ngrams
from moe_engine.models.rope import plain_rope, read_base, read_rope
from moe_engine.models.sparse_attention import MOST_TOKENS, read_indexed_context
from moe_engine.models.token_routing import ListedExpertsSpec, WithTokens
from moe_engine.models.unsupported import NeutralValues
from moe_engine.ops.rings import LONGEST_WINDOW
from moe_engine.ops.tensors import Score

ROOT_SOFTPLUS = 4  # as expert_gating_func
RATIOS = "attention.compress_ratios"
KV_SOURCES = "attention.kv_source_layers"
INDEX_SOURCES = "attention.indexer.source_layers"
CANDIDATES = "attention.indexer.candidate"
MOST_RUNS = 8192
IMAGE_BIAS = "exp_probs_b_vl.bias"  # routes images, which are not implemented
NEUTRAL: NeutralValues = {
    "attention.head_count_kv": (1,),
    "attention.key_length": (LATENT_RANK,),
    "expert_gating_func": (ROOT_SOFTPLUS,),
    "rope.scaling.attn_factor": (1,),
    "swiglu_clamp_exp": (SWIGLU_LIMIT,),
    "swiglu_clamp_shexp": (SWIGLU_LIMIT,),
}


def read_v4_config(header: Header) -> ModelConfig:
    mixers: list[MixerSpec] = []
    for spec in _windowed(header, ratios=(0, 4, 128), head_norms=True):
        if spec.ratio == 4:
            compressor = CompressorSpec(overlap=True, has_bias=True, has_keys=True, pools_keys=True)
            chooser = _read_chooser(header)
            spec = replace(spec, kept=_read_kept(header), compressor=compressor, chooser=chooser)
        elif spec.ratio:
            spec = replace(spec, compressor=CompressorSpec(has_bias=True))
        mixers.append(spec)
    return _config(header, mixers, lagging=False)


def read_v41_config(header: Header) -> ModelConfig:
    other_layout = header.key("engram.layer_ids") in header.file.metadata
    header.require(not other_layout, "another converter's layout of n-grams (engram.layer_ids)")
    mixers: list[MixerSpec] = list(_with_sources(header))
    if ngrams := read_mapped_ngrams(header):
        layers, table = ngrams
        # Its publisher's files give MXFP8 that number, and would be read as noise.
        header.require(table.rows.format != FP8, "an n-gram table of type 43 (MXFP8)")
        if list(layers) != sorted(set(layers)) or layers[-1] >= len(mixers):
            raise header.unsupported("ple.layers")
        for index, layer in enumerate(layers):
            mixers[layer] = WithEngram(mixers[layer], table, index)
    return _config(header, mixers, lagging=True)


def _config(header: Header, mixers: list[MixerSpec], lagging: bool) -> ModelConfig:
    experts = _read_experts(header)
    listed = ListedExpertsSpec(**vars(experts))
    by_token = header.count("hash_layer_count")
    if by_token:
        mixers = [WithTokens(mixers[0]), *mixers[1:]]
    header.file.asked_for.update(f"blk.{layer}.{IMAGE_BIAS}" for layer in range(len(mixers)))
    return make_config(
        header,
        [LayerSpec(mixer, listed if n < by_token else experts) for n, mixer in enumerate(mixers)],
        residual=read_mixed_streams(header, lagging),
        own_keys=("nextn_predict_layers",),
        neutral_values=NEUTRAL,
    )


def _read_experts(header: Header) -> ExpertsSpec:
    for name in ("expert_gating_func", "expert_weights_norm", "swiglu_clamp_exp"):
        if header.key(name) not in header.file.metadata:
            raise header.missing(name)
    width = header.size("expert_feed_forward_length")
    return ExpertsSpec(
        replace(read_router(header), score=Score.ROOT_SOFTPLUS, choice_bias=True),
        width,
        activation=Activation.LIMITED_SWIGLU,
        shared_width=width * header.count("expert_shared_count"),
        shared_gate=False,
    )


def _windowed(header: Header, ratios: tuple[int, ...], head_norms: bool) -> list[CompressedSpec]:
    """Each block's attention, with its ratio and its RoPE but no source of entries yet."""
    heads = header.size("attention.head_count")
    groups = header.size("attention.output_group_count")
    header.require(
        heads % LATENT_HEAD_GROUP == heads % groups == 0, f"{heads} heads in {groups} groups"
    )
    window = header.size("attention.sliding_window")
    if window > LONGEST_WINDOW:
        raise header.unsupported("attention.sliding_window")
    if header.size("rope.dimension_count") != LATENT_ROTATED:
        raise header.unsupported("rope.dimension_count")
    plain = CompressedSpec(
        heads=heads,
        query_rank=header.size("attention.q_lora_rank"),
        groups=groups,
        output_rank=header.size("attention.output_lora_rank"),
        window=window,
        rope=plain_rope(read_base(header), LATENT_ROTATED),
        head_norms=head_norms,
    )
    base = header.number("attention.compress_rope_freq_base")
    stretched = replace(read_rope(header, LATENT_ROTATED, base), magnitude=1.0)
    count = len(header.layer_numbers(_draft_blocks(header)))
    stated = header.whole_numbers(RATIOS, count)
    if not set(stated) <= set(ratios):
        raise header.unsupported(RATIOS)
    return [replace(plain, ratio=ratio, rope=stretched) if ratio else plain for ratio in stated]


def _draft_blocks(header: Header) -> int:
    """Files state an MTP block whether they have one or not. It is never used."""
    has_one = any(".nextn." in name for name in header.file.tensors)
    return header.count("nextn_predict_layers") if has_one else 0


def _with_sources(header: Header) -> Iterator[CompressedSpec]:
    """V4.1's blocks. One with entries needs a source of them, and then one of a choice, at or
    before it and of its own ratio."""
    makers = header.whole_numbers(KV_SOURCES)
    choosers = header.whole_numbers(INDEX_SOURCES)
    rater = header.file.value(header.key(f"{CANDIDATES}_source_layer"), int, -1)
    if rater != -1 and rater not in choosers:
        raise header.unsupported(f"{CANDIDATES}_source_layer")
    made = chosen = rated = 0  # the ratios of the latest
    for layer, spec in enumerate(_windowed(header, ratios=(0, 1, 2), head_norms=False)):
        if layer in makers:
            spec = replace(spec, compressor=CompressorSpec(has_keys=True))
            made, chosen = spec.ratio, 0
        if layer in choosers:
            chooser = _read_chooser(header)
            rated = spec.ratio if layer == rater else rated
            if rated:
                chooser = replace(chooser, kept_runs=_read_runs(header), rates_runs=layer == rater)
            spec = replace(spec, chooser=chooser)
            chosen = spec.ratio
        if spec.ratio or spec.compressor or spec.chooser:
            fits = 0 < spec.ratio == made == chosen and rated in (0, spec.ratio)
            header.require(fits, f"a block ({layer}) of ratio {spec.ratio} with no such source")
            spec = replace(spec, kept=_read_kept(header))
        yield spec


def _read_chooser(header: Header) -> ChooserSpec:
    heads = header.size("attention.indexer.head_count")
    dim = header.size("attention.indexer.key_length")
    header.require(
        heads % INDEX_HEAD_GROUP == 0 and heads <= MOST_INDEX_HEADS and dim == INDEX_DIM,
        f"an indexer of {heads} heads of size {dim}",
    )
    return ChooserSpec(heads, read_indexed_context(header))


def _read_kept(header: Header) -> int:
    kept = header.size("attention.indexer.top_k")
    if kept > MOST_TOKENS:
        raise header.unsupported("attention.indexer.top_k")
    return kept


def _read_runs(header: Header) -> int:
    """Even without the newest, which may be nearly empty, the runs must hold enough entries."""
    if header.size(f"{CANDIDATES}_block_size") != RUN_ENTRIES:
        raise header.unsupported(f"{CANDIDATES}_block_size")
    runs = header.size(f"{CANDIDATES}_top_k_blocks")
    if runs > MOST_RUNS or (runs - 1) * RUN_ENTRIES < _read_kept(header):
        raise header.unsupported(f"{CANDIDATES}_top_k_blocks")
    return runs
