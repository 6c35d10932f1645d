"""Moving a prompt's KV from the prefill pool to the decode pool. One device takes the same path as many."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from mkd.base import jax_settings, validate
from mkd.cache.check import INTEGRITY_LEVELS, check
from mkd.cache.kv_cache import Cache
from mkd.cache.table import CONFLICT, FENCE, NONE, RANGE, PageTable, RowFaults, Stamps
from mkd.errors import OptionError
from mkd.formats import Pages
from mkd.formats.interface import Arrays
from mkd.formats.kv_transform import KvTransform
from mkd.formats.pages import slot_positions
from mkd.phase.groups import copy_name, source_of, split_name


class Handoff(struct.PyTreeNode):
    """Consecutive pages of one sequence, already in the destination's format and layout."""

    layers: tuple[dict[str, Arrays], ...]  # each array is [pages, ...]
    digests: Array  # uint32 [pages]: from the source's stamps
    lengths: Array  # uint32 [pages]: likewise; 0 marks padding, which is not imported


@jax_settings.traceable
def export_pages(
    source: Cache, table: PageTable, entries: Array, destination: Cache, integrity: str = "full"
) -> tuple[Handoff, RowFaults, Array]:
    """Check a table of one row, and cast the pages at `entries` of it for `destination`.

    Only the formats of `destination` are used. Also returns how many values saturated. Recurrent state moves
    apart from pages, as one entry: see `Cache.only` and `Cache.without_state`.
    """
    handoff, faults, counts = export_with_counts(source, table, entries, destination, integrity)
    return handoff, faults, counts[0]


def export_with_counts(
    source: Cache, table: PageTable, entries: Array, destination: Cache, integrity: str
) -> tuple[Handoff, RowFaults, Array]:
    """The counts are of values that saturated, that were too small to hold, and that could have been."""
    _require_one_kind(source)
    page_size, entries = source.page_size, jnp.asarray(entries, jnp.int32)
    verdict = check(table, source.stamps, source.groups, 1, page_size, integrity, first_read=entries.min())
    if slots := verdict.tables[0].slots:
        pages_by_group, positions = [jnp.maximum(slots.sources, 0)], jnp.zeros((1, 1), jnp.int32)
    else:
        pages_by_group = [checked.rows.pages[0].at[entries].get(mode="clip") for checked in verdict.tables]
        positions = slot_positions(entries, page_size)
    is_filled = positions < verdict.tables[0].rows.starts[0]
    layers, counts = [], jnp.zeros(3, jnp.int32)
    for index, (cached, targets) in enumerate(zip(source.layers, destination.layers, strict=True)):
        layer = {}
        for key, target in targets.items():
            group = source_of(destination.groups[destination.group_of(index, key)], source.groups)
            origin = cached[copy_name(source.groups[group].copy, split_name(key)[1])]
            blank = jax.tree.map(lambda a: np.empty(0, a.dtype), target)  # the destination may be abstract
            both = origin, blank
            is_alike = len({(pages.format, pages.scale, pages.transform) for pages in both}) == 1
            plain = [pages.replace(transform=None) for pages in both]
            transforms = [pages.transform for pages in both]
            layer[key], more = _cast(plain, transforms, pages_by_group[group], positions, is_filled, is_alike)
            counts += more
        layers.append(layer)
    stamps = Stamps.of(source.stamps[0][pages_by_group[0]])  # the check has held every group to the same
    # With the check off no stamp is kept, yet a page that carries tokens must not look like padding.
    lengths = jnp.where(is_filled[:, 0], jnp.maximum(stamps.length, 1), 0)
    return Handoff(tuple(layers), stamps.digest, lengths), verdict.faults, counts


def _require_one_kind(cache: Cache) -> None:
    if len(cache.groups) > 1 and cache.groups[-1].is_recurrent:
        raise OptionError(
            "this cache has both pages and recurrent state, which move apart; use mkd.Sequences, or give "
            "cache.without_state() and cache.only(len(cache.groups) - 1) in turn"
        )


