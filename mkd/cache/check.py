"""The check that stands between the page table and the kernels.

The host says which pages a row holds and what it expects of them. The device keeps a stamp for each
page, which changes only in a function that also writes that page's KV. The two sides never copy from
each other, so agreement means something.

A slot of recurrent state is checked by the same rules, as one page that spans the whole sequence.

A step calls `check` before it runs, and `commit` when it knows how many of its tokens stand.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mkd.base import naming, validate
from mkd.base.arithmetic import ceil_div
from mkd.cache.digest import token_hash
from mkd.cache.table import (
    CONFLICT,
    DIGEST,
    FENCE,
    GENERATION,
    LENGTH,
    NONE,
    OWN_SLOT,
    RANGE,
    SNAPSHOT,
    CheckedTable,
    PageTable,
    RowFaults,
    Stamps,
)
from mkd.config import Phase
from mkd.formats import Rows
from mkd.formats.pages import Slots
from mkd.phase.groups import CacheGroup


class _Entries(NamedTuple):
    """One cache group's table beside the stamps of its pages. Arrays are [rows, width] unless noted."""

    pool_size: int
    page_size: int
    capacity: int  # tokens that one entry can hold
    group: CacheGroup
    chunk: int  # the most tokens that a row can add
    starts: Array  # [rows, 1]
    counts: Array  # [rows, 1]
    is_held: Array  # the entry has cached tokens that are still needed
    is_used: Array  # it will have by the end of the step
    is_in_range: Array
    pages: Array  # 0 unless used and in range
    expected: Stamps
    found: Stamps
    latest: Array  # [rows, 1]: the entry that holds the last cached token
    touched: Array  # [rows, few]: the entries that a step can write, so that writing ignores the width

    def at_touched(self, values: Array) -> Array:
        return jnp.take_along_axis(values, self.touched, axis=1, mode="clip")

    def is_kept(self, indices: Array) -> Array | bool:
        return _is_kept(self.group, indices, self.pages.shape[1])

    def written_pages(self, is_sound: Array) -> Array:
        """[rows, few]: the page of each touched entry, or one past the pool where nothing is written."""
        is_written = (self.touched * self.page_size < self.starts + self.counts) & (self.counts > 0)
        is_written &= self.is_kept(self.touched)
        return jnp.where(is_written & is_sound, self.at_touched(self.pages), self.pool_size)


class Verdict(NamedTuple):
    """A row that has a fault in any cache group is left out of all of them."""

    tables: tuple[CheckedTable, ...]  # for each cache group
    faults: RowFaults
    is_sound: Array  # bool [rows, 1]
    entries: tuple[_Entries, ...]


# Each rule gives the entries that break it. `is_sound` is [rows, 1]: the row has passed the earlier rules.


def _malformed_row(entries: _Entries, is_sound: Array) -> Array:
    starts, counts, slots = entries.starts, entries.counts, entries.pages.shape[1] * entries.page_size
    return (starts < 0) | (counts < 0) | (counts > entries.chunk) | (starts > slots - counts)


def _page_outside_the_pool(entries: _Entries, is_sound: Array) -> Array:
    return entries.is_used & ~entries.is_in_range


def _page_of_another_lease(entries: _Entries, is_sound: Array) -> Array:
    return entries.is_held & (entries.found.generation != entries.expected.generation)


def _page_of_another_length(entries: _Entries, is_sound: Array) -> Array:
    return entries.is_held & (entries.found.length != entries.expected.length)


def _page_of_other_tokens(entries: _Entries, is_sound: Array) -> Array:
    return entries.is_held & (entries.found.digest != entries.expected.digest)


def _page_started_under_an_old_lease(entries: _Entries, is_sound: Array) -> Array:
    """A page may be started twice under one lease, if none of its tokens stood the first time."""
    lease, found = entries.expected.generation, entries.found
    was_left_empty = (lease == found.generation) & (lease > 0) & (found.length == 0)
    return entries.is_used & ~entries.is_held & (lease <= found.generation) & ~was_left_empty


