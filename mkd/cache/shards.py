"""One device's shard of a pool that is split by tokens.

Each page lies whole on one device: the first holds the first run of page ids, the second the next, and so on.
Tables and stamps stay whole everywhere, so the host knows nothing of shards.

A device works out which pages are its own. That is checked against `page_ids`: the pool's ids, which JAX
deals out to the devices just as it deals out the pages.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mkd.cache.digest import mix
from mkd.cache.table import CheckedTable
from mkd.formats import Rows
from mkd.formats.pages import is_in_span


class Shard(NamedTuple):
    """A step as this device sees it. Page ids count from its own first page."""

    first_page: Array  # int32 []: in the whole pool
    end_page: Array
    rows: Rows  # one for each token of the step, with the pages here that it may see
    entries: Array  # as `rows.pages`: each page's place in its sequence
    write_pages: Array  # int32 [tokens]: past the shard unless the token is cached here
    page_ids: Array | None = None  # of the pages that really lie on this device, if the shard is checked


def shard_of(table: CheckedTable, first_page: Array, page_count: int, page_size: int) -> Shard:
    def own(pages: Array) -> tuple[Array, Array]:
        return pages - first_page, (pages >= first_page) & (pages < first_page + page_count)

    all_pages, filled, hidden = _pages_by_token(table, page_size)
    pages, is_here = own(all_pages)
    is_here &= filled > 0
    windows = None if hidden is None else jnp.where(is_here, filled - hidden, 0).sum(1)
    # Pages keep their order, and only the first and last are partly seen. So two counts say what to read.
    lengths = jnp.where(is_here, filled, 0).sum(1)
    rows = Rows(
        kept_first(pages, is_here), jnp.maximum(lengths - 1, 0), jnp.minimum(lengths, 1), windows=windows
    )
    entries = kept_first(jnp.broadcast_to(jnp.arange(pages.shape[1], dtype=jnp.int32), pages.shape), is_here)
    write_pages, is_written = own(table.write_pages)
    return Shard(
        first_page, first_page + page_count, rows, entries, jnp.where(is_written, write_pages, page_count)
    )


def own_slots(shard: Shard, slots: Array, counts: Array, page_size: int) -> tuple[Array, Array]:
    """Of the first `counts` of each token's `slots` in the pool, those in this shard, and how many."""
    local = slots - shard.first_page * page_size
    is_here = (local >= 0) & (slots < shard.end_page * page_size)
    is_here &= jnp.arange(slots.shape[1]) < counts[:, None]
    return kept_first(local, is_here), is_here.sum(1, dtype=jnp.int32)


def misplaced_rows(
    shard: Shard, table: CheckedTable, page_ids: Array, page_size: int, axes: tuple[str, ...], copies: int
) -> Array:
    """bool [rows]: the shards do not add up to what the table says that the row reads and writes.

    Every device gets the same answer. Together the devices on `axes` hold so many `copies` of the pool.
    """
    rows, width = table.rows.pages.shape
    pages, filled, hidden = _pages_by_token(table, page_size)
    pool_size = len(page_ids) * lax.axis_size(axes) // copies
    wanted = _sum_of_uses(pages, filled, table.write_pages, table.write_pages < pool_size)
    taken = _sum_of_uses(
        _in_the_pool(shard.rows.pages, page_ids),
        _slots_by_page((shard.rows.starts + 1) * shard.rows.counts, width, page_size),
        _in_the_pool(shard.write_pages, page_ids),
        shard.write_pages < len(page_ids),
    )
    if hidden is not None and shard.rows.windows is not None:
        wanted += (filled - hidden).sum(1).astype(jnp.uint32)
        taken += shard.rows.windows.astype(jnp.uint32)
    has_other_borders = (shard.first_page != page_ids[0]) | (shard.end_page != page_ids[-1] + 1)
    taken, objections = lax.psum(jnp.stack([taken, jnp.full_like(taken, has_other_borders)]), axes)
    is_misplaced = (taken != wanted * copies) | (table.is_live & (objections > 0))
    return is_misplaced.reshape(rows, -1).any(1)


