"""Counts what a model does for one token. A product is one multiplication and one addition."""

import math
from collections.abc import Iterable

from moe_engine._native import LATENT_RANK, LATENT_ROTATED, LATENT_WIDTH
from moe_engine.experts.layout import LayerExperts
from moe_engine.models.base import Model
from moe_engine.models.streams import Streams
from moe_engine.planning.calibration import SMALL_READ_BYTES
from moe_engine.runner.ngram_rows import largest_gap_bytes


def trunk_products(model: Model) -> int:
    return sum(matrix.rows * matrix.width for matrix in model.weights.matrices)


def output_products(model: Model) -> int:
    return model.output.rows * model.output.width


def expert_products(layers: Iterable[LayerExperts]) -> int:
    """Of one expert in each of these layers."""
    return sum(part.rows * part.width for layer in layers for part in layer.parts)


def attention_products(model: Model, position: int, expanded_for: int = 0) -> int:
    """`expanded_for` counts the rows that share an expansion of latents, if there is one."""
    products = sum(2 * s.heads * s.dim * min(position, s.most_seen) for s in model.attention_specs)
    for latent in model.latent_specs:
        each = LATENT_WIDTH + LATENT_RANK
        if expanded_for:
            outputs = latent.plain_dim + latent.value_dim
            each = outputs + LATENT_ROTATED + outputs * LATENT_RANK // expanded_for
        products += latent.heads * each * position
    for spec in model.compressed_specs:
        products += 2 * spec.heads * LATENT_RANK * spec.seen(position)
        products += spec.index_products(position)
    return products


def stream_values(model: Model) -> int:
    """The values of Qwen4's residual streams, over all layers."""
    if not isinstance(model.residual, Streams):
        return 0
    return len(model.layers) * model.residual.spec.count * model.hidden


def ngram_read_bytes(model: Model) -> int:
    """What its rows of the n-gram table cost of the disk's rate, if none is cached."""
    return model.ngram_table.heads * SMALL_READ_BYTES if model.ngram_table else 0


def chunk_ngram_seconds(model: Model, tokens: float, disk_rate: float) -> float:
    """The same for a chunk, in which a row that lies near another costs only their gap."""
    if not (table := model.ngram_table):
        return 0.0
    rows = tokens * table.heads
    mean_gap = table.rows.nbytes / rows
    reach = largest_gap_bytes(disk_rate) / mean_gap
    apart = math.exp(-reach)  # the share of the gaps that are too wide
    bridged_bytes = mean_gap * (1 - apart * (1 + reach))
    return rows * (apart * SMALL_READ_BYTES + bridged_bytes) / disk_rate
