"""The table of n-gram embeddings, and the hash that finds a token's rows in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from moe_engine._native import CONV_TAPS, hash_ngrams
from moe_engine.model_file.formats import F32
from moe_engine.model_file.header import TensorInfo
from moe_engine.models.header import Header

TABLE = "per_layer_token_embd.weight"
TABLE_SCALE = "per_layer_token_embd.scale"
LONGEST_NGRAM = 8
MOST_HEADS = 64


@dataclass(frozen=True)
class NgramHash:
    """Each head has its own range of the table. A layer's first heads take 2-grams, the next as
    many take 3-grams, and so on. The layers' multipliers and heads follow each other."""

    multipliers: tuple[int, ...]  # for a token, and for each one before it
    sizes: tuple[int, ...]  # of each head's range
    offsets: tuple[int, ...]
    boundary: int  # the token that stands before the start
    image: int  # the token that stands for an image's rows, whose ids are negative
    layers: int = 1
    cuts: bool = True  # no n-gram reaches across the boundary's token
    token_map: NDArray[np.uint64] | None = field(default=None, compare=False)  # to what is hashed

    @property
    def reach(self) -> int:
        """How many earlier tokens count."""
        return len(self.multipliers) // self.layers - 1

    def rows(self, earlier: Sequence[int], tokens: Sequence[int]) -> NDArray[np.uint64]:
        """[tokens, heads]: the rows for tokens that follow `earlier`, or its last `reach`."""
        reach = self.reach
        before = ([self.boundary] * reach + list(earlier))[-reach:]
        ids = [self.image if token < 0 else token for token in (*before, *tokens)]
        out = np.empty((len(tokens), len(self.sizes)), np.uint64)
        hash_ngrams(
            out=out.ctypes.data,
            ids=ids if self.token_map is None else self.token_map[ids].tolist(),
            multipliers=self.multipliers,
            sizes=self.sizes,
            offsets=self.offsets,
            layers=self.layers,
            boundary=self.boundary,
            cuts=self.cuts,
        )
        return out


@dataclass(frozen=True)
class NgramTable:
    """What the runner needs to fetch a pass's rows. The table itself never leaves the disk."""

    hash: NgramHash
    rows: TensorInfo
    scale: TensorInfo | None  # one F32 factor on all of it

    @property
    def heads(self) -> int:
        return len(self.hash.sizes)

    @property
    def width(self) -> int:
        """Of a token's rows, side by side."""
        return self.heads * self.rows.shape[1]


def read_ngrams(header: Header) -> tuple[int, NgramTable] | None:
    """Qwen's: the layer that n-grams come before, and their table."""
    file = header.file
    if not file.value(header.key("ple.layers"), list, []):
        return None
    layer, *others = header.whole_numbers("ple.layers")
    if others:
        raise header.unsupported("ple.layers")
    if header.size("ple.conv_kernel") != CONV_TAPS:
        raise header.unsupported("ple.conv_kernel")
    boundary = file.value(header.key("ple.eos_token_id"), int)
    image = file.value(header.key("ple.image_token_id"), int, 0) or boundary
    if not all(0 <= token < 1 << 32 for token in (boundary, image)):
        raise file.damaged(f"its n-grams name the tokens {boundary} and {image}")
    return layer, _read_table(header, _read_hash(header, 1, boundary, image))


def read_mapped_ngrams(header: Header) -> tuple[tuple[int, ...], NgramTable] | None:
    """DeepSeek's: the same for several layers, with tokens that look alike hashed as one."""
    file = header.file
    if not file.value(header.key("ple.layers"), list, []):
        return None
    layers = header.whole_numbers("ple.layers")
    vocab = header.vocab()
    padding = file.value(header.key("engram.pad_token_id"), int)
    if not 0 <= padding < vocab:
        raise file.damaged(f"its n-grams name the token {padding}")
    token_map = np.array(header.whole_numbers("engram.token_map", vocab), np.uint64)
    hashing = _read_hash(header, len(layers), padding, padding)
    return layers, _read_table(header, replace(hashing, cuts=False, token_map=token_map))


def _read_hash(header: Header, layers: int, boundary: int, image: int) -> NgramHash:
    length = header.size("ple.ngram_size")
    heads = layers * (length - 1) * header.size("ple.heads_per_ngram")
    header.require(
        2 <= length <= LONGEST_NGRAM and heads <= MOST_HEADS, f"{heads} heads of {length}-grams"
    )
    return NgramHash(
        multipliers=header.whole_numbers("ple.layer_multipliers", layers * length),
        sizes=header.whole_numbers("ple.head_vocab_sizes", heads),
        offsets=header.whole_numbers("ple.head_offsets", heads),
        boundary=boundary,
        image=image,
        layers=layers,
    )


def _read_table(header: Header, hashing: NgramHash) -> NgramTable:
    file = header.file
    count = file.tensors[TABLE].shape[0] if TABLE in file.tensors else 0
    rows = file.tensor(TABLE, count, header.size("embedding_length_per_layer_input"))
    ranges = zip(hashing.offsets, hashing.sizes, strict=True)
    if not all(offset < offset + size <= count for offset, size in ranges):
        raise file.damaged(f"its n-grams do not fit the {count:,} rows of {TABLE}")
    scale = file.tensor(TABLE_SCALE, 1) if TABLE_SCALE in file.tensors else None
    header.require(not scale or scale.format == F32, f"a {TABLE_SCALE} that is not F32")
    return NgramTable(hashing, rows, scale)
