"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.6's blocks on several residual streams, with n-gram
embeddings, sparse attention, and a sigmoid on DeltaNet's output."""

from __future__ import annotations

from dataclasses import replace

from moe_engine._native import GROUP_TOKENS
from moe_engine.models.attention import AttentionSpec
from moe_engine.models.config import DraftSpec, LayerSpec, MixerSpec, ModelConfig, make_config
from moe_engine.models.delta_net import DeltaNetSpec, read_delta_net
from moe_engine.models.header import Header
from moe_engine.models.ngram_table import read_ngrams
from moe_engine.models.ngrams import WithNgrams
from moe_engine.models.qwen35 import read_experts, read_gated_attention
from moe_engine.models.sparse_attention import read_sparse_attention
from moe_engine.models.streams import read_streams

RATIOS = "attention.compress_ratios"


def read_config(header: Header) -> ModelConfig:
    tensors = header.file.tensors
    streams = read_streams(header)
    experts = read_experts(header)
    dense = read_gated_attention(header)
    draft_blocks = header.count("nextn_predict_layers")
    mixers: list[MixerSpec] = []
    for layer in header.layer_numbers(draft_blocks, first_tensor="hc_attn_norm"):
        if f"blk.{layer}.attn_output.weight" in tensors:
            mixers.append(_attention(header, dense, layer))
        else:
            mixers.append(replace(read_delta_net(header), sigmoid_gate=True))
    if ngrams := read_ngrams(header):
        layer, table = ngrams
        if layer >= len(mixers) or not isinstance(mixers[layer], DeltaNetSpec):
            raise header.unsupported("ple.layers")
        mixers[layer] = WithNgrams(mixers[layer], table, streams.count)
    draft = None
    if header.has_draft_block(len(mixers)):
        draft = DraftSpec(_attention(header, dense, len(mixers)), experts)
    layers = [LayerSpec(mixer, experts) for mixer in mixers]
    own_keys = ("nextn_predict_layers",)
    return make_config(header, layers, draft=draft, residual=streams, own_keys=own_keys)


def _attention(header: Header, dense: AttentionSpec, layer: int) -> AttentionSpec:
    """Sparse, in groups of the one size that there are kernels for. The model's header says nothing
    of an MTP block from another file, and some state 0 for their own."""
    stated = header.file.metadata.get(header.key(RATIOS))
    if stated is None:
        raise header.missing(RATIOS)
    ratios = stated if isinstance(stated, list) else [stated] * (layer + 1)
    drafts = header.has_draft_block(layer)
    if ratios[layer : layer + 1] not in ([[GROUP_TOKENS], [0], []] if drafts else [[GROUP_TOKENS]]):
        raise header.unsupported(RATIOS)
    return read_sparse_attention(header, dense)
