"""The order in which a chunk's tiles go through the layers while the disk reads their n-grams.

Tiles whose n-grams have come run ahead, and the others catch up. That changes no bit. It fetches
some layers' experts more than once, but only in time that would be spent waiting.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from moe_engine.models.base import Pass
from moe_engine.ops.tensors import Tile


def wavefront(
    layers: int, ngram_layer: int, tiles: Sequence[Tile], arrived_tokens: Callable[[], float]
) -> Iterator[Pass]:
    """`ngram_layer` is the first to need them. Ask for each pass only when the last has run."""
    reached = [0] * len(tiles)  # each tile's next layer; none is past an earlier tile's
    while reached[-1] < layers:
        arrived = arrived_tokens() if reached[-1] == ngram_layer else math.inf
        ready = sum(tile.first + tile.rows <= arrived for tile in tiles)
        done = reached.count(layers)
        if ready == len(tiles):
            layer = reached[-1]
        else:
            ready = max(ready, done + 1)  # with nothing else to do, one waits
            layer = _most_shared(reached[done:ready])
        first = reached.index(layer)
        count = reached[:ready].count(layer)
        yield Pass(layer, tiles[first : first + count])
        reached[first : first + count] = [layer + 1] * count


def _most_shared(layers: list[int]) -> int:
    """The layer that most tiles are at, since they share its sweep. Among equals it is the lowest,
    whose tiles then join those ahead."""
    return max(sorted(layers), key=layers.count)
