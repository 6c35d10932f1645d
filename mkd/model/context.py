"""What a layer is given beside its weights and its cache: the checked table, rotary angles and the setup."""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from mkd.backends import composed
from mkd.base import naming
from mkd.base.arithmetic import ceil_div
from mkd.cache.check import check
from mkd.cache.shards import Shard, misplaced_slots, own_slots
from mkd.cache.table import CheckedTable, PageTable
from mkd.config import Experts, GroupedAttention, LatentAttention, LayerConfig
from mkd.formats import Matrix, Pages, Rows, Selected
from mkd.formats.kv_transform import KvTransform
from mkd.phase.groups import CacheGroup, copy_name
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import ALL_AXES, KV_AXIS, follows_tokens, total

Saturated = dict[str, Array]  # by what is cached: counts of clipped values, yet to be added up
Transforms = dict[str, KvTransform]  # of the pages that have one, for this device's heads
Notes = dict[str, Array]  # what a layer saw on its way, each [tokens, ...]


# The mesh axes over which a note's second axis is split. Any other is the same on every device.
NOTED_BY_HEAD = {"queries": ALL_AXES, "mixed_values": ALL_AXES, "keys": KV_AXIS, "values": KV_AXIS}


def noted_names(layer: LayerConfig) -> list[str]:
    """Of what such a layer notes, in order."""
    names = ["attention_input"]
    if isinstance(layer.attention, GroupedAttention):
        names.append("queries")
    elif isinstance(layer.attention, LatentAttention) and layer.attention.q_rank:
        names.append("query_latent")
    names += [*layer.cached, "mixed_values", "mlp_input"]
    if isinstance(layer.feed_forward, Experts):
        names += ["experts", "shares"]
        if layer.feed_forward.latent_width:
            names.append("expert_input")
    return [*names, "hidden"]


class Copy(struct.PyTreeNode):
    """Where a layer finds one copy of its pages: those in its own format, or a wide one."""

    group: CacheGroup = struct.field(pytree_node=False)
    table: CheckedTable
    shard: Shard | None = None  # of a cache that is split by tokens

    def key(self, name: str) -> str:
        """Of these keys, values or latents in the layer's cache."""
        return copy_name(self.group.copy, name)

    @property
    def rows(self) -> Rows:
        return self.shard.rows if self.shard else self.table.rows

    @property
    def entries(self) -> Array:
        """For each page of `rows`, its place in its sequence."""
        if self.shard:
            return self.shard.entries
        pages = self.table.rows.pages
        return jnp.broadcast_to(jnp.arange(pages.shape[1], dtype=jnp.int32), pages.shape)

    def own_slots(self, selected: Selected, page_size: int) -> tuple[Selected, Array]:
        """This device's part of each token's slots, and whether that fails its check."""
        is_misplaced = jnp.zeros(len(selected.slots), bool)
        if not self.shard:
            return selected, is_misplaced
        own = Selected(*own_slots(self.shard, *selected, page_size))
        if self.shard.page_ids is not None:
            is_misplaced = misplaced_slots(*selected, *own, self.shard.page_ids, page_size)
        return own, is_misplaced