def _page_written_by_another_row(entries: _Entries, is_sound: Array) -> Array:
    """Within a step the newest lease on a page wins, as it would across steps.

    Rows that have already failed claim nothing, so that they cannot take a sound row with them.
    """
    claimed, leases = entries.written_pages(is_sound), entries.at_touched(entries.expected.generation)
    newest = jnp.zeros(entries.pool_size, jnp.uint32).at[claimed].max(leases, mode="drop")
    is_newest = leases == newest.at[claimed].get(mode="clip")
    writers = (
        jnp.zeros(entries.pool_size, jnp.int32).at[claimed].add(is_newest.astype(jnp.int32), mode="drop")
    )
    is_overtaken = newest[entries.pages] > entries.expected.generation
    is_contested = writers[entries.pages] > 1
    if entries.group.is_recurrent:  # a page is only appended to, but a slot changes under its readers
        is_contested |= (jnp.arange(entries.pages.shape[1]) == SNAPSHOT) & (writers[entries.pages] > 0)
    return entries.is_used & (is_overtaken | is_contested)


INTEGRITY_LEVELS = ("full", "tags", "off")

# In order: an entry is blamed for the first that it breaks. JAX would clamp or wrap a bad index, and the
# kernels would follow it, so the first two are never off.
_RULES: tuple[tuple[Callable[[_Entries, Array], Array], int, tuple[str, ...]], ...] = (
    (_malformed_row, LENGTH, INTEGRITY_LEVELS),
    (_page_outside_the_pool, RANGE, INTEGRITY_LEVELS),
    (_page_of_another_lease, GENERATION, ("full", "tags")),
    (_page_of_another_length, LENGTH, ("full",)),
    (_page_of_other_tokens, DIGEST, ("full",)),
    (_page_started_under_an_old_lease, FENCE, ("full", "tags")),
    (_page_written_by_another_row, CONFLICT, ("full", "tags")),
)


@naming.operation("check")
def check(
    table: PageTable,
    stamps: Sequence[Array],
    groups: Sequence[CacheGroup],
    chunk: int,
    page_size: int,
    integrity: str,
    *,
    across: tuple[str, ...] = (),
    first_read: Array | None = None,
) -> Verdict:
    """Verify `table` for a step that adds up to `chunk` tokens to a row.

    Every device's stamps `across` those mesh axes count. Pages that have left a window are not looked at,
    unless they come from entry `first_read` on.
    """
    integrity = validate.choice("integrity", integrity, INTEGRITY_LEVELS)
    table = table.in_own_dtypes()
    if table.pages.ndim == 3 and table.pages.shape[1] != len(groups):
        raise ValueError(f"the table has {table.pages.shape[1]} cache groups, and the cache {len(groups)}")
    entries = [
        _slot_entries(table, index, jnp.asarray(stamps[index]), group, chunk, page_size)
        if group.is_recurrent
        else _entries(table.of_group(index), jnp.asarray(stamps[index]), group, chunk, page_size, first_read)
        for index, group in enumerate(groups)
    ]
    if across and integrity != "off":
        entries = [one._replace(found=_worst_found(one, across)) for one in entries]

    rows = len(table.starts)
    codes = jnp.full((rows, len(groups) * table.digests.shape[1]), NONE)  # the groups side by side
    for rule, code, levels in _RULES:
        if integrity in levels:
            breaks = [jnp.broadcast_to(rule(one, _is_sound(codes)), one.pages.shape) for one in entries]
            codes = jnp.where((codes == NONE) & jnp.concatenate(breaks, axis=1), code, codes)

    pages = jnp.concatenate([table.of_group(index).pages for index in range(len(groups))], axis=1)
    expected = jnp.concatenate([one.expected.stacked() for one in entries], axis=1)
    found = jnp.concatenate([one.found.stacked() for one in entries], axis=1)
    is_sound = _is_sound(codes)
    tables = tuple(_without_faulted_rows(one, is_sound) for one in entries)
    return Verdict(tables, RowFaults.first(codes, pages, expected, found), is_sound, tuple(entries))


