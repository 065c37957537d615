"""Counts what a model does for one token. A product is one multiplication and one addition."""

from collections.abc import Iterable

from moe_engine._native import LATENT_RANK, LATENT_ROTATED, LATENT_WIDTH
from moe_engine.experts.layout import LayerExperts
from moe_engine.models.base import Model
from moe_engine.planning.calibration import SMALL_READ_BYTES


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


def ngram_read_bytes(model: Model) -> int:
    """What its rows of the n-gram table cost of the disk's rate, if none is cached."""
    return model.ngram_table.heads * SMALL_READ_BYTES if model.ngram_table else 0