# This and `_store` are jitted so that pages of one kind are traced once.
@functools.partial(jax.jit, static_argnames="is_alike")
def _cast(
    pages: list[Pages],
    transforms: list[KvTransform | None],
    page_ids: Array,
    positions: Array,
    is_filled: Array,
    is_alike: bool,
) -> tuple[Arrays, Array]:
    """Each list has the source's and then the target's."""

    def filled(array: Array) -> Array:
        return jnp.where(is_filled[:, None, :, None], array, jnp.zeros((), array.dtype))

    (source, target), (old, new) = pages, transforms
    by_token = source.read(page_ids).swapaxes(1, 2)
    if old is not None:
        by_token = old.undo(by_token, positions)
    if new is not None:
        by_token = new.apply(by_token, positions)
    values = target.format.before_storing(filled(by_token.swapaxes(1, 2)))
    if is_alike:
        held = target.adopt(jax.tree.map(filled, source.gather(page_ids)))  # not rounded a second time
        is_saturated = jnp.int32(0)
        was_nonzero = filled(jnp.ones(values.shape, bool))  # true zeros are rare
    else:
        held, is_saturated, was_nonzero = target.encode(values), target.saturated(values), values != 0
    if not target.format.takes_stored_scales:  # the others have a float's range, or scale themselves
        return target.orient(held), jnp.stack([is_saturated.sum(), 0, 0])
    underflowed = was_nonzero & (target.decode(held) == 0)
    return target.orient(held), _counts(is_saturated, underflowed, was_nonzero)


def _counts(*flags: Array) -> Array:
    """In one reduction. A sum for each is several kernels in every layer, which are slow to compile."""

    def add(first: Sequence[Array], second: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(map(lax.add, first, second))

    ones = tuple(one.ravel().astype(jnp.int32) for one in jnp.broadcast_arrays(*flags))
    return jnp.stack(lax.reduce(ones, (jnp.int32(0),) * len(ones), add, [0]))


@jax.jit
def _store(pages: Pages, page_ids: Array, new: Arrays) -> Pages:
    arrays = {name: held.at[page_ids].set(new[name], mode="drop") for name, held in pages.arrays.items()}
    return pages.replace(arrays=arrays)


@jax_settings.traceable
def import_pages(
    cache: Cache, handoff: Handoff, pages: Array, generations: Array, integrity: str = "full"
) -> tuple[Cache, RowFaults]:
    """Write a handoff to `pages` under the leases `generations`: all of it, or after a fault none."""
    _require_one_kind(cache)
    pages, generations = jnp.asarray(pages, jnp.int32), jnp.asarray(generations, jnp.uint32)
    is_used, pool_sizes = handoff.lengths > 0, [len(stamps) for stamps in cache.stamps]
    found = functools.reduce(_newer, (stamps.at[pages].get(mode="clip") for stamps in cache.stamps))
    codes = jnp.full(pages.shape, NONE)
    if validate.choice("integrity", integrity, INTEGRITY_LEVELS) != "off":
        codes = jnp.where(((pages[:, None] == pages) & is_used).sum(1) > 1, CONFLICT, codes)
        codes = jnp.where(generations <= Stamps.of(found).generation, FENCE, codes)
    codes = jnp.where(is_used, jnp.where((pages < 0) | (pages >= min(pool_sizes)), RANGE, codes), NONE)
    targets = jnp.where(is_used & (codes == NONE).all(), pages, max(pool_sizes))
    layers = tuple(
        {name: _store(kept, targets, new[name]) for name, kept in cached.items()}
        for cached, new in zip(cache.layers, handoff.layers, strict=True)
    )
    written = Stamps(generations, handoff.digests, handoff.lengths).stacked()
    stamps = tuple(old.at[targets].set(written, mode="drop") for old in cache.stamps)
    faults = RowFaults.first(codes[None], pages[None], written[None], found[None])
    return cache.replace(layers=layers, stamps=stamps), faults


def _newer(first: Array, second: Array) -> Array:
    return jnp.where((Stamps.of(first).generation >= Stamps.of(second).generation)[:, None], first, second)
