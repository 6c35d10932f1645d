"""One layer's cached keys, values or latents, in any KV format."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from mkd.formats.gradients import refusing_gradients
from mkd.formats.interface import Arrays, KvFormat
from mkd.formats.kv_transform import KvTransform, RotatingCentre

ATTENTION_OPTIONS = frozenset({"key_centre", "selected", "windows", "spans", "logsumexp"})  # fields of `Rows`
NO_TOKENS = -1e30  # as a logsumexp. It is finite, so that parts that are all empty merge to zeros.


class Pages(struct.PyTreeNode):
    """Each array is [pages, heads, slots, columns], or [pages, heads, columns, slots] if `transposed`.

    Slots past a sequence's length hold whatever their last owner left, NaN included, so readers must
    select and never multiply. Recurrent state is held in the same way, as [slots, heads, rows, columns].
    """

    arrays: Arrays  # the format's, in whichever dtype of the same size the backend wants
    format: KvFormat = struct.field(pytree_node=False)
    scale: float = struct.field(pytree_node=False, default=1.0)  # values are stored divided by it
    transposed: bool = struct.field(pytree_node=False, default=False)
    backend: Any = struct.field(pytree_node=False, default=None)  # the `Backend` that attends over it
    # Applied before `encode`, and undone by `read`. No backend's operation sees one.
    transform: KvTransform | None = struct.field(pytree_node=False, default=None)

    def __repr__(self) -> str:
        if not hasattr(self.data, "shape") or self.data.ndim != 4:  # a tree of something else
            return f"Pages({self.format}, {self.arrays})"
        shape = *self.data.shape[:2], self.page_size, self.width
        return f"<Pages {' x '.join(map(str, shape))}, {self.format} on {self.backend}>"

    @property
    def data(self) -> Array:
        """The codes."""
        return self.arrays["codes"]

    @property
    def page_size(self) -> int:
        return self.data.shape[3 if self.transposed else 2]

    @property
    def width(self) -> int:
        return self.format.columns_in(self.data.shape[2 if self.transposed else 3])

    def encode(self, values: Array) -> Arrays:
        """Float32 [..., width], as these pages hold it."""
        if not jnp.issubdtype(self.format.arrays["codes"].dtype, jnp.floating):
            values = refusing_gradients(
                values, f"no gradient passes through {self.format} pages; use mkd.forward"
            )
        return self.adopt(self.format.stored_as.encode(values if self.scale == 1 else values / self.scale))

    def adopt(self, encoded: Arrays) -> Arrays:
        """The same bits in these pages' dtypes."""
        return {name: _as_bits(array, self.arrays[name].dtype) for name, array in encoded.items()}

    def decode(self, held: Arrays) -> Array:
        declared = self.format.arrays
        values = self.format.decode({name: _as_bits(held[name], declared[name].dtype) for name in held})
        return values if self.scale == 1 else values * self.scale

    def saturated(self, values: Array) -> Array:
        """1 for each value that `encode` would clip, or a single 0 if it never does."""
        if self.format.largest == math.inf:
            return jnp.int32(0)
        return (jnp.abs(values) > self.format.largest * self.scale).astype(jnp.int32)

    def orient(self, whole_pages: Arrays) -> Arrays:
        """Convert between [..., slots, columns] and these pages' order, in either direction."""
        if not self.transposed:
            return whole_pages
        return {name: array.swapaxes(-1, -2) for name, array in whole_pages.items()}

    def gather(self, page_ids: Array) -> Arrays:
        """Still encoded: [*page_ids.shape, heads, slots, columns]."""
        return self.orient({name: array.at[page_ids].get(mode="clip") for name, array in self.arrays.items()})

    def read(self, page_ids: Array) -> Array:
        """Float32 [*page_ids.shape, heads, slots, width]. Pages that follow each other in the last axis of
        `page_ids` are taken to be a sequence's, from its start.
        """
        held = self.decode(self.gather(page_ids))
        if self.transform is None:
            return held
        entries = jnp.arange(held.shape[-4]) if held.ndim > 3 else jnp.int32(0)
        positions = slot_positions(entries, self.page_size)
        return self.transform.undo(held.swapaxes(-3, -2), positions).swapaxes(-3, -2)


def slot_positions(entries: Array, page_size: int) -> Array:
    """[*entries.shape, slots], for the pages at these places in their sequence."""
    return entries[..., None] * page_size + jnp.arange(page_size)


def is_in_span(spans: Array, entries: Array) -> Array:
    """bool [..., entries], for `Rows.spans` [..., 2]."""
    return (entries >= spans[..., :1]) & (entries < spans[..., 1:])


def _as_bits(array: Array, dtype: Any) -> Array:
    return array if array.dtype == dtype else lax.bitcast_convert_type(array, dtype)


class Selected(NamedTuple):
    """The only tokens that each query attends to. Queries are listed row after row."""

    slots: Array  # int32 [queries, top_k]: page * page_size + offset, in any order
    counts: Array  # int32 [queries]: how many are in use


class Slots(NamedTuple):
    """Where a step finds each row's recurrent state, and where it leaves it. Each is int32 [rows]."""

    sources: Array  # -1 at the start of a sequence, where the state is zero
    targets: Array  # past the pool where nothing is to be written
    counts: Array  # tokens to apply


class Rows(struct.PyTreeNode):
    """Where attention finds each row's tokens. Query t of row r is at position `starts[r] + t`.

    The fields named in `ATTENTION_OPTIONS` change what attention does. A backend's `attend` is given only
    those that it declares.
    """

    pages: Array  # int32 [rows, table width], all in range
    starts: Array  # int32 [rows]
    counts: Array  # int32 [rows]: queries in use; their own KV is already written
    key_centre: RotatingCentre | None = None  # what each key lacks
    entries: Array | None = None  # as `pages`, with a centre: each page's place in its sequence
    # int32 [rows]: a query sees only so many positions, up to its own. Earlier slots may hold anything.
    windows: Array | None = None
    # int32 [rows, queries, 2]: a query sees only its row's pages from the first of these entries up to the
    # second. Neither falls from one query to the next. Pages that none of them sees may hold anything.
    spans: Array | None = None
    selected: Selected | None = None  # for latents, in place of `pages`, `starts` and `counts`
    # A hint for a built-in `attend`. Bool [rows, queries]: which selected every token up to their own.
    has_selected_all: Array | None = None
    logsumexp: bool = struct.field(pytree_node=False, default=False)  # whether to return that too
    # A hint, which changes no result: the heads were gathered from so many devices, one after another.
    devices: int = struct.field(pytree_node=False, default=1)

    @property
    def options(self) -> frozenset[str]:
        """Those that are in use."""
        given = {name: getattr(self, name) for name in ATTENTION_OPTIONS}
        return frozenset(name for name, value in given.items() if value is not None and value is not False)