class Context(struct.PyTreeNode):
    """One step, as a layer on one device sees it."""

    layer_config: LayerConfig = struct.field(pytree_node=False)
    setup: Setup = struct.field(pytree_node=False)
    table: CheckedTable  # of the layer's cache group
    cos: Array  # float32 [tokens, 1, rotated pairs]
    sin: Array
    notes: Notes | None = None  # None unless someone is looking. Each trace of a layer has a copy to add to.
    shard: Shard | None = None  # of a cache that is split by tokens
    wide: tuple[Copy, ...] = ()  # with `kv_recent`
    logs_updates: bool = struct.field(pytree_node=False, default=False)  # to state, as some may not stand

    @property
    def copies(self) -> tuple[Copy, ...]:
        """A query reads each of its pages from just one of these."""
        return Copy(CacheGroup(()), self.table, self.shard), *self.wide

    def note(self, **values: Array) -> None:
        if self.notes is not None:
            self.notes.update(values)

    @naming.operation("norm")
    def rms_norm(self, x: Array, gain: Array, eps: float | None = None) -> Array:
        eps = self.setup.config.norm_eps if eps is None else eps
        return self.setup.backend.rms_norm(x, gain, eps)

    @naming.operation("norm")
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

    def exp(self, x: Array) -> Array:
        """For arrays of a few values a token, in which XLA's own rounds by the size of the batch."""
        return self.setup.backend.exp(x)

    def sigmoid(self, x: Array) -> Array:
        small = self.exp(-jnp.abs(x))
        return jnp.where(x >= 0, 1, small) / (1 + small)

    def softplus(self, x: Array) -> Array:
        return jnp.where(x >= 0, x, 0) + jnp.log1p(self.exp(-jnp.abs(x)))

    def softmax(self, x: Array) -> Array:
        return composed.softmax(self.exp, self.row_sum, x)

    @naming.operation("rotate")
    def rotate(self, x: Array, interleaved: bool | None = None) -> Array:
        if not self.layer_config.rope.frequencies:
            return x
        interleaved = self.layer_config.rope.interleaved if interleaved is None else interleaved
        return self.setup.backend.rotate(x, self.cos, self.sin, interleaved)

    @naming.operation("all_reduce")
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

    @naming.operation("write")
    def write(
        self, cached: dict[str, Pages], new: dict[str, Array], transforms: Transforms
    ) -> tuple[dict[str, Pages], Saturated]:
        """Cache this step's [tokens, heads, width] arrays, in each copy that keeps them."""
        self.note(**new)
        written, saturated = {}, Saturated()
        for copy in self.copies:
            for name, x in new.items():
                if (key := copy.key(name)) not in cached:
                    continue
                if key in transforms:
                    x = transforms[key].apply(x, self.table.positions)
                pages = (copy.shard if copy.shard and follows_tokens(name) else copy.table).write_pages
                pool = cached[key]
                stored = pool.format.before_storing(x)
                written[key], count = pool.backend.write(pool, pages, copy.table.write_slots, stored)
                saturated.setdefault(name, count)  # a wide copy clips nothing
        return written, saturated


def layer_contexts(
    setup: Setup,
    tables: Sequence[CheckedTable],
    shards: Sequence[Shard] = (),
    *,
    takes_notes: bool = False,
    logs_updates: bool = False,
) -> tuple[Context, ...]:
    """One for each layer, from each cache group's table, and its shard if the cache is split."""
    copies = list(itertools.starmap(Copy, itertools.zip_longest(setup.cache_groups, tables, shards)))
    positions = tables[0].positions.astype(jnp.float32)[:, None, None]
    contexts = {}
    for config in dict.fromkeys(setup.config.layer_configs):
        layer = setup.config.layer_configs.index(config)
        own, *wide = (copy for copy in copies if layer in copy.group.layers)
        angles = positions * jnp.array(config.rope.frequencies, jnp.float32)
        contexts[config] = Context(
            config,
            setup,
            own.table,
            cos=jnp.cos(angles) * config.rope.magnitude,
            sin=jnp.sin(angles) * config.rope.magnitude,
            notes={} if takes_notes else None,
            shard=own.shard,
            wide=tuple(wide),
            logs_updates=logs_updates and own.group.is_recurrent,
        )
    return tuple(contexts[config] for config in setup.config.layer_configs)


def unchecked_contexts(
    setup: Setup, starts: Array, counts: Array, chunk: int, page_size: int, *, takes_notes: bool = False
) -> tuple[Context, ...]:
    """For a private cache, with nothing to check. Each row in turn has pages for one chunk, and one slot."""
    pages = jnp.arange(len(starts) * ceil_div(chunk, page_size)).reshape(len(starts), -1)
    groups = setup.cache_groups
    lines = jnp.stack([pages // pages.shape[1] if group.is_recurrent else pages for group in groups], axis=1)
    table = PageTable(lines, jnp.zeros_like(lines), jnp.zeros_like(pages), starts, counts)
    stamps = [jnp.zeros((pages.size, 3), jnp.uint32)] * len(groups)
    verdict = check(table, stamps, groups, chunk, page_size, "off")
    return layer_contexts(setup, verdict.tables, takes_notes=takes_notes)
