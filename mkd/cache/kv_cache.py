"""A pool's contents on its devices: pages for every layer, and a stamp for every page."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from mkd.backends.cases import abstract_pages
from mkd.cache.scales import KvScales, scaling
from mkd.errors import OptionError
from mkd.formats import Cached, KvFormat, Pages
from mkd.formats.conformance import check_kv_format
from mkd.phase.groups import CacheGroup, copy_name, formats_held, is_attended, split_name
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import KV_AXIS, REPEAT_AXIS, Split, follows_tokens, partition, per_device

PAGES_SPEC = partition(Split(1, "kv"))


class Cache(struct.PyTreeNode):
    """Donate this to a step and rebind it: the step then updates it in place."""

    layers: tuple[dict[str, Pages], ...]  # named as in `ModelConfig.cached`, or by `copy_name`
    stamps: tuple[Array, ...]  # for each cache group, uint32 [pages, 3]: generation, digest, length
    groups: tuple[CacheGroup, ...] = struct.field(pytree_node=False)

    def __repr__(self) -> str:
        kinds = Counter(f"{key}: {pages!r}" for layer in self.layers for key, pages in layer.items())
        return "\n  ".join(["Cache", *(f"{kind} in {count} layers" for kind, count in kinds.items())])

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

    def group_of(self, layer: int, key: str) -> int:
        copy, _ = split_name(key)
        return next(
            at for at, group in enumerate(self.groups) if layer in group.layers and group.copy == copy
        )

    def only(self, index: int) -> "Cache":
        """One cache group, as a cache by itself."""
        group = self.groups[index]
        layers = tuple(
            {key: pages for key, pages in self.layers[layer].items() if split_name(key)[0] == group.copy}
            for layer in group.layers
        )
        return Cache(layers, (self.stamps[index],), (group._replace(layers=tuple(range(len(layers)))),))

    def with_group(self, index: int, changed: "Cache") -> "Cache":
        """The reverse of `only`."""
        changes = dict(zip(self.groups[index].layers, changed.layers, strict=True))
        layers = tuple(cached | changes.get(layer, {}) for layer, cached in enumerate(self.layers))
        stamps = (*self.stamps[:index], *changed.stamps, *self.stamps[index + 1 :])
        return Cache(layers, stamps, self.groups)


def cache_specs(setup: Setup) -> Cache:
    """The cache with a `PartitionSpec` for each kind of pages, and for the stamps."""

    def spec(name: str) -> PartitionSpec:
        is_split = setup.token_ways > 1 and follows_tokens(name)
        return PartitionSpec(REPEAT_AXIS, KV_AXIS) if is_split else PAGES_SPEC

    layers = tuple({key: spec(key) for key in layer_formats(setup, n)} for n in range(setup.config.layers))
    return Cache(layers, PartitionSpec(), setup.cache_groups)  # type: ignore[arg-type]


def layer_formats(setup: Setup, layer: int) -> dict[str, KvFormat]:
    """Of all a layer's pages, by their keys in a `Cache`."""
    return {
        copy_name(group.copy, name): format
        for group in setup.cache_groups
        if layer in group.layers
        for name, format in formats_held(setup.config, setup.precision, layer, group.copy).items()
    }


def check_cached_formats(setup: Setup) -> None:
    for layer in range(setup.config.layers):
        for name, (heads, width) in setup.config.cached(layer).items():
            check_kv_format(setup.precision.cached_format(layer, name), name, heads, width)
        _check_policy(setup, layer)


def _check_policy(setup: Setup, layer: int) -> None:
    formats = formats_held(setup.config, setup.precision, layer, "")
    policies = {format.cache_policy for name, format in formats.items() if is_attended(name)}
    if not (policy := next(filter(None, policies), None)):
        return
    if len(policies) > 1:
        raise OptionError(f"{policy} reads keys and values together, so layer {layer}'s must both have it")
    if setup.precision.kv_recent:
        raise OptionError(f"kv_recent does not go with {policy}, which can itself leave recent tokens wide")
    if setup.token_ways > 1:
        raise OptionError(f"{policy} reads a whole sequence, so its cache cannot be split by tokens")
    jax.eval_shape(policy.read, policy_example(setup, layer))


def policy_example(setup: Setup, layer: int) -> Cached:
    """What the layer's policy is given on one device, without data."""
    name, (heads, width) = next(iter(setup.config.cached(layer).items()))
    policy = setup.precision.cached_format(layer, name).cache_policy
    query_heads = setup.config.heads // setup.mesh.size
    return policy.example(heads // setup.mesh.shape[KV_AXIS], width, query_heads, has_values=name == "keys")


def abstract_cache(setup: Setup, pages: int | Sequence[int], page_size: int, kv_scales: KvScales) -> Cache:
    """The cache with a `jax.ShapeDtypeStruct` for each array. `pages` may be given for each cache group."""
    specs: Any = cache_specs(setup)
    counts = pages if isinstance(pages, Sequence) else [pages] * len(specs.groups)
    check_cached_formats(setup)

    def blank(layer: int, key: str, format: KvFormat) -> Pages:
        copy, name = split_name(key)
        scale, transform = scaling(setup, kv_scales, layer, key)
        heads, width = setup.config.cached(layer)[name]
        shape = counts[specs.group_of(layer, key)], heads, page_size, width
        backend = setup.attention_backend(page_size, layer, is_wide=bool(copy))
        made = abstract_pages(name, format, shape, scale, backend).replace(transform=transform)
        sharding = NamedSharding(setup.mesh, specs.layers[layer][key])
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), made)

    layers = tuple(
        {key: blank(layer, key, format) for key, format in layer_formats(setup, layer).items()}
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
