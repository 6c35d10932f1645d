"""The sparse-attention indexer: a small scorer, with its own paged keys, that picks what to attend to."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mkd import backends
from mkd.config import Indexer
from mkd.formats import Pages
from mkd.model.context import Context
from mkd.model.weights import Layer

_NORM_EPS = 1e-6


class Selection(NamedTuple):
    slots: Array  # int32 [tokens, top_k]: page * page_size + offset; of a split cache, this device's
    counts: Array  # int32 [tokens]: how many are in use
    is_damaged: Array  # bool [tokens]: some score was not a number, or this device took the wrong slots


def keys(projected: Array, layer: Layer, context: Context, shape: Indexer) -> Array:
    centred = projected - context.row_sum(projected) / projected.shape[-1]
    normed = context.rms_norm(centred, layer["index_k_norm"], _NORM_EPS) + layer["index_k_bias"]
    return context.rotate(normed, shape.interleaved)


def queries(projected: Array, context: Context, shape: Indexer) -> Array:
    return context.rotate(projected.reshape(len(projected), shape.heads, shape.head_dim), shape.interleaved)


def select(
    x: Array, q: Array, layer: Layer, index_keys: Pages, context: Context, shape: Indexer
) -> Selection:
    """Each token's best `top_k` earlier tokens, by the sum over heads of a weight times relu(q . key)."""
    table = context.table
    q = context.by_row(q)
    # The published model also scales these by a positive constant, which cannot change the order.
    head_weights = context.by_row(backends.matmul(x, layer["index_heads"]))
    visible = context.by_row(jnp.where(table.is_live, table.positions + 1, 0))
    slots, is_damaged = backends.select(q, head_weights, index_keys, table.rows.pages, visible, shape.top_k)
    slots, counts = slots.reshape(len(x), -1), jnp.minimum(visible, shape.top_k).ravel()
    if not context.shard:
        return Selection(slots, counts, is_damaged.ravel())
    slots, counts, is_misplaced = context.own_slots(slots, counts, index_keys.page_size)
    return Selection(slots, counts, is_damaged.ravel() | is_misplaced)
