"""A pool's contents on its devices: pages for every layer, and a stamp for every page."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from mkd.backends.cases import abstract_pages
from mkd.cache.scales import KvScales, scaling
from mkd.formats import Pages
from mkd.formats.conformance import check_kv_format
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import KV_AXIS, REPEAT_AXIS, Split, follows_tokens, partition, per_device

PAGES_SPEC = partition(Split(1, "kv"))


class Cache(struct.PyTreeNode):
    """Donate this to a step and rebind it: the step then updates it in place."""

    layers: tuple[dict[str, Pages], ...]  # named as in `ModelConfig.cached`
    stamps: Array  # uint32 [pages, 3]: generation, digest, length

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


def cache_specs(setup: Setup) -> Cache:
    """The cache with a `PartitionSpec` for each kind of pages, and for the stamps."""

    def spec(name: str) -> PartitionSpec:
        is_split = setup.token_ways > 1 and follows_tokens(name)
        return PartitionSpec(REPEAT_AXIS, KV_AXIS) if is_split else PAGES_SPEC

    config = setup.config
    layers = tuple({name: spec(name) for name in config.cached(layer)} for layer in range(config.layers))
    return Cache(layers, PartitionSpec())  # type: ignore[arg-type]


def check_cached_formats(setup: Setup) -> None:
    for layer in range(setup.config.layers):
        for name, (heads, width) in setup.config.cached(layer).items():
            check_kv_format(setup.precision.cached_format(layer, name), name, heads, width)


def abstract_cache(setup: Setup, pages: int, page_size: int, kv_scales: KvScales) -> Cache:
    """The cache with a `jax.ShapeDtypeStruct` for each array."""
    specs: Any = cache_specs(setup)
    check_cached_formats(setup)

    def blank(layer: int, name: str, heads: int, width: int) -> Pages:
        scale, transform = scaling(setup, kv_scales, layer, name)
        format, backend = (
            setup.precision.cached_format(layer, name),
            setup.attention_backend(page_size, layer),
        )
        made = abstract_pages(name, format, (pages, heads, page_size, width), scale, backend)
        made = made.replace(transform=transform)
        sharding = NamedSharding(setup.mesh, specs.layers[layer][name])
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), made)

    layers = tuple(
        {name: blank(layer, name, *shape) for name, shape in setup.config.cached(layer).items()}
        for layer in range(setup.config.layers)
    )
    stamps = jax.ShapeDtypeStruct((pages, 3), jnp.uint32, sharding=NamedSharding(setup.mesh, PartitionSpec()))
    return Cache(layers, stamps)  # type: ignore[arg-type]


def allocate(abstract: Cache) -> Cache:
    """Stamps start at zero. Pages may start as anything, since no slot is read before it is written."""

    def allocated(pages: Pages) -> Pages:
        return jax.tree.map(lambda array: _maker(array, pages.backend.empty)(), pages)

    layers = tuple({name: allocated(pages) for name, pages in layer.items()} for layer in abstract.layers)
    return Cache(layers, _maker(abstract.stamps, jnp.zeros)())


@functools.cache
def _maker(array: jax.ShapeDtypeStruct, fill: Callable[..., Array]) -> Callable[[], Array]:
    sharding = array.sharding
    shard = functools.partial(fill, sharding.shard_shape(array.shape), array.dtype)
    return jax.jit(per_device(shard, sharding.mesh, (), sharding.spec), out_shardings=sharding)
