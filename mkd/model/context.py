"""What every layer of one step shares: the checked table, rotary angles, and the phase's setup."""

import math

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from mkd.cache.shards import Shard, misplaced_slots, own_slots, shard_of
from mkd.cache.table import CheckedTable
from mkd.formats import Matrix, Pages
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import REPEAT_AXIS, follows_tokens, total

Saturated = dict[str, Array]  # by what is cached: counts of clipped values, yet to be added up
Notes = dict[str, Array]  # what a layer saw on its way, each [tokens, ...]


class Context(struct.PyTreeNode):
    """One step, as one device's layers see it."""

    table: CheckedTable
    cos: Array  # float32 [tokens, 1, rotated pairs]
    sin: Array
    setup: Setup = struct.field(pytree_node=False)
    notes: Notes | None = None  # None unless someone is looking. Each trace of a layer has a copy to add to.
    shard: Shard | None = None  # of a cache that is split by tokens
    page_ids: Array | None = None  # of the pages that really lie on this device, if the shard is checked

    @classmethod
    def create(cls, table: CheckedTable, setup: Setup, *, takes_notes: bool = False) -> "Context":
        rope = setup.config.rope
        angles = table.positions.astype(jnp.float32)[:, None, None] * jnp.array(rope.frequencies, jnp.float32)
        cos, sin = jnp.cos(angles) * rope.magnitude, jnp.sin(angles) * rope.magnitude
        return cls(table, cos, sin, setup, {} if takes_notes else None)

    def for_shard(self, pool_size: int, page_size: int) -> "Context":
        count = pool_size // self.setup.token_ways
        return self.replace(shard=shard_of(self.table, lax.axis_index(REPEAT_AXIS) * count, count, page_size))

    def own_slots(self, slots: Array, counts: Array, page_size: int) -> tuple[Array, Array, Array]:
        """This device's part of each token's slots, how many they are, and whether that fails its check."""
        assert self.shard
        own, own_counts = own_slots(self.shard, slots, counts, page_size)
        if self.page_ids is None:
            return own, own_counts, jnp.zeros(len(slots), bool)
        return own, own_counts, misplaced_slots(slots, counts, own, own_counts, self.page_ids, page_size)

    def note(self, **values: Array) -> None:
        if self.notes is not None:
            self.notes.update(values)

    def rms_norm(self, x: Array, gain: Array, eps: float | None = None) -> Array:
        eps = self.setup.config.norm_eps if eps is None else eps
        return self.setup.backend.rms_norm(x, gain, eps)

    def rms_norm_of_shards(self, x: Array, gain: Array, axes: tuple[str, ...]) -> Array:
        """For columns that are split over the mesh's `axes`."""
        mesh = self.setup.mesh
        if mesh.size == 1:
            return self.rms_norm(x, gain)
        columns = x.shape[-1] * math.prod(mesh.shape[axis] for axis in axes)
        mean_square = total(self.row_sum(x * x), mesh, axes) / columns
        return x * lax.rsqrt(mean_square + self.setup.config.norm_eps) * gain

    def row_sum(self, x: Array) -> Array:
        return self.setup.backend.row_sum(x)

    def rotate(self, x: Array, interleaved: bool | None = None) -> Array:
        interleaved = self.setup.config.rope.interleaved if interleaved is None else interleaved
        return self.setup.backend.rotate(x, self.cos, self.sin, interleaved)

    def total(self, x: Array, product_of: Matrix) -> Array:
        """A product summed over devices, in bfloat16 if its input was rounded at least as far."""
        mesh = self.setup.mesh
        if (
            mesh.size > 1
            and self.setup.backend.traits.rounds_all_reduces
            and product_of.activations in ("bf16", "fp8")
        ):
            return total(x.astype(jnp.bfloat16), mesh)
        return total(x, mesh)

    def by_row(self, x: Array) -> Array:
        """[tokens, ...] as [rows, tokens of a row, ...]."""
        return x.reshape(len(self.table.rows.starts), -1, *x.shape[1:])

    def write(self, cached: dict[str, Pages], new: dict[str, Array]) -> tuple[dict[str, Pages], Saturated]:
        """Cache this step's [tokens, heads, width] arrays."""
        self.note(**new)
        written, saturated = {}, {}
        for name, x in new.items():
            pages = self.shard.write_pages if self.shard and follows_tokens(name) else self.table.write_pages
            pool = cached[name]
            stored = pool.format.before_storing(x)
            written[name], saturated[name] = pool.backend.write(pool, pages, self.table.write_slots, stored)
        return written, saturated
