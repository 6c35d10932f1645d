"""A pool's contents on its devices: pages or slots of state for every layer, and a stamp for each."""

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
from mkd.formats import Cached, CachePolicy, KvFormat, Pages
from mkd.formats.conformance import check_kv_format
from mkd.phase.groups import CacheGroup, copy_name, formats_held, is_attended, split_name
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import KV_AXIS, REPEAT_AXIS, Split, follows_tokens, partition, per_device


def spec_by_head(group: CacheGroup) -> PartitionSpec:
    """Of a group's arrays, unless they are split by tokens. No head of recurrent state is repeated."""
    return partition(Split(1, "all" if group.is_recurrent else "kv"))


class Cache(struct.PyTreeNode):
    """Donate this to a step and rebind it: the step then updates it in place."""

    layers: tuple[dict[str, Pages], ...]  # named as in `LayerConfig.cached` and `.state`, or by `copy_name`
    stamps: tuple[Array, ...]  # for each cache group, uint32 [pages, 3]: generation, digest, length
    groups: tuple[CacheGroup, ...] = struct.field(pytree_node=False)
    page_size: int = struct.field(pytree_node=False)

    def __repr__(self) -> str:
        kinds = Counter(f"{key}: {pages!r}" for layer in self.layers for key, pages in layer.items())
        return "\n  ".join(["Cache", *(f"{kind} in {count} layers" for kind, count in kinds.items())])

    @property
    def token_ways(self) -> int:
        """Among how many devices the pages are divided."""
        first = self.layers[self.groups[0].layers[0]]
        placed = [array for array in jax.tree.leaves(first) if isinstance(array, Array)]
        return max((len(array) // array.sharding.shard_shape(array.shape)[0] for array in placed), default=1)

    @property
    def nbytes(self) -> int:
        """Bytes of KV and state over all devices, counting what is repeated once."""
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
        renumbered = group._replace(layers=tuple(range(len(layers))))
        return Cache(layers, (self.stamps[index],), (renumbered,), self.page_size)

    def with_group(self, index: int, changed: "Cache") -> "Cache":
        """The reverse of `only`."""
        changes = dict(zip(self.groups[index].layers, changed.layers, strict=True))
        layers = tuple(cached | changes.get(layer, {}) for layer, cached in enumerate(self.layers))
        stamps = (*self.stamps[:index], *changed.stamps, *self.stamps[index + 1 :])
        return self.replace(layers=layers, stamps=stamps)

    def without_state(self) -> "Cache":
        """The groups of pages, for a model that has recurrent layers too."""
        recurrent = self.groups[-1].layers
        layers = tuple({} if layer in recurrent else cached for layer, cached in enumerate(self.layers))
        return Cache(layers, self.stamps[:-1], self.groups[:-1], self.page_size)

    def with_pages(self, changed: "Cache") -> "Cache":
        """The reverse of `without_state`."""
        layers = tuple(new or old for old, new in zip(self.layers, changed.layers, strict=True))
        return self.replace(layers=layers, stamps=(*changed.stamps, self.stamps[-1]))


def cache_specs(setup: Setup, page_size: int) -> Cache:
    """The cache with a `PartitionSpec` for each kind of pages, and for the stamps."""

    def spec(layer: int, name: str) -> PartitionSpec:
        group = next(group for group in setup.cache_groups if layer in group.layers)
        is_split = setup.token_ways > 1 and follows_tokens(name) and not group.is_recurrent
        return PartitionSpec(REPEAT_AXIS, KV_AXIS) if is_split else spec_by_head(group)

    layers = tuple({key: spec(n, key) for key in layer_formats(setup, n)} for n in range(setup.config.layers))
    return Cache(layers, PartitionSpec(), setup.cache_groups, page_size)  # type: ignore[arg-type]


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
        for name, (heads, _, width) in setup.config.layer_configs[layer].state.items():
            check_kv_format(setup.precision.state_format(layer, name), name, heads, width)
        if found := policy_of(setup, layer):
            _check_policy(setup, *found)


def policy_of(setup: Setup, layer: int) -> tuple[CachePolicy, Cached] | None:
    """If the layer has one, with what it is given on one device, without data."""
    formats = formats_held(setup.config, setup.precision, layer, "")
    policies = {format.cache_policy for name, format in formats.items() if is_attended(name)}
    if not (policy := next(filter(None, policies), None)):
        return None
    if len(policies) > 1:
        raise OptionError(f"{policy} reads keys and values together, so layer {layer}'s must both have it")
    heads, width = next(iter(setup.config.cached(layer).values()))
    heads, query_heads = heads // setup.mesh.shape[KV_AXIS], setup.config.heads // setup.mesh.size
    return policy, policy.example(heads, width, query_heads, has_values="values" in formats)


def _check_policy(setup: Setup, policy: CachePolicy, example: Cached) -> None:
    if setup.precision.kv_recent:
        raise OptionError(f"kv_recent does not go with {policy}, which can itself leave recent tokens wide")
    if setup.token_ways > 1:
        raise OptionError(f"{policy} reads a whole sequence, so its cache cannot be split by tokens")
    jax.eval_shape(policy.read, example)


def abstract_cache(setup: Setup, pages: int | Sequence[int], page_size: int, kv_scales: KvScales) -> Cache:
    """The cache with a `jax.ShapeDtypeStruct` for each array. `pages` may be given for each cache group."""
    specs: Any = cache_specs(setup, page_size)
    counts = pages if isinstance(pages, Sequence) else [pages] * len(specs.groups)
    check_cached_formats(setup)

    def blank(layer: int, key: str, format: KvFormat) -> Pages:
        (copy, name), count = split_name(key), counts[specs.group_of(layer, key)]
        if state := setup.config.layer_configs[layer].state:
            made = Pages(format.abstract((count, *state[name])), format, backend=setup.delta_backend(layer))
        else:
            scale, transform = scaling(setup, kv_scales, layer, key)
            heads, width = setup.config.cached(layer)[name]
            backend = setup.attention_backend(page_size, layer, is_wide=bool(copy))
            made = abstract_pages(name, format, (count, heads, page_size, width), scale, backend)
            made = made.replace(transform=transform)
        sharding = NamedSharding(setup.mesh, specs.layers[layer][key])
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), made)

    layers = tuple(
        {key: blank(layer, key, format) for key, format in layer_formats(setup, layer).items()}
        for layer in range(setup.config.layers)
    )
    whole = NamedSharding(setup.mesh, PartitionSpec())
    stamps = tuple(jax.ShapeDtypeStruct((count, 3), jnp.uint32, sharding=whole) for count in counts)
    return Cache(layers, stamps, specs.groups, page_size)  # type: ignore[arg-type]


def allocate(abstract: Cache) -> Cache:
    """Stamps start at zero. Pages may start as anything, since no slot is read before it is written."""

    def allocated(pages: Pages) -> Pages:
        return jax.tree.map(lambda array: _maker(array, pages.backend.empty)(), pages)

    layers = tuple({name: allocated(pages) for name, pages in layer.items()} for layer in abstract.layers)
    return abstract.replace(layers=layers, stamps=tuple(_maker(one, jnp.zeros)() for one in abstract.stamps))


@functools.cache
def _maker(array: jax.ShapeDtypeStruct, fill: Callable[..., Array]) -> Callable[[], Array]:
    sharding = array.sharding
    shard = functools.partial(fill, sharding.shard_shape(array.shape), array.dtype)
    return jax.jit(per_device(shard, sharding.mesh, (), sharding.spec), out_shardings=sharding)
