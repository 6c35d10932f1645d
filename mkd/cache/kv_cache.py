"""One phase's KV pool: pages for every layer, and a stamp for every page."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from mkd import backends
from mkd.formats.kv import Pages
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import Split, partition, per_device

PAGES_SPEC = partition(Split(1, "kv"))

KvScales = Mapping[str, float]  # by "<layer>.<pool name>"; 1 where absent


class Cache(struct.PyTreeNode):
    """Donate this to a step and rebind it: the step then updates it in place."""

    layers: tuple[dict[str, Pages], ...]  # named as in `ModelConfig.cached`
    stamps: Array  # uint32 [pages, 3]: generation, digest, length

    @property
    def page_size(self) -> int:
        return next(iter(self.layers[0].values())).page_size

    @property
    def nbytes(self) -> int:
        """Bytes of KV over all devices, counting a replicated pool once."""
        return sum(pages.data.nbytes for layer in self.layers for pages in layer.values())


def abstract_cache(setup: Setup, pages: int, page_size: int, kv_scales: KvScales) -> Cache:
    """The cache with a `jax.ShapeDtypeStruct` for each array."""
    kv, backend = setup.precision.kv, setup.attention_backend(page_size)

    def pool(layer: int, name: str, heads: int, width: int) -> Pages:
        dtype, transposed = backends.backend(backend).page_layout(name, kv)
        shape = (pages, heads, width, page_size) if transposed else (pages, heads, page_size, width)
        data = jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(setup.mesh, PAGES_SPEC))
        scale = kv_scales.get(f"{layer}.{name}", 1.0) if kv == "fp8" else 1.0
        return Pages(data, kv, scale, transposed, backend)  # type: ignore[arg-type]

    layers = tuple(
        {name: pool(layer, name, *shape) for name, shape in setup.config.cached(layer).items()}
        for layer in range(setup.config.layers)
    )
    stamps = jax.ShapeDtypeStruct((pages, 3), jnp.uint32, sharding=NamedSharding(setup.mesh, PartitionSpec()))
    return Cache(layers, stamps)  # type: ignore[arg-type]


def allocate(abstract: Cache) -> Cache:
    """Stamps start at zero. Pages may start as anything, since no slot is read before it is written."""
    layers = tuple(
        {
            name: pool.replace(data=_maker(pool.data, pool.backend == "native")())
            for name, pool in layer.items()
        }
        for layer in abstract.layers
    )
    return Cache(layers, _maker(abstract.stamps, False)())


@functools.cache
def _maker(array: jax.ShapeDtypeStruct, is_lazy: bool) -> Callable[[], Array]:
    sharding, fill = array.sharding, backends.native.empty if is_lazy else jnp.zeros
    share = functools.partial(fill, sharding.shard_shape(array.shape), array.dtype)
    return jax.jit(per_device(share, sharding.mesh, (), sharding.spec), out_shardings=sharding)
