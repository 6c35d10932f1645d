"""The page table, and the check that stands between it and the kernels.

The host says which pages a row holds and what it expects of them. The device keeps a stamp for each
page, which changes only in a function that also writes that page's KV. The two sides never copy from
each other, so agreement means something.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from mkd.cache.digest import token_hash
from mkd.config import Phase
from mkd.formats.kv import Rows

INTEGRITY_LEVELS = ("full", "tags", "off")

# A row's fault code is an index into this.
FAULT_KINDS = ("none", "range", "generation", "length", "digest", "fence", "conflict", "non_finite")
NONE, RANGE, GENERATION, LENGTH, DIGEST, FENCE, CONFLICT, NON_FINITE = range(len(FAULT_KINDS))


class PageTable(struct.PyTreeNode):
    """What the host believes about each row. A row with no tokens, old or new, is padding."""

    pages: Array  # int32 [rows, width]
    generations: Array  # uint32 [rows, width]: from the leases that the request was granted
    digests: Array  # uint32 [rows, width]: from the request's own tokens, before this step
    starts: Array  # int32 [rows]: tokens already cached
    counts: Array  # int32 [rows]: tokens that this step adds


class RowFaults(struct.PyTreeNode):
    """The first fault of each row. Faults are values: raising would cost every row its donated cache."""

    codes: Array  # int32 [rows]: an index into FAULT_KINDS
    pages: Array  # int32 [rows]
    expected: Array  # uint32 [rows, 3]: generation, digest, length
    found: Array  # uint32 [rows, 3]

    @classmethod
    def first(cls, codes: Array, pages: Array, expected: Array, found: Array) -> "RowFaults":
        """From a code for every entry, [rows, entries]."""
        at = jnp.arange(len(codes)), jnp.argmax(codes != NONE, axis=1)
        return cls(*(jnp.asarray(field)[at] for field in (codes, pages, expected, found)))


class CheckedTable(struct.PyTreeNode):
    """The only table that the decoder takes. A faulted row is empty here, and writes nowhere."""

    rows: Rows
    positions: Array  # int32 [rows * tokens]
    is_live: Array  # bool [rows * tokens]: neither padding nor faulted
    write_pages: Array  # int32 [rows * tokens]: past the pool unless live
    write_slots: Array  # int32 [rows * tokens]


def check(
    table: PageTable, stamps: Array, tokens: Array, page_size: int, phase: Phase, integrity: str
) -> tuple[CheckedTable, RowFaults, Array]:
    """Verify `table` for a step over `tokens` [rows, T]. Also returns the stamps after that step's writes."""
    if integrity not in INTEGRITY_LEVELS:
        raise ValueError(f"integrity must be one of {', '.join(INTEGRITY_LEVELS)}, not {integrity!r}")
    table, stamps, tokens = jax.tree.map(jnp.asarray, (table, stamps, tokens))
    pool, width = len(stamps), table.pages.shape[1]
    starts, counts = table.starts[:, None], table.counts[:, None]
    ends = starts + counts
    firsts = jnp.arange(width) * page_size
    is_used, is_held = firsts < ends, firsts < starts

    # JAX would clamp or wrap a bad index, and the kernels would follow it, so this part is never off.
    is_in_range = (table.pages >= 0) & (table.pages < pool)
    pages = jnp.where(is_used & is_in_range, table.pages, 0)
    is_malformed = (
        (starts < 0) | (counts < 0) | (counts > tokens.shape[1]) | (starts > width * page_size - counts)
    )
    codes = jnp.where(is_malformed, LENGTH, jnp.where(is_used & ~is_in_range, RANGE, NONE))

    def blame(code: int, where: Array) -> Array:
        return jnp.where((codes == NONE) & where, code, codes)

    def passing() -> Array:
        return (codes == NONE).all(1, keepdims=True)

    # The few entries that a step can write, so that writing costs nothing for the table's width.
    touched = starts // page_size + jnp.arange((tokens.shape[1] + page_size - 2) // page_size + 1)
    is_written = (touched * page_size < ends) & (counts > 0)

    def at_touched(entries: Array) -> Array:
        return jnp.take_along_axis(entries, touched, axis=1, mode="clip")

    found = stamps[pages]
    lengths = jnp.minimum(starts, firsts + page_size).astype(jnp.uint32)
    if integrity != "off":
        codes = blame(GENERATION, is_held & (found[..., 0] != table.generations))
        if integrity == "full":
            codes = blame(LENGTH, is_held & (found[..., 2] != lengths))
            codes = blame(DIGEST, is_held & (found[..., 1] != table.digests))
        codes = blame(FENCE, is_used & ~is_held & (table.generations <= found[..., 0]))

        # Within the step the newest lease on a page wins, as it would across steps. Rows that have
        # already failed claim nothing, so that they cannot take a sound row with them.
        claimed, leases = (
            jnp.where(is_written & passing(), at_touched(pages), pool),
            at_touched(table.generations),
        )
        newest = jnp.zeros(pool, jnp.uint32).at[claimed].max(leases, mode="drop")
        is_newest = leases == newest.at[claimed].get(mode="clip")
        writers = jnp.zeros(pool, jnp.int32).at[claimed].add(is_newest.astype(jnp.int32), mode="drop")
        codes = blame(CONFLICT, is_used & ((newest[pages] > table.generations) | (writers[pages] > 1)))

    is_sound = passing()
    offsets = jnp.arange(tokens.shape[1])
    is_live = is_sound & (offsets < counts)
    positions = jnp.where(is_live, starts + offsets, 0)
    if integrity != "off":
        new_lengths = jnp.minimum(ends, (touched + 1) * page_size)
        digests = jnp.zeros_like(touched, jnp.uint32)
        if integrity == "full":
            before = jnp.take_along_axis(found[..., 1], (starts - 1) // page_size, axis=1, mode="clip")
            hashes = token_hash(tokens.astype(jnp.uint32), positions.astype(jnp.uint32), phase)
            is_summed = is_live[:, None] & (positions[:, None] < new_lengths[..., None])
            digests = jnp.where(starts > 0, before, 0) + jnp.where(is_summed, hashes[:, None], 0).sum(-1)
        new_stamps = jnp.stack([leases, digests, new_lengths.astype(jnp.uint32)], axis=-1, dtype=jnp.uint32)
        stamps = stamps.at[jnp.where(is_sound, claimed, pool)].set(new_stamps, mode="drop")

    checked = CheckedTable(
        Rows(pages, jnp.where(is_sound, starts, 0)[:, 0], jnp.where(is_sound, counts, 0)[:, 0]),
        positions.ravel(),
        is_live.ravel(),
        jnp.where(is_live, jnp.take_along_axis(pages, positions // page_size, axis=1), pool).ravel(),
        (positions % page_size).ravel(),
    )
    expected = jnp.stack([table.generations, table.digests, lengths], axis=-1)
    return checked, RowFaults.first(codes, table.pages, expected, found), stamps