def part_of(verdict: Verdict, skipped: Array, counts: Array, chunk: int) -> Verdict:
    """For one pass of several in a step: up to `counts` of each row's checked tokens, after so many."""
    tables = []
    for entries in verdict.entries:
        left = jnp.clip(entries.counts - skipped[:, None], 0, counts[:, None])
        part = entries._replace(starts=entries.starts + skipped[:, None], counts=left, chunk=chunk)
        tables.append(_without_faulted_rows(part, verdict.is_sound & (left > 0)))
    return verdict._replace(tables=tuple(tables))


@naming.operation("commit")
def commit(
    verdict: Verdict, stamps: Sequence[Array], tokens: Array, standing: Array, phase: Phase, integrity: str
) -> tuple[Array, ...]:
    """Each group's stamps after a step over `tokens` [rows, T], of which each row's first `standing` stand.

    The others have been written too, so a page that holds only such tokens is stamped as empty.
    """
    if integrity == "off":
        return tuple(stamps)
    committed = []
    for old, entries, checked in zip(stamps, verdict.entries, verdict.tables, strict=True):
        written = _written_stamps(entries, checked, tokens, standing, phase, with_digests=integrity == "full")
        pages = entries.written_pages(verdict.is_sound)
        committed.append(jnp.asarray(old).at[pages].set(written.stacked(), mode="drop"))
    return tuple(committed)


def _is_sound(codes: Array) -> Array:
    return (codes == NONE).all(1, keepdims=True)


def _is_kept(group: CacheGroup, indices: Array, width: int) -> Array | bool:
    """Whether the group holds these entries at all, in a table of this width."""
    return group.end_entry >= width or indices < group.end_entry


def _entries(
    table: PageTable, stamps: Array, group: CacheGroup, chunk: int, page_size: int, first_read: Array | None
) -> _Entries:
    starts, counts, indices = table.starts[:, None], table.counts[:, None], jnp.arange(table.pages.shape[1])
    first_needed = group.first_entry(starts, page_size)
    if first_read is not None:
        first_needed = jnp.minimum(first_needed, first_read)
    firsts = indices * page_size
    is_needed = (indices >= first_needed) & _is_kept(group, indices, len(indices))
    is_used = is_needed & (firsts < starts + counts)
    is_in_range = (table.pages >= 0) & (table.pages < len(stamps))
    pages = jnp.where(is_used & is_in_range, table.pages, 0)
    lengths = jnp.minimum(starts, firsts + page_size).astype(jnp.uint32)
    return _Entries(
        pool_size=len(stamps),
        page_size=page_size,
        capacity=page_size,
        group=group,
        chunk=chunk,
        starts=starts,
        counts=counts,
        is_held=is_needed & (firsts < starts),
        is_used=is_used,
        is_in_range=is_in_range,
        pages=pages,
        expected=Stamps(table.generations, table.digests, lengths),
        found=Stamps.of(stamps[pages]),
        latest=(starts - 1) // page_size,
        touched=starts // page_size + jnp.arange(ceil_div(chunk - 1, page_size) + 1),
    )


