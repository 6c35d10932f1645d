"""One layer's pool of cached keys, values or latents, in any KV format."""

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from mkd.formats.weights import FP8_MAX, decode_fp8, encode_fp8


class Pages(struct.PyTreeNode):
    """`data` is [pages, heads, slots, width], or [pages, heads, width, slots] if `transposed`.

    A value is stored divided by `scale`, which is 1 unless the format is FP8. Slots past a sequence's
    length hold whatever their last owner left, NaN included, so readers must select and never multiply.
    """

    data: Array
    format: str = struct.field(pytree_node=False)
    scale: float = struct.field(pytree_node=False, default=1.0)
    transposed: bool = struct.field(pytree_node=False, default=False)
    backend: str = struct.field(pytree_node=False, default="xla")  # which one attends over it

    @property
    def page_size(self) -> int:
        return self.data.shape[3 if self.transposed else 2]

    @property
    def width(self) -> int:
        return self.data.shape[2 if self.transposed else 3]

    def encode(self, values: Array) -> Array:
        if self.format != "fp8":
            return values.astype(self.data.dtype)
        return lax.bitcast_convert_type(encode_fp8(values / self.scale), self.data.dtype)

    def decode(self, stored: Array) -> Array:
        if self.format != "fp8":
            return stored.astype(jnp.float32)
        return decode_fp8(lax.bitcast_convert_type(stored, jnp.uint8)) * self.scale

    def count_saturated(self, values: Array) -> Array:
        if self.format != "fp8":
            return jnp.int32(0)
        return jnp.sum(jnp.abs(values) > FP8_MAX * self.scale, dtype=jnp.int32)

    def orient(self, whole_pages: Array) -> Array:
        """Convert between [..., slots, width] and this pool's order, in either direction."""
        return whole_pages.swapaxes(-1, -2) if self.transposed else whole_pages

    def read(self, page_ids: Array) -> Array:
        """Float32 [*page_ids.shape, heads, slots, width]."""
        return self.orient(self.decode(self.data.at[page_ids].get(mode="clip")))


class Rows(struct.PyTreeNode):
    """Where attention finds each row's tokens. Query t of row r is at position `starts[r] + t`."""

    pages: Array  # int32 [rows, table width], all in range
    starts: Array  # int32 [rows]
    counts: Array  # int32 [rows]: queries in use; their own KV is already written
