"""The sparse-attention indexer: a small scorer, with its own paged keys, that picks what to attend to."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mkd.backends import matmul
from mkd.base import naming
from mkd.cache.shards import kept_first
from mkd.config import Indexer
from mkd.formats import Pages, Selected
from mkd.model import pooling
from mkd.model.context import Context, Copy
from mkd.model.layer import Layer

_NORM_EPS = 1e-6


class Selection(NamedTuple):
    """An indexer's choice, which the layers after it use too."""

    tokens: tuple[Selected, ...]  # in each copy of the pages; of a split cache, this device's
    is_damaged: Array  # bool [tokens]: some score was not a number, or this device took the wrong slots
    has_all: Array | None = None  # as `Rows.has_selected_all`


def keys(projected: Array, layer: Layer, context: Context, shape: Indexer) -> Array:
    centred = projected - context.row_sum(projected) / projected.shape[-1]
    normed = context.rms_norm(centred, layer["index_k_norm"], _NORM_EPS) + layer["index_k_bias"]
    return context.rotate(normed, shape.interleaved)


def queries(projected: Array, context: Context, shape: Indexer) -> Array:
    return context.rotate(projected.reshape(len(projected), shape.heads, shape.head_dim), shape.interleaved)


@naming.operation("select")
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
    if shape.pool > 1:
        selected, is_damaged = pooling.select(q, head_weights, index_keys, visible, context, shape)
    else:
        slots, is_damaged = backend.select(
            q, head_weights, index_keys, table.rows.pages, visible, shape.top_k
        )
        selected = Selected(slots.reshape(len(x), -1), jnp.minimum(visible, shape.top_k).ravel())
    is_damaged, page_size = is_damaged.ravel(), index_keys.page_size
    if not (context.shard or context.wide):
        # A user's own `select` may leave tokens out even where all would fit.
        has_all = (visible > 0) & (visible <= shape.top_k) if backend.select is backend.root.select else None
        return Selection((selected,), is_damaged, has_all)
    tokens = []
    for copy, its in zip(context.copies, _by_copy(selected, context, page_size), strict=True):
        own, is_misplaced = copy.own_slots(its, page_size)
        tokens.append(own)
        is_damaged |= is_misplaced
    return Selection(tuple(tokens), is_damaged)


def _by_copy(selected: Selected, context: Context, page_size: int) -> list[Selected]:
    """Each selected token as a slot of the copy from which its query reads it."""
    if not context.wide:
        return [selected]

    def only(slots: Array, is_kept: Array, most: int) -> Selected:
        return Selected(kept_first(slots, is_kept)[:, :most], is_kept.sum(1, dtype=jnp.int32))

    top_k, wide = selected.slots.shape[1], []
    is_narrow = jnp.arange(top_k) < selected.counts[:, None]
    for copy in context.wide:
        slots, is_there = _in_wide_copy(selected.slots, context.table.rows.pages, copy, page_size)
        wide.append(only(slots, is_narrow & is_there, copy.group.most_read(page_size) * page_size))
        is_narrow &= ~is_there
    return [only(selected.slots, is_narrow, top_k), *wide]


def _in_wide_copy(slots: Array, narrow_pages: Array, copy: Copy, page_size: int) -> tuple[Array, Array]:
    """Where the copy holds each of `slots` [tokens, top_k], and whether their queries read them there."""
    rows = copy.table.rows
    assert rows.spans is not None
    entries = rows.spans[..., :1] + jnp.arange(min(copy.group.most_read(page_size), rows.pages.shape[1]))

    def at_entries(pages: Array) -> Array:
        return jnp.take_along_axis(pages[:, None], entries, axis=2, mode="clip").reshape(len(slots), 1, -1)

    is_read = (entries < rows.spans[..., 1:]).reshape(len(slots), 1, -1)
    is_its_page = is_read & (slots[..., None] // page_size == at_entries(narrow_pages))
    pages = jnp.where(is_its_page, at_entries(rows.pages), 0).sum(-1)
    return pages * page_size + slots % page_size, is_its_page.any(-1)
