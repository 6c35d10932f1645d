"""The page table, and what the check makes of it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from mkd.cache.digest import token_hash
from mkd.errors import Fault, Stamp
from mkd.formats import Rows
from mkd.formats.pages import Slots

# A row's fault code is an index into this. Only the host can find a wrong receipt or checksum.
FAULT_KINDS = (
    "none",
    "range",
    "generation",
    "length",
    "digest",
    "fence",
    "conflict",
    "non_finite",
    "receipt",
    "share",
    "checksum",
)
NONE, RANGE, GENERATION, LENGTH, DIGEST, FENCE, CONFLICT, NON_FINITE, RECEIPT, SHARE = range(
    len(FAULT_KINDS) - 1
)


OWN_SLOT, SNAPSHOT = 0, 1  # entries, in a group of recurrent state


class PageTable(struct.PyTreeNode):
    """What the host believes about each row. A row with no tokens, old or new, is padding.

    Where a model has several cache groups, `pages` and `generations` may be [rows, groups, width]. Otherwise
    a row has the same pages in every group.

    In a group of recurrent state, entry 0 is the row's own slot. Entry 1 of such a group's own line, unless
    its generation is 0, is a snapshot: the step starts from that, and leaves it as it is.
    """

    pages: Array  # int32 [rows, width]
    generations: Array  # uint32 [rows, width]: from the leases that the request was granted
    digests: Array  # uint32 [rows, width]: from the request's own tokens, before this step
    starts: Array  # int32 [rows]: tokens already cached
    counts: Array  # int32 [rows]: tokens that this step adds

    def in_own_dtypes(self) -> "PageTable":
        """Whatever integers it was built from: under `jax_enable_x64` they are wider by default."""
        dtypes = PageTable(jnp.int32, jnp.uint32, jnp.uint32, jnp.int32, jnp.int32)  # type: ignore[arg-type]
        return jax.tree.map(jnp.asarray, self, dtypes)

    def of_group(self, index: int) -> "PageTable":
        if self.pages.ndim == 2:
            return self
        return self.replace(pages=self.pages[:, index], generations=self.generations[:, index])

    def of_groups(self, indices: slice) -> "PageTable":
        return self.replace(pages=self.pages[:, indices], generations=self.generations[:, indices])

    def room(self, page_size: int) -> Array:
        """int32 [rows]: how many more tokens fit a row's pages, in the cache group that has the latest."""
        ends = jnp.where(self.generations > 0, jnp.arange(self.digests.shape[1], dtype=jnp.int32) + 1, 0)
        return ends.reshape(len(ends), -1).max(1) * page_size - self.starts

    def after(self, decoded: Array, page_size: int) -> "PageTable":
        """As the host would have built it, had it known that `decoded` [rows, T] are cached too.

        Those end at the first -1. A row keeps as many of its own tokens as still have room.
        """
        positions = self.starts[:, None] + jnp.arange(decoded.shape[1], dtype=jnp.int32)
        hashes = token_hash(decoded.astype(jnp.uint32), positions.astype(jnp.uint32), "decode")
        entries = jnp.arange(self.digests.shape[1])
        is_summed = (decoded >= 0)[:, None] & (positions[:, None] // page_size <= entries[:, None])
        last_entry = jnp.maximum(self.starts[:, None] - 1, 0) // page_size
        before = jnp.take_along_axis(self.digests, jnp.minimum(entries, last_entry), axis=1)
        added = (decoded >= 0).sum(1, dtype=jnp.int32)
        counts = jnp.where(added > 0, jnp.clip(self.room(page_size) - added, 0, self.counts), self.counts)
        return self.replace(
            digests=before + jnp.where(is_summed, hashes[:, None], 0).sum(-1, dtype=jnp.uint32),
            starts=jnp.where(counts > 0, self.starts + added, 0),
            counts=counts,
        )


class Stamps(NamedTuple):
    """The fields of many stamps, each uint32. On the device they lie together, as [..., 3]."""

    generation: Array
    digest: Array
    length: Array

    @classmethod
    def of(cls, stacked: Array) -> "Stamps":
        return cls(*jnp.moveaxis(stacked, -1, 0))

    def stacked(self) -> Array:
        return jnp.stack([field.astype(jnp.uint32) for field in self], axis=-1)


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

    def blaming(self, is_guilty: Array, code: int) -> "RowFaults":
        """Those rows too, unless they have a fault already."""
        return self.replace(codes=jnp.where((self.codes == NONE) & is_guilty, code, self.codes))

    def then(self, later: "RowFaults") -> "RowFaults":
        """A row keeps its first fault."""
        is_first = self.codes != NONE
        return jax.tree.map(lambda own, other: jnp.where(is_first, own.T, other.T).T, self, later)


class CheckedTable(struct.PyTreeNode):
    """The only table that a layer takes. A faulted row is empty here, and writes nowhere."""

    rows: Rows
    positions: Array  # int32 [rows * tokens]
    is_live: Array  # bool [rows * tokens]: neither padding nor faulted
    write_pages: Array  # int32 [rows * tokens]: past the pool unless live, and kept in this group
    write_slots: Array  # int32 [rows * tokens]
    slots: Slots | None = None  # in a group of recurrent state


def read_fault(faults: RowFaults, index: int, request_id: int, stage: str) -> Fault | None:
    code = int(np.asarray(faults.codes)[index])
    if code == NONE:
        return None
    if code in (NON_FINITE, SHARE):
        return Fault(request_id, FAULT_KINDS[code], stage)
    page, expected, found = (
        np.asarray(field)[index].tolist() for field in (faults.pages, faults.expected, faults.found)
    )
    return Fault(
        request_id, FAULT_KINDS[code], stage, page, Stamp(*expected), None if code == RANGE else Stamp(*found)
    )
