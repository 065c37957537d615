"""The order in which a chunk's tiles go through the layers while the disk reads their n-grams.

Tiles whose n-grams have come run ahead, and the others catch up. That changes no bit. It fetches
some layers' experts more than once, but only in time that would be spent waiting.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from moe_engine.models.base import Pass
from moe_engine.ops.tensors import Tile


def wavefront(
    layers: int, ngram_layer: int, tiles: Sequence[Tile], arrived_tokens: Callable[[], int]
) -> Iterator[Pass]:
    """`ngram_layer` is the first to need them. Ask for each pass only when the last has run."""
    reached = [0] * len(tiles)  # each tile's next layer; none is past an earlier tile's
    while reached[-1] < layers:
        ready = len(tiles)
        if reached[-1] == ngram_layer:
            arrived = arrived_tokens()
            ready = sum(tile.first + tile.rows <= arrived for tile in tiles)
            ready = max(ready, reached.count(layers) + 1)  # with nothing else to do, one waits
        layer = reached[ready - 1]
        first = reached.index(layer)
        yield Pass(layer, tiles[first:ready])
        reached[first:ready] = [layer + 1] * (ready - first)
