"""What a layer is given beside its weights and its cache: the checked table, rotary angles and the setup."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from mkd.cache.check import check
from mkd.cache.groups import cache_groups
from mkd.cache.shards import Shard, misplaced_slots, own_slots
from mkd.cache.table import CheckedTable, PageTable
from mkd.config import LayerConfig
from mkd.formats import Matrix, Pages
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import follows_tokens, total

Saturated = dict[str, Array]  # by what is cached: counts of clipped values, yet to be added up
Notes = dict[str, Array]  # what a layer saw on its way, each [tokens, ...]


class Context(struct.PyTreeNode):
    """One step, as a layer on one device sees it."""

    layer_config: LayerConfig = struct.field(pytree_node=False)
    setup: Setup = struct.field(pytree_node=False)
    table: CheckedTable  # of the layer's cache group
    cos: Array  # float32 [tokens, 1, rotated pairs]
    sin: Array
    notes: Notes | None = None  # None unless someone is looking. Each trace of a layer has a copy to add to.
    shard: Shard | None = None  # of a cache that is split by tokens

    def own_slots(self, slots: Array, counts: Array, page_size: int) -> tuple[Array, Array, Array]:
        """This device's part of each token's slots, how many they are, and whether that fails its check."""
        assert self.shard
        own, own_counts = own_slots(self.shard, slots, counts, page_size)
        if self.shard.page_ids is None:
            return own, own_counts, jnp.zeros(len(slots), bool)
        return (
            own,
            own_counts,
            misplaced_slots(slots, counts, own, own_counts, self.shard.page_ids, page_size),
        )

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
        interleaved = self.layer_config.rope.interleaved if interleaved is None else interleaved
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


def layer_contexts(
    setup: Setup, tables: Sequence[CheckedTable], shards: Sequence[Shard] = (), *, takes_notes: bool = False
) -> tuple[Context, ...]:
    """One for each layer, from each cache group's table, and its shard if the cache is split."""
    group_of = {group.window: index for index, group in enumerate(cache_groups(setup.config))}
    positions = tables[0].positions.astype(jnp.float32)[:, None, None]
    contexts = {}
    for config in dict.fromkeys(setup.config.layer_configs):
        group, rope = group_of[config.window], config.rope
        angles = positions * jnp.array(rope.frequencies, jnp.float32)
        contexts[config] = Context(
            config,
            setup,
            tables[group],
            cos=jnp.cos(angles) * rope.magnitude,
            sin=jnp.sin(angles) * rope.magnitude,
            notes={} if takes_notes else None,
            shard=shards[group] if shards else None,
        )
    return tuple(contexts[config] for config in setup.config.layer_configs)


def unchecked_contexts(
    setup: Setup, starts: Array, counts: Array, chunk: int, page_size: int, *, takes_notes: bool = False
) -> tuple[Context, ...]:
    """For a private cache in which row r has page r to itself, so that there is nothing to check."""
    pages, blank = jnp.arange(len(starts))[:, None], jnp.zeros((len(starts), 1), jnp.uint32)
    table, groups = PageTable(pages, blank, blank, starts, counts), cache_groups(setup.config)
    stamps = [jnp.zeros((len(starts), 3), jnp.uint32)] * len(groups)
    verdict = check(table, stamps, groups, chunk, page_size, "off")
    return layer_contexts(setup, verdict.tables, takes_notes=takes_notes)
