"""The keys and tensors of DeepSeek-V4-Flash (`deepseek4`) and V4.1-Flash (`deepseek41`), at full
size or tiny. The experts are in MXFP4, the trunk in Q8_0 and the n-gram table in IQ4_NL."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Q

from standins.blueprint import Blueprint, Tensor
from standins.ngrams import MULTIPLIERS, hash_keys, primes_from, table_tensor
from standins.vocab import DEEPSEEK_SPECIALS, Vocab, made_up_vocab

HEAD_DIM = 512
INDEX_DIM = 128
STREAMS = 4
NGRAM = 4
TEMPLATE = Path(__file__).with_name("deepseek.jinja").read_text()
V4_TEMPLATE = TEMPLATE.replace("｜ calls", "｜tool_calls").replace("DSML｜ ", "DSML｜")
ATTENTION_GAIN = 0.4  # so that a choice of entries which rounding tips does not weigh too much
FEED_FORWARD_GAIN = 4.0  # so that some products reach the clamp


@dataclass(frozen=True, kw_only=True)
class Size:
    layers: int
    hidden: int
    heads: int = 64
    groups: int = 8
    query_rank: int
    output_rank: int = 1024
    window: int = 128
    index_heads: int
    top_k: int = 512
    experts: int
    experts_used: int = 6
    expert_width: int
    context: int = 1_048_576
    vocab: int = 129_280
    first_special: int = 128_000
    token_layers: int = 0  # that route by token
    # V4.1 alone has these.
    kept_runs: int = 0
    heads_per_ngram: int = 0
    head_rows: int = 0  # each head has a prime number of the table's rows, from here up
    row_width: int = 256


_TINY: dict[str, Any] = dict(
    hidden=128, heads=4, groups=2, query_rank=64, output_rank=64, window=16, top_k=8, experts=8,
    experts_used=3, expert_width=64, context=4096, vocab=1088, first_special=1060,
)  # fmt: skip
_V4 = Size(
    layers=43, hidden=4096, query_rank=1024, index_heads=64, experts=256, expert_width=2048,
    token_layers=3,
)  # fmt: skip
_V41 = Size(
    layers=40, hidden=5120, query_rank=1280, index_heads=32, experts=384, expert_width=2304,
    kept_runs=2048, heads_per_ngram=8, head_rows=16_000_000,
)  # fmt: skip
V4_SIZES = {"full": _V4, "tiny": replace(_V4, **_TINY, layers=4, token_layers=1)}
V41_SIZES = {
    "full": _V41,
    "tiny": replace(
        _V41, **_TINY, layers=6, kept_runs=3, heads_per_ngram=2, head_rows=500, row_width=32
    ),
}


@dataclass(frozen=True)
class Layout:
    """Which blocks do what. With fewer blocks, each kind keeps about its share."""

    ratios: list[int]
    makers: list[int]  # of entries
    choosers: list[int]
    ngram_layers: list[int]

    @classmethod
    def of(cls, s: Size) -> Layout:
        blocks = range(s.layers)
        plain = 2 if s.layers > 8 else 1
        if not s.kept_runs:
            ratios = [0 if n < plain else (4, 128)[(n - plain) % 2] for n in blocks]
            return cls(ratios, [*blocks[plain:]], [*blocks[plain::2]], [])
        half = s.layers // 2
        ratios = [0 if n < plain else 2 if n < half else 1 for n in blocks]
        makers = [*blocks[plain:half:6], half]
        later = blocks[half + 4 :: 4] or blocks[-1:]
        return cls(ratios, makers, [*makers, *later], [1, min(14, half + 1)])


def blueprint(s: Size, vocab: Vocab | None = None, template: str | None = None) -> Blueprint:
    vocab = vocab or made_up_vocab(s.vocab, s.first_special, DEEPSEEK_SPECIALS)
    layout = Layout.of(s)
    architecture = "deepseek41" if s.kept_runs else "deepseek4"
    keys = _keys(s, layout) | (_v41_keys(s, layout, len(vocab.tokens)) if s.kept_runs else {})
    fields = {
        "general.name": f"DeepSeek-V4{'.1' * bool(s.kept_runs)}-Flash (random-weight stand-in)",
        **{f"{architecture}.{key}": value for key, value in keys.items()},
        **vocab.fields("joyai-llm", bos=DEEPSEEK_SPECIALS[0], eos=DEEPSEEK_SPECIALS[1]),
        "tokenizer.chat_template": template or (TEMPLATE if s.kept_runs else V4_TEMPLATE),
    }
    table = len(vocab.tokens), s.hidden
    tensors = [
        Tensor("output.weight", table, Q.Q8_0),
        Tensor("output_norm.weight", (s.hidden,), Q.F32),
        Tensor("token_embd.weight", table, Q.Q8_0),
    ]
    for layer in range(s.layers):
        tensors += _attention_tensors(s, layout, layer)
        tensors += _expert_tensors(s, layer, len(vocab.tokens))
    if s.kept_runs:
        tensors.append(table_tensor(sum(_head_sizes(s, layout)), s.row_width))
    else:
        tensors += _stream_tensors(s, "output_hc", STREAMS, parts=1)
    return Blueprint(architecture, fields, tensors)


def _keys(s: Size, layout: Layout) -> dict[str, Any]:
    return {
        "block_count": s.layers,
        "context_length": s.context,
        "embedding_length": s.hidden,
        "attention.head_count": s.heads,
        "attention.head_count_kv": 1,
        "attention.key_length": HEAD_DIM,
        "attention.value_length": HEAD_DIM,
        "attention.sliding_window": s.window,
        "attention.q_lora_rank": s.query_rank,
        "attention.output_group_count": s.groups,
        "attention.output_lora_rank": s.output_rank,
        "attention.layer_norm_rms_epsilon": 1e-20 if s.kept_runs else 1e-6,
        "attention.compress_ratios": [*layout.ratios, 0],  # as published: one too many
        "attention.compress_rope_freq_base": 160_000.0,
        "attention.indexer.head_count": s.index_heads,
        "attention.indexer.key_length": INDEX_DIM,
        "attention.indexer.top_k": s.top_k,
        "rope.dimension_count": 64,
        "rope.freq_base": 1e4,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": s.context // 16,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
        "expert_count": s.experts,
        "expert_used_count": s.experts_used,
        "expert_feed_forward_length": s.expert_width,
        "expert_shared_count": 1,
        "expert_gating_func": 4,
        "expert_weights_norm": True,
        "expert_weights_scale": 1.5,
        "swiglu_clamp_exp": [10.0] * s.layers,
        "swiglu_clamp_shexp": [10.0] * s.layers,
        "hyper_connection.count": STREAMS,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
        "hash_layer_count": s.token_layers,
    }


def _v41_keys(s: Size, layout: Layout, vocab: int) -> dict[str, Any]:
    multipliers = [MULTIPLIERS[n % 3] + 1_000_000_006 * n for n in range(2 * NGRAM)]
    return {
        "attention.kv_source_layers": layout.makers,
        "attention.indexer.source_layers": layout.choosers,
        "attention.indexer.candidate_source_layer": np.int32(layout.makers[-1]),
        "attention.indexer.candidate_top_k_blocks": s.kept_runs,
        "attention.indexer.candidate_block_size": 8,
        "embedding_length_per_layer_input": s.row_width,
        "ple.layers": layout.ngram_layers,
        "ple.ngram_size": NGRAM,
        "ple.heads_per_ngram": s.heads_per_ngram,
        **hash_keys(multipliers, _head_sizes(s, layout)),
        "engram.pad_token_id": 2,
        "engram.token_map": (np.arange(vocab, dtype=np.int32) * 7 + 3) % (vocab * 3 // 4),
    }


def _head_sizes(s: Size, layout: Layout) -> list[int]:
    return primes_from(s.head_rows, len(layout.ngram_layers) * (NGRAM - 1) * s.heads_per_ngram)


def _stream_tensors(s: Size, stem: str, count: int, parts: int) -> Iterator[Tensor]:
    yield Tensor(f"{stem}_fn.weight", (count, STREAMS * s.hidden), Q.F32)
    yield Tensor(f"{stem}_base.weight", (count,), Q.F32, gain=count**0.5)
    yield Tensor(f"{stem}_scale.weight", (parts,), Q.F32, gain=parts**0.5)


def _attention_tensors(s: Size, layout: Layout, layer: int) -> Iterator[Tensor]:
    block = f"blk.{layer}"
    name = f"{block}.attn"
    wide = s.heads * HEAD_DIM
    narrow = s.groups * s.output_rank
    ratio = layout.ratios[layer]
    yield from _stream_tensors(s, f"{block}.hc_attn", STREAMS * (2 + STREAMS), parts=3)
    yield Tensor(f"{name}_norm.weight", (s.hidden,), Q.F32)
    yield Tensor(f"{name}_q_a.weight", (s.query_rank, s.hidden), Q.Q8_0)
    yield Tensor(f"{name}_q_a_norm.weight", (s.query_rank,), Q.F32)
    yield Tensor(f"{name}_q_b.weight", (wide, s.query_rank), Q.Q8_0)
    yield Tensor(f"{name}_kv.weight", (HEAD_DIM, s.hidden), Q.Q8_0)
    yield Tensor(f"{name}_kv_a_norm.weight", (HEAD_DIM,), Q.F32)
    yield Tensor(f"{name}_sinks.weight", (s.heads,), Q.F32, gain=2 * s.heads**0.5)
    yield Tensor(f"{name}_output_a.weight", (narrow, wide // s.groups), Q.Q8_0)
    yield Tensor(f"{name}_output_b.weight", (s.hidden, narrow), Q.Q8_0, ATTENTION_GAIN)
    if layer in layout.makers:
        yield from _compressor_tensors(s, f"{name}_compressor", HEAD_DIM, ratio)
    if layer in layout.makers and s.kept_runs:
        yield Tensor(f"{block}.indexer.attn_k.weight", (INDEX_DIM, HEAD_DIM), Q.Q8_0)
        yield Tensor(f"{block}.indexer.k_norm.weight", (INDEX_DIM,), Q.F32)
    if ratio == 4:
        yield from _compressor_tensors(s, f"{block}.indexer_compressor", INDEX_DIM, ratio)
    if layer in layout.choosers:
        queries = s.index_heads * INDEX_DIM
        yield Tensor(f"{block}.indexer.attn_q_b.weight", (queries, s.query_rank), Q.Q8_0)
        yield Tensor(f"{block}.indexer.proj.weight", (s.index_heads, s.hidden), Q.BF16)
    if layer in layout.ngram_layers:
        shape = (STREAMS + 1) * s.hidden, (NGRAM - 1) * s.heads_per_ngram * s.row_width
        yield Tensor(f"{block}.engram_kv.weight", shape, Q.Q8_0)
        yield Tensor(f"{block}.engram_gate.weight", (STREAMS, s.hidden), Q.F32, s.hidden**0.5)


def _compressor_tensors(s: Size, stem: str, width: int, ratio: int) -> Iterator[Tensor]:
    wide = 2 * width if ratio == 4 else width
    yield Tensor(f"{stem}_kv.weight", (wide, s.hidden), Q.Q8_0)
    yield Tensor(f"{stem}_norm.weight", (width,), Q.F32)
    if ratio > 1:
        yield Tensor(f"{stem}_gate.weight", (wide, s.hidden), Q.Q8_0)
    if not s.kept_runs:
        yield Tensor(f"{stem}_ape.weight", (ratio, wide), Q.F32, gain=wide**0.5)


def _expert_tensors(s: Size, layer: int, vocab: int) -> Iterator[Tensor]:
    block = f"blk.{layer}"
    yield from _stream_tensors(s, f"{block}.hc_ffn", STREAMS * (2 + STREAMS), parts=3)
    yield Tensor(f"{block}.ffn_norm.weight", (s.hidden,), Q.F32)
    yield Tensor(f"{block}.ffn_gate_inp.weight", (s.experts, s.hidden), Q.F32)
    if layer < s.token_layers:
        yield Tensor(f"{block}.ffn_gate_tid2eid.weight", (vocab, s.experts_used), Q.I32, s.experts)
    else:
        yield Tensor(f"{block}.exp_probs_b.bias", (s.experts,), Q.F32, 0.1 * s.experts**0.5)
    for suffix, count, qtype in (("exps", (s.experts,), Q.MXFP4), ("shexp", (), Q.Q8_0)):
        for part in ("gate", "up"):
            shape = *count, s.expert_width, s.hidden
            yield Tensor(f"{block}.ffn_{part}_{suffix}.weight", shape, qtype, FEED_FORWARD_GAIN)
        shape = *count, s.hidden, s.expert_width
        yield Tensor(f"{block}.ffn_down_{suffix}.weight", shape, qtype, 0.5 / FEED_FORWARD_GAIN**2)
