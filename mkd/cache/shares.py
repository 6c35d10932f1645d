"""One device's share of a pool that is split by tokens.

Each page lies whole on one device: the first holds the first run of page ids, the second the next, and so on.
Tables and stamps stay whole everywhere, so the host and the check know nothing of shares.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mkd.cache.table import CheckedTable
from mkd.formats import Rows


class Share(NamedTuple):
    """A step as this device sees it. Page ids count from its own first page."""

    first_page: Array  # int32 []: in the whole pool
    end_page: Array
    rows: Rows  # one for each token of the step, with the pages here that it may see
    write_pages: Array  # int32 [tokens]: past the share unless the token is cached here


def share_of(table: CheckedTable, first_page: Array, page_count: int, page_size: int) -> Share:
    def own(pages: Array) -> tuple[Array, Array]:
        return pages - first_page, (pages >= first_page) & (pages < first_page + page_count)

    chunk = len(table.positions) // len(table.rows.pages)
    pages, is_here = own(jnp.repeat(table.rows.pages, chunk, axis=0))
    seen = jnp.where(table.is_live, table.positions + 1, 0)
    seen_of_each = jnp.clip(seen[:, None] - jnp.arange(pages.shape[1]) * page_size, 0, page_size)
    # Only a row's last page is partly filled, and it stays last, so a length says which slots to read.
    lengths = jnp.where(is_here, seen_of_each, 0).sum(1)
    rows = Rows(_kept_first(pages, is_here), jnp.maximum(lengths - 1, 0), jnp.minimum(lengths, 1))
    write_pages, is_written = own(table.write_pages)
    return Share(first_page, first_page + page_count, rows, jnp.where(is_written, write_pages, page_count))


def own_slots(share: Share, slots: Array, counts: Array, page_size: int) -> tuple[Array, Array]:
    """Of the first `counts` of each token's `slots` in the pool, those in this share, and how many."""
    local = slots - share.first_page * page_size
    is_here = (local >= 0) & (slots < share.end_page * page_size)
    is_here &= jnp.arange(slots.shape[1]) < counts[:, None]
    return _kept_first(local, is_here), is_here.sum(1, dtype=jnp.int32)


def _kept_first(values: Array, is_kept: Array) -> Array:
    """Each row's kept values in their order, and then zeros. A sort would take more launches."""
    places = jnp.where(is_kept, jnp.cumsum(is_kept, axis=1) - 1, values.shape[1])
    return jnp.zeros_like(values).at[jnp.arange(len(values))[:, None], places].set(values, mode="drop")
