"""A pool's contents on its devices: pages for every layer, and a stamp for every page."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from mkd.backends.cases import abstract_pages
from mkd.cache.groups import CacheGroup, cache_groups
from mkd.cache.scales import KvScales, scaling
from mkd.formats import Pages
from mkd.formats.conformance import check_kv_format
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import KV_AXIS, REPEAT_AXIS, Split, follows_tokens, partition, per_device

PAGES_SPEC = partition(Split(1, "kv"))


class Cache(struct.PyTreeNode):
    """Donate this to a step and rebind it: the step then updates it in place."""

    layers: tuple[dict[str, Pages], ...]  # named as in `ModelConfig.cached`
    stamps: tuple[Array, ...]  # for each cache group, uint32 [pages, 3]: generation, digest, length
    groups: tuple[CacheGroup, ...] = struct.field(pytree_node=False)

    @property
    def page_size(self) -> int:
        return next(iter(self.layers[0].values())).page_size

    @property
    def token_ways(self) -> int:
        """Among how many devices the pages are divided."""
        placed = [array for array in jax.tree.leaves(self.layers[0]) if isinstance(array, Array)]
        return max((len(array) // array.sharding.shard_shape(array.shape)[0] for array in placed), default=1)

    @property
    def nbytes(self) -> int:
        """Bytes of KV over all devices, counting what is repeated once."""
        return sum(array.nbytes for array in jax.tree.leaves(self.layers))

    def group_of(self, layer: int) -> int:
        return next(index for index, group in enumerate(self.groups) if layer in group.layers)

    def only(self, index: int) -> "Cache":
        """One cache group, as a cache by itself."""
        layers, window = self.groups[index]
        group = CacheGroup(tuple(range(len(layers))), window)
        return Cache(tuple(self.layers[layer] for layer in layers), (self.stamps[index],), (group,))

    def with_group(self, index: int, changed: "Cache") -> "Cache":
        """The reverse of `only`."""
        layers = dict(enumerate(self.layers)) | dict(
            zip(self.groups[index].layers, changed.layers, strict=True)
        )
        stamps = (*self.stamps[:index], *changed.stamps, *self.stamps[index + 1 :])
        return Cache(tuple(layers.values()), stamps, self.groups)


def cache_specs(setup: Setup) -> Cache:
    """The cache with a `PartitionSpec` for each kind of pages, and for the stamps."""

    def spec(name: str) -> PartitionSpec:
        is_split = setup.token_ways > 1 and follows_tokens(name)
        return PartitionSpec(REPEAT_AXIS, KV_AXIS) if is_split else PAGES_SPEC

    config = setup.config
    layers = tuple({name: spec(name) for name in config.cached(layer)} for layer in range(config.layers))
    return Cache(layers, PartitionSpec(), cache_groups(config))  # type: ignore[arg-type]


def check_cached_formats(setup: Setup) -> None:
    for layer in range(setup.config.layers):
        for name, (heads, width) in setup.config.cached(layer).items():
            check_kv_format(setup.precision.cached_format(layer, name), name, heads, width)


def abstract_cache(setup: Setup, pages: int | Sequence[int], page_size: int, kv_scales: KvScales) -> Cache:
    """The cache with a `jax.ShapeDtypeStruct` for each array. `pages` may be given for each cache group."""
    specs: Any = cache_specs(setup)
    counts = pages if isinstance(pages, Sequence) else [pages] * len(specs.groups)
    check_cached_formats(setup)

    def blank(layer: int, name: str, heads: int, width: int) -> Pages:
        scale, transform = scaling(setup, kv_scales, layer, name)
        format = setup.precision.cached_format(layer, name)
        shape = counts[specs.group_of(layer)], heads, page_size, width
        made = abstract_pages(name, format, shape, scale, setup.attention_backend(page_size, layer))
        made = made.replace(transform=transform)
        sharding = NamedSharding(setup.mesh, specs.layers[layer][name])
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), made)

    layers = tuple(
        {name: blank(layer, name, *shape) for name, shape in setup.config.cached(layer).items()}
        for layer in range(setup.config.layers)
    )
    whole = NamedSharding(setup.mesh, PartitionSpec())
    stamps = tuple(jax.ShapeDtypeStruct((count, 3), jnp.uint32, sharding=whole) for count in counts)
    return Cache(layers, stamps, specs.groups)  # type: ignore[arg-type]


def allocate(abstract: Cache) -> Cache:
    """Stamps start at zero. Pages may start as anything, since no slot is read before it is written."""

    def allocated(pages: Pages) -> Pages:
        return jax.tree.map(lambda array: _maker(array, pages.backend.empty)(), pages)

    layers = tuple({name: allocated(pages) for name, pages in layer.items()} for layer in abstract.layers)
    return Cache(layers, tuple(_maker(stamps, jnp.zeros)() for stamps in abstract.stamps), abstract.groups)


@functools.cache
def _maker(array: jax.ShapeDtypeStruct, fill: Callable[..., Array]) -> Callable[[], Array]:
    sharding = array.sharding
    shard = functools.partial(fill, sharding.shard_shape(array.shape), array.dtype)
    return jax.jit(per_device(shard, sharding.mesh, (), sharding.spec), out_shardings=sharding)
