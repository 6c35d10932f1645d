"""The sparse-attention indexer: a small scorer, with its own paged keys, that picks what to attend to."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mkd.backends import matmul
from mkd.config import Indexer
from mkd.formats import Pages, Selected
from mkd.model.context import Context
from mkd.model.layer import Layer

_NORM_EPS = 1e-6


class Selection(NamedTuple):
    """An indexer's choice, which the layers after it use too."""

    tokens: Selected  # of a split cache, this device's
    is_damaged: Array  # bool [tokens]: some score was not a number, or this device took the wrong slots
    has_all: Array | None = None  # as `Rows.has_selected_all`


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
    head_weights = context.by_row(matmul(x, layer["index_heads"]))
    visible = context.by_row(jnp.where(table.is_live, table.positions + 1, 0))
    backend = index_keys.backend
    slots, is_damaged = backend.select(q, head_weights, index_keys, table.rows.pages, visible, shape.top_k)
    slots, counts = slots.reshape(len(x), -1), jnp.minimum(visible, shape.top_k).ravel()
    if not context.shard:
        # A user's own `select` may leave tokens out even where all would fit.
        has_all = (visible > 0) & (visible <= shape.top_k) if backend.select is backend.root.select else None
        return Selection(Selected(slots, counts), is_damaged.ravel(), has_all)
    slots, counts, is_misplaced = context.own_slots(slots, counts, index_keys.page_size)
    return Selection(Selected(slots, counts), is_damaged.ravel() | is_misplaced)
