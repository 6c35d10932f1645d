"""An indexer that chooses whole groups of neighbouring tokens, each by one key pooled from theirs.

Its pages have two heads. A token caches its key in the first, and in the second the logits that weigh each of
that key's columns within its group. A group's last token then replaces its own key with the group's. No
token changes another's slot, so these pages are shared, and drafts are undone, as any others are.
"""

import jax.numpy as jnp
from jax import Array

from mkd.base.arithmetic import ceil_div
from mkd.config import Indexer
from mkd.formats import Pages, Selected
from mkd.model.context import Context, Transforms
from mkd.model.layer import Layer


def to_cache(
    parts: Array,
    layer: Layer,
    cached: dict[str, Pages],
    transforms: Transforms,
    context: Context,
    shape: Indexer,
) -> tuple[Array, dict[str, Pages]]:
    """What each token keeps of its `parts` [tokens, 2, width], and the cache to write that to.

    Every part is pooled as the cache has rounded it, so a group's key is the same however it was chunked.
    """
    cached = cached | context.write(cached, {"index_keys": parts}, transforms)[0]
    pages, positions, size = cached["index_keys"], context.table.positions, shape.pool
    members = (positions - positions % size)[:, None] + jnp.arange(size)
    is_last = (positions % size == size - 1)[:, None]
    group = pages.decode(_held_at(pages, _slots(members, context, pages.page_size)))
    if transform := transforms.get("index_keys"):
        group = transform.undo(group, members)
    group = jnp.where(is_last[..., None, None], group, 0)  # later slots may hold anything
    weights = context.softmax((group[:, :, 1] + layer["index_pool_bias"].reshape(size, -1)).mT)
    pooled = context.row_sum(weights * group[:, :, 0].mT)[..., 0]
    return parts.at[:, 0].set(jnp.where(is_last, pooled, parts[:, 0])), cached


def select(
    q: Array, head_weights: Array, pages: Pages, visible: Array, context: Context, shape: Indexer
) -> tuple[Selected, Array]:
    """The best whole groups, and then the unfinished one. Also whether some score was not a number."""
    size, page_size = shape.pool, pages.page_size
    keys, table = _group_keys(pages, context, size)
    whole, most = visible // size, shape.top_k // size
    chosen, is_damaged = pages.backend.select(q, head_weights, keys, table, whole, most)
    groups = jnp.pad(chosen - table[:, :1, None] * page_size, ((0, 0), (0, 0), (0, 1)))
    taken = jnp.minimum(whole, most)
    groups = jnp.where(jnp.arange(most + 1) < taken[..., None], groups, whole[..., None])
    positions = (groups[..., None] * size + jnp.arange(size)).reshape(visible.size, -1)
    counts = (taken * size + visible % size).ravel()
    is_used = jnp.arange(positions.shape[1]) < counts[:, None]
    return Selected(jnp.where(is_used, _slots(positions, context, page_size), 0), counts), is_damaged


def _group_keys(pages: Pages, context: Context, size: int) -> tuple[Pages, Array]:
    """A copy in which each row's groups follow one another as tokens would, and its table."""
    (rows, entries), page_size = context.table.rows.pages.shape, pages.page_size
    count = ceil_div(entries, size)
    lasts = jnp.broadcast_to(jnp.arange(count * page_size) * size + size - 1, (rows, count * page_size))
    held = _held_at(pages, _slots(lasts, context, page_size), heads=1)
    arrays = {name: array.reshape(rows * count, 1, page_size, -1) for name, array in held.items()}
    table = jnp.arange(rows * count, dtype=jnp.int32).reshape(rows, count)
    return pages.replace(arrays=pages.orient(arrays)), table


def _slots(positions: Array, context: Context, page_size: int) -> Array:
    """Of [n, m] positions, whose first axis runs through the rows in order."""
    table = context.table.rows.pages
    pages = jnp.take_along_axis(table, positions.reshape(len(table), -1) // page_size, axis=1, mode="clip")
    return pages.reshape(positions.shape) * page_size + positions % page_size


def _held_at(pages: Pages, slots: Array, heads: int = 2) -> dict[str, Array]:
    """Still encoded: [*slots.shape, heads, columns]."""
    page, slot = jnp.divmod(slots[..., None], pages.page_size)
    return {
        name: array.at[page, jnp.arange(heads), slot].get(mode="clip")
        for name, array in pages.orient(pages.arrays).items()
    }