def without_rows(shard: Shard, is_dropped: Array, page_count: int) -> Shard:
    """The shard in which those rows of the step read and write nothing."""
    is_dropped = jnp.repeat(is_dropped, len(shard.write_pages) // len(is_dropped))
    rows = shard.rows.replace(
        pages=jnp.where(is_dropped[:, None], 0, shard.rows.pages),
        starts=jnp.where(is_dropped, 0, shard.rows.starts),
        counts=jnp.where(is_dropped, 0, shard.rows.counts),
    )
    return shard._replace(rows=rows, write_pages=jnp.where(is_dropped, page_count, shard.write_pages))


def misplaced_slots(
    slots: Array, counts: Array, own: Array, own_counts: Array, page_ids: Array, page_size: int
) -> Array:
    """bool [tokens]: `own` is not exactly those of the pool's `slots` that lie on this device."""
    places = jnp.arange(slots.shape[1])
    is_here = (slots // page_size >= page_ids[0]) & (slots // page_size <= page_ids[-1])
    wanted = _sum_of_hashes(slots // page_size, slots % page_size, is_here & (places < counts[:, None]))
    taken = _sum_of_hashes(
        _in_the_pool(own // page_size, page_ids), own % page_size, places < own_counts[:, None]
    )
    return taken != wanted


def _pages_by_token(table: CheckedTable, page_size: int) -> tuple[Array, Array, Array | None]:
    """Each [tokens, width]: its row's pages, their slots up to the token, and how many precede its window.

    A page that lies wholly before the window, or outside the token's span, counts as having no slots.
    """
    rows, width = table.rows.pages.shape
    chunk = len(table.positions) // rows
    pages = jnp.repeat(table.rows.pages, chunk, axis=0)
    lengths = jnp.where(table.is_live, table.positions + 1, 0)
    filled = _slots_by_page(lengths, width, page_size)
    if table.rows.spans is not None:
        filled = jnp.where(is_in_span(table.rows.spans.reshape(-1, 2), jnp.arange(width)), filled, 0)
    if table.rows.windows is None:
        return pages, filled, None
    hidden = _slots_by_page(lengths - jnp.repeat(table.rows.windows, chunk), width, page_size)
    is_seen = hidden < filled
    return pages, jnp.where(is_seen, filled, 0), jnp.where(is_seen, hidden, 0)


def _slots_by_page(lengths: Array, width: int, page_size: int) -> Array:
    return jnp.clip(lengths[:, None] - jnp.arange(width) * page_size, 0, page_size)


def _in_the_pool(own_pages: Array, page_ids: Array) -> Array:
    """-1 for a page that this device does not have."""
    return page_ids.at[own_pages].get(mode="fill", fill_value=-1, wrap_negative_indices=False)


def _sum_of_uses(read_pages: Array, read_slots: Array, write_pages: Array, is_written: Array) -> Array:
    """A word for each token. A write counts as a read of no slots, which no true read is."""
    reads = _sum_of_hashes(read_pages, read_slots, read_slots > 0)
    return reads + _sum_of_hashes(write_pages[:, None], jnp.int32(0), is_written[:, None])


def _sum_of_hashes(pages: Array, slots: Array, is_counted: Array) -> Array:
    hashes = mix(mix(pages.astype(jnp.uint32) + 2) ^ slots.astype(jnp.uint32))  # mix(0) is 0
    return jnp.where(is_counted, hashes, 0).sum(1)


def kept_first(values: Array, is_kept: Array) -> Array:
    """Each row's kept values in their order, and then zeros. A sort would take more launches."""
    places = jnp.where(is_kept, jnp.cumsum(is_kept, axis=1) - 1, values.shape[1])
    return jnp.zeros_like(values).at[jnp.arange(len(values))[:, None], places].set(values, mode="drop")