def _slot_entries(
    table: PageTable, index: int, stamps: Array, group: CacheGroup, chunk: int, page_size: int
) -> _Entries:
    line, indices = table.of_group(index), jnp.arange(table.digests.shape[1])
    starts, counts = table.starts[:, None], table.counts[:, None]
    is_snapshot = (indices == SNAPSHOT) & (line.generations > 0) & (table.pages.ndim == 3)
    latest = jnp.where(is_snapshot.any(1, keepdims=True), SNAPSHOT, OWN_SLOT)
    is_held = (indices == latest) & (starts > 0)
    is_used = is_held | ((indices == OWN_SLOT) & (counts > 0))
    is_in_range = (line.pages >= 0) & (line.pages < len(stamps))
    pages = jnp.where(is_used & is_in_range, line.pages, 0)
    digest = jnp.take_along_axis(table.digests, jnp.maximum(starts - 1, 0) // page_size, axis=1, mode="clip")
    return _Entries(
        pool_size=len(stamps),
        page_size=page_size,
        capacity=len(indices) * page_size,
        group=group,
        chunk=chunk,
        starts=starts,
        counts=counts,
        is_held=is_held,
        is_used=is_used,
        is_in_range=is_in_range,
        pages=pages,
        expected=Stamps(*jnp.broadcast_arrays(line.generations, digest, starts.astype(jnp.uint32))),
        found=Stamps.of(stamps[pages]),
        latest=latest,
        touched=jnp.full_like(starts, OWN_SLOT),
    )


def _worst_found(entries: _Entries, axes: tuple[str, ...]) -> Stamps:
    """What any device found that was not expected, so that all reach one verdict when one shard is amiss.

    Of a page that is yet to be started nothing is expected, and the newest generation counts.
    """
    expected = jnp.where(entries.is_held[..., None], entries.expected.stacked(), 0)
    return Stamps.of(expected ^ lax.pmax(entries.found.stacked() ^ expected, axes))


def _without_faulted_rows(entries: _Entries, is_sound: Array) -> CheckedTable:
    offsets = jnp.arange(entries.chunk)
    is_live = is_sound & (offsets < entries.counts)
    positions = jnp.where(is_live, entries.starts + offsets, 0)
    write_pages = jnp.take_along_axis(entries.pages, positions // entries.page_size, axis=1)
    starts, counts = (jnp.where(is_sound, column, 0)[:, 0] for column in (entries.starts, entries.counts))
    group, is_written = entries.group, is_live & entries.is_kept(positions // entries.page_size)
    windows = jnp.full_like(starts, group.window) if group.window else None
    return CheckedTable(
        Rows(entries.pages, starts, counts, windows=windows, spans=group.spans(positions, entries.page_size)),
        positions.ravel(),
        is_live.ravel(),
        jnp.where(is_written, write_pages, entries.pool_size).ravel(),
        (positions % entries.page_size).ravel(),
        _slots(entries, is_sound, starts, counts) if group.is_recurrent else None,
    )


def _slots(entries: _Entries, is_sound: Array, starts: Array, counts: Array) -> Slots:
    sources = jnp.take_along_axis(entries.pages, entries.latest, axis=1, mode="clip")[:, 0]
    return Slots(jnp.where(starts > 0, sources, -1), entries.written_pages(is_sound)[:, 0], counts)


def _written_stamps(
    entries: _Entries, checked: CheckedTable, tokens: Array, standing: Array, phase: Phase, with_digests: bool
) -> Stamps:
    """For the touched entries. A digest goes on from the device's own, by the tokens that it really takes."""
    firsts, ends = entries.touched * entries.page_size, entries.starts + standing[:, None]
    lengths = jnp.where(firsts < ends, jnp.minimum(ends, firsts + entries.capacity), 0)
    digests = jnp.zeros_like(lengths, jnp.uint32)
    if with_digests:
        positions, is_live = checked.positions.reshape(tokens.shape), checked.is_live.reshape(tokens.shape)
        before = jnp.take_along_axis(entries.found.digest, entries.latest, axis=1, mode="clip")
        hashes = token_hash(tokens.astype(jnp.uint32), positions.astype(jnp.uint32), phase)
        is_summed = is_live[:, None] & (positions[:, None] < lengths[..., None])
        digests = jnp.where(entries.starts > 0, before, 0) + jnp.where(is_summed, hashes[:, None], 0).sum(-1)
    return Stamps(entries.at_touched(entries.expected.generation), digests, lengths)
