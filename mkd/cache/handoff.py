"""Moving a prompt's KV from the prefill pool to the decode pool. One device takes the same path as many."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from mkd.cache.kv_cache import Cache
from mkd.cache.table import CONFLICT, FENCE, NONE, RANGE, PageTable, RowFaults, check
from mkd.formats.kv import Pages


class Handoff(struct.PyTreeNode):
    """Consecutive pages of one sequence, already in the destination's format and layout."""

    layers: tuple[dict[str, Array], ...]  # [pages, ...]
    digests: Array  # uint32 [pages]: from the source's stamps
    lengths: Array  # uint32 [pages]: likewise; 0 marks padding, which is not imported


def export_pages(
    source: Cache, table: PageTable, entries: Array, destination: Cache, integrity: str = "full"
) -> tuple[Handoff, RowFaults, Array]:
    """Check a table of one row, and cast the pages at `entries` of it for `destination`.

    Only the formats of `destination` are used. Also returns how many values saturated.
    """
    page_size = source.page_size
    checked, faults, _ = check(
        table, source.stamps, jnp.zeros((1, 1), jnp.int32), page_size, "prefill", integrity
    )
    page_ids = checked.rows.pages[0].at[entries].get(mode="clip")
    is_filled = entries[:, None] * page_size + jnp.arange(page_size) < checked.rows.starts[0]
    layers, saturated = [], jnp.int32(0)
    for pools, targets in zip(source.layers, destination.layers, strict=True):
        layer = {}
        for name, target in targets.items():
            blank = target.replace(data=np.empty(0, target.data.dtype))  # the destination may be abstract
            layer[name], count = _cast(pools[name], page_ids, is_filled, blank)
            saturated += count
        layers.append(layer)
    stamps = source.stamps[page_ids]
    # With the check off no stamp is kept, yet a page that carries tokens must not look like padding.
    lengths = jnp.where(is_filled[:, 0], jnp.maximum(stamps[:, 2], 1), 0)
    return Handoff(tuple(layers), stamps[:, 1], lengths), faults, saturated


# This and `_store` are jitted so that pools of one kind are traced once.
@jax.jit
def _cast(source: Pages, page_ids: Array, is_filled: Array, target: Pages) -> tuple[Array, Array]:
    values = jnp.where(is_filled[:, None, :, None], source.read(page_ids), 0)
    return target.orient(target.encode(values)), target.count_saturated(values)


@jax.jit
def _store(pool: Pages, page_ids: Array, new: Array) -> Pages:
    return pool.replace(data=pool.data.at[page_ids].set(new, mode="drop"))


def import_pages(
    cache: Cache, handoff: Handoff, pages: Array, generations: Array, integrity: str = "full"
) -> tuple[Cache, RowFaults]:
    """Write a handoff to `pages` under the leases `generations`: all of it, or after a fault none."""
    pool = len(cache.stamps)
    is_used = handoff.lengths > 0
    found = cache.stamps.at[pages].get(mode="clip")
    codes = jnp.full(pages.shape, NONE)
    if integrity != "off":
        codes = jnp.where(((pages[:, None] == pages) & is_used).sum(1) > 1, CONFLICT, codes)
        codes = jnp.where(generations <= found[:, 0], FENCE, codes)
    codes = jnp.where(is_used, jnp.where((pages < 0) | (pages >= pool), RANGE, codes), NONE)
    targets = jnp.where(is_used & (codes == NONE).all(), pages, pool)
    layers = tuple(
        {name: _store(kept, targets, new[name]) for name, kept in pools.items()}
        for pools, new in zip(cache.layers, handoff.layers, strict=True)
    )
    stamps = jnp.stack([generations, handoff.digests, handoff.lengths], axis=-1)
    faults = RowFaults.first(codes[None], pages[None], stamps[None], found[None])
    return Cache(layers, cache.stamps.at[targets].set(stamps, mode="drop")), faults
