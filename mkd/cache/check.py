"""The check that stands between the page table and the kernels.

The host says which pages a row holds and what it expects of them. The device keeps a stamp for each
page, which changes only in a function that also writes that page's KV. The two sides never copy from
each other, so agreement means something.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mkd.base import validate
from mkd.base.arithmetic import ceil_div
from mkd.cache.digest import token_hash
from mkd.cache.table import (
    CONFLICT,
    DIGEST,
    FENCE,
    GENERATION,
    LENGTH,
    NONE,
    RANGE,
    CheckedTable,
    PageTable,
    RowFaults,
    Stamps,
)
from mkd.config import Phase
from mkd.formats import Rows


class Verdict(NamedTuple):
    table: CheckedTable
    faults: RowFaults
    stamps: Array  # the pool's, after the step's writes


class _Entries(NamedTuple):
    """A table beside the stamps of its pages. Arrays are [rows, width] unless they say otherwise."""

    pool_size: int
    page_size: int
    chunk: int  # the most tokens that a row can add
    starts: Array  # [rows, 1]
    counts: Array  # [rows, 1]
    is_held: Array  # the entry has cached tokens
    is_used: Array  # it will have by the end of the step
    is_in_range: Array
    pages: Array  # 0 unless used and in range
    expected: Stamps
    found: Stamps
    touched: Array  # [rows, few]: the entries that a step can write, so that writing ignores the width

    def at_touched(self, values: Array) -> Array:
        return jnp.take_along_axis(values, self.touched, axis=1, mode="clip")

    def written_pages(self, is_sound: Array) -> Array:
        """[rows, few]: the page of each touched entry, or one past the pool where nothing is written."""
        is_written = (self.touched * self.page_size < self.starts + self.counts) & (self.counts > 0)
        return jnp.where(is_written & is_sound, self.at_touched(self.pages), self.pool_size)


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
    return entries.is_used & ~entries.is_held & (entries.expected.generation <= entries.found.generation)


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
    return entries.is_used & (is_overtaken | (writers[entries.pages] > 1))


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


def check(
    table: PageTable,
    stamps: Array,
    tokens: Array,
    page_size: int,
    phase: Phase,
    integrity: str,
    across: tuple[str, ...] = (),
) -> Verdict:
    """Verify `table` for a step over `tokens` [rows, T], on every device's stamps `across` those axes."""
    integrity = validate.choice("integrity", integrity, INTEGRITY_LEVELS)
    table, stamps, tokens = table.in_own_dtypes(), jnp.asarray(stamps), jnp.asarray(tokens)
    entries = _entries(table, stamps, tokens.shape[1], page_size)
    if across and integrity != "off":
        entries = entries._replace(found=_worst_found(entries, across))
    codes = jnp.full(table.pages.shape, NONE)
    for rule, code, levels in _RULES:
        if integrity in levels:
            codes = jnp.where((codes == NONE) & rule(entries, _is_sound(codes)), code, codes)
    checked = _without_faulted_rows(entries, _is_sound(codes))
    if integrity != "off":
        written = _written_stamps(entries, checked, tokens, phase, with_digests=integrity == "full")
        stamps = stamps.at[entries.written_pages(_is_sound(codes))].set(written.stacked(), mode="drop")
    faults = RowFaults.first(codes, table.pages, entries.expected.stacked(), entries.found.stacked())
    return Verdict(checked, faults, stamps)


def unchecked_rows(starts: Array, counts: Array, chunk: int, page_size: int) -> CheckedTable:
    """For a private cache in which row r has page r to itself, so that there is nothing to check."""
    pages, blank = jnp.arange(len(starts))[:, None], jnp.zeros((len(starts), 1), jnp.uint32)
    stamps, tokens = jnp.zeros((len(starts), 3), jnp.uint32), jnp.zeros((len(starts), chunk), jnp.int32)
    return check(
        PageTable(pages, blank, blank, starts, counts), stamps, tokens, page_size, "prefill", "off"
    ).table


def _is_sound(codes: Array) -> Array:
    return (codes == NONE).all(1, keepdims=True)


def _entries(table: PageTable, stamps: Array, chunk: int, page_size: int) -> _Entries:
    starts, counts = table.starts[:, None], table.counts[:, None]
    firsts = jnp.arange(table.pages.shape[1]) * page_size
    is_used = firsts < starts + counts
    is_in_range = (table.pages >= 0) & (table.pages < len(stamps))
    pages = jnp.where(is_used & is_in_range, table.pages, 0)
    lengths = jnp.minimum(starts, firsts + page_size).astype(jnp.uint32)
    return _Entries(
        pool_size=len(stamps),
        page_size=page_size,
        chunk=chunk,
        starts=starts,
        counts=counts,
        is_held=firsts < starts,
        is_used=is_used,
        is_in_range=is_in_range,
        pages=pages,
        expected=Stamps(table.generations, table.digests, lengths),
        found=Stamps.of(stamps[pages]),
        touched=starts // page_size + jnp.arange(ceil_div(chunk - 1, page_size) + 1),
    )


def _worst_found(entries: _Entries, axes: tuple[str, ...]) -> Stamps:
    """What any device found that was not expected, so that all reach one verdict when one share is amiss.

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
    return CheckedTable(
        Rows(entries.pages, starts, counts),
        positions.ravel(),
        is_live.ravel(),
        jnp.where(is_live, write_pages, entries.pool_size).ravel(),
        (positions % entries.page_size).ravel(),
    )


def _written_stamps(
    entries: _Entries, checked: CheckedTable, tokens: Array, phase: Phase, with_digests: bool
) -> Stamps:
    """For the touched entries. A digest goes on from the device's own, by the tokens that it really takes."""
    lengths = jnp.minimum(entries.starts + entries.counts, (entries.touched + 1) * entries.page_size)
    digests = jnp.zeros_like(lengths, jnp.uint32)
    if with_digests:
        positions, is_live = checked.positions.reshape(tokens.shape), checked.is_live.reshape(tokens.shape)
        last_entry = (entries.starts - 1) // entries.page_size
        before = jnp.take_along_axis(entries.found.digest, last_entry, axis=1, mode="clip")
        hashes = token_hash(tokens.astype(jnp.uint32), positions.astype(jnp.uint32), phase)
        is_summed = is_live[:, None] & (positions[:, None] < lengths[..., None])
        digests = jnp.where(entries.starts > 0, before, 0) + jnp.where(is_summed, hashes[:, None], 0).sum(-1)
    return Stamps(entries.at_touched(entries.expected.generation), digests, lengths)
