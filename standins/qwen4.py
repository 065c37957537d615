"""`qwen4exp`: Qwen4-35B-A3B's and Qwen3.8-Flash-Next's keys and tensors, at full size or tiny.

Flash-Next's full size follows the published listing of its UD-Q4_K_XL. No header of Qwen4 was
seen, so its full size has the published shapes in a guessed mix of types.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from gguf import GGMLQuantizationType as Q

from standins import qwen
from standins.blueprint import Blueprint, Tensor
from standins.ngrams import MULTIPLIERS, hash_keys, primes_from, table_tensor
from standins.vocab import Vocab

ARCH = "qwen4exp"
STREAMS = 4
INDEX_HEADS = 4
INDEX_DIM = 128
GROUP_TOKENS = 4
NGRAM_LAYER = 1
TABLE_PADDING = 128  # the table's rows are a multiple of this


@dataclass(frozen=True, kw_only=True)
class Size(qwen.Size):
    name: str
    context: int
    rank: int  # of the streams' gates
    top_k: int  # the tokens that attention chooses
    heads_per_ngram: int
    head_rows: int  # each head has a prime number of the table's rows, from here up
    down: Q  # of the experts
    q8_down_layers: tuple[int, ...] = ()
    q5_up_layers: tuple[int, ...] = ()
    q6_down_layers: tuple[int, ...] = ()


_QWEN4 = Size(
    name="Qwen4-35B-A3B", context=1_048_576, layers=40, attention_interval=4, hidden=2048,
    heads=16, kv_heads=2, key_heads=16, value_heads=32, experts=256, experts_used=8,
    expert_width=512, down=Q.Q5_K, rank=256, top_k=2048, heads_per_ngram=8, head_rows=10_000_000,
    vocab=248_320, first_special=248_044, embedding_gain=4.0,
)  # fmt: skip
_FLASH_NEXT = replace(
    _QWEN4, name="Qwen3.8-Flash-Next", context=262_144, layers=48, hidden=2560, heads=24,
    value_heads=48, experts=512, experts_used=10, expert_width=640, down=Q.Q5_1,
    q8_down_layers=(2, 4, 30, 46, 47), q5_up_layers=(2,), rank=320, head_rows=20_000_000,
)  # fmt: skip
# So small a top_k makes attention sparse from the 36th token on.
_TINY: dict[str, Any] = dict(
    attention_interval=3, hidden=256, key_heads=2, top_k=32, heads_per_ngram=4, head_rows=1000,
    vocab=2048, first_special=2004, embedding_gain=1.0,
)  # fmt: skip
QWEN4_SIZES = {
    "full": _QWEN4,
    "tiny": replace(
        _QWEN4, **_TINY, layers=6, heads=4, value_heads=4, experts=8, experts_used=2,
        expert_width=256, rank=64,
    ),
}  # fmt: skip
FLASH_NEXT_SIZES = {
    "full": _FLASH_NEXT,
    "tiny": replace(
        _FLASH_NEXT, **_TINY, layers=3, heads=12, kv_heads=1, value_heads=6, expert_width=32,
        rank=96,
    ),
}  # fmt: skip


def blueprint(
    s: Size, vocab: Vocab | None = None, template: str = qwen.CHATML, mtp: bool = True
) -> Blueprint:
    plain = qwen.blueprint(s, vocab, template, mtp)
    tokens = plain.fields["tokenizer.ggml.tokens"]
    sizes = _head_sizes(s)
    table_rows = sum(sizes) + -sum(sizes) % TABLE_PADDING
    tensors = [
        Tensor("output.weight", (len(tokens), s.hidden), Q.Q8_0),
        *_stream_tensors(s, "output_hc", writes=False),
        Tensor("token_embd.weight", (len(tokens), s.hidden), Q.Q8_0, s.embedding_gain),
        *(t for layer in range(qwen.block_count(s, mtp)) for t in _block_tensors(s, layer)),
        table_tensor(table_rows, s.hidden // len(sizes)),
    ]
    fields = {
        key.replace(qwen.ARCH, ARCH): value
        for key, value in plain.fields.items()
        if not key.startswith(("general.base", "general.license", "general.size", "general.tags"))
    }
    fields["general.name"] = f"{s.name} (random-weight stand-in)"
    fields |= {f"{ARCH}.{key}": value for key, value in _own_keys(s, tokens, mtp).items()}
    return Blueprint(ARCH, fields, tensors)


def _own_keys(s: Size, tokens: list[str], mtp: bool) -> dict[str, Any]:
    sizes = _head_sizes(s)
    blocks = range(qwen.block_count(s, mtp))
    end = tokens.index("<|endoftext|>")
    return {
        "context_length": s.context,
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": s.rank,
        "attention.indexer.head_count": INDEX_HEADS,
        "attention.indexer.key_length": INDEX_DIM,
        "attention.indexer.top_k": s.top_k,
        "attention.compress_ratios": [GROUP_TOKENS * _attends(s, layer) for layer in blocks],
        "ple.layers": [NGRAM_LAYER],
        "ple.ngram_size": len(MULTIPLIERS),
        "ple.heads_per_ngram": s.heads_per_ngram,
        "ple.conv_kernel": qwen.CONV_TAPS,
        "ple.eos_token_id": end,
        "ple.image_token_id": tokens.index("<|image_pad|>") if "<|image_pad|>" in tokens else end,
        "embedding_length_per_layer_input": s.hidden // len(sizes),
        **hash_keys(MULTIPLIERS, sizes),
    }


def _head_sizes(s: Size) -> list[int]:
    return primes_from(s.head_rows, (len(MULTIPLIERS) - 1) * s.heads_per_ngram)


def _attends(s: Size, layer: int) -> bool:
    return layer == s.layers or (layer + 1) % s.attention_interval == 0


def _block_tensors(s: Size, layer: int) -> Iterator[Tensor]:
    """Qwen3.6's block, with streams in place of its norms; block `s.layers` is the MTP head."""
    name = f"blk.{layer}"
    wide = STREAMS * s.hidden
    down = Q.Q8_0 if layer in s.q8_down_layers else s.down
    for t in qwen.block_tensors(s, layer):
        part = t.name.split(".")[-2]
        if part == "ffn_down_exps":
            yield replace(t, type=down)
        elif part.endswith("_exps") and layer in s.q5_up_layers:
            yield replace(t, type=Q.Q5_K)
        elif part == "hnorm":
            yield replace(t, shape=(wide,))
        elif part == "shared_head_norm":
            yield from _stream_tensors(s, f"{name}.nextn.hc_head", writes=False)
        elif part not in ("attn_norm", "post_attention_norm"):
            yield t
    yield from _stream_tensors(s, f"{name}.hc_attn")
    yield from _stream_tensors(s, f"{name}.hc_ffn")
    if _attends(s, layer):
        yield Tensor(f"{name}.indexer.q_proj.weight", (INDEX_HEADS * INDEX_DIM, s.hidden), Q.BF16)
        yield Tensor(f"{name}.indexer.k_proj.weight", (INDEX_DIM, s.hidden), Q.BF16)
        yield Tensor(f"{name}.indexer.q_norm.weight", (INDEX_DIM,), Q.F32)
        yield Tensor(f"{name}.indexer.k_norm.weight", (INDEX_DIM,), Q.F32)
    if layer == NGRAM_LAYER:
        yield Tensor(f"{name}.ple_key.weight", (wide, s.hidden), Q.Q8_0)
        yield Tensor(f"{name}.ple_value.weight", (s.hidden, s.hidden), Q.Q8_0)
        yield Tensor(f"{name}.ple_conv1d.weight", (wide, qwen.CONV_TAPS), Q.F32)
        for norm in ("key", "query", "conv"):
            yield Tensor(f"{name}.ple_norm_{norm}.weight", (wide,), Q.F32)


def _stream_tensors(s: Size, stem: str, writes: bool = True) -> Iterator[Tensor]:
    """The model divides two of the products by STREAMS, which their gains make up for."""
    wide = STREAMS * s.hidden
    yield Tensor(f"{stem}_norm.weight", (wide,), Q.F32, gain=2.0)  # the gates halve it
    yield Tensor(f"{stem}_down.weight", (s.rank, wide), Q.Q8_0, gain=STREAMS / 2)
    yield Tensor(f"{stem}_up.weight", (wide, s.rank), Q.Q8_0)
    if writes:
        yield Tensor(f"{stem}_inject.weight", (STREAMS, wide), Q.F32, gain=STREAMS / 2)
