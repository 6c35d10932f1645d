"""One model's pages in one phase, on its devices, and the calls that move them in and out."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mkd.base.interning import interned
from mkd.cache.handoff import Handoff
from mkd.cache.kv_cache import Cache, spec_by_head
from mkd.cache.payload import Exported, Part, abstract_export
from mkd.cache.table import RowFaults
from mkd.model.weights import Weights
from mkd.phase.groups import source_of
from mkd.phase.sharding import place
from mkd.scheduler.allocator import Lease
from mkd.scheduler.sizes import Sizes
from mkd.scheduler.work import Row, padded, page_table
from mkd.steps import new_cache
from mkd.worker import compiled
from mkd.worker.compiled import FlatCache


class DeviceCache:
    """It has some of an engine's cache groups, from `first_group` on: the model's, or its drafter's."""

    def __init__(self, weights: Weights, first_group: int, sizes: Sizes, integrity: str) -> None:
        """With no pages, nothing is allocated."""
        self.weights, self._sizes, self._integrity = weights, sizes, integrity
        self.groups = range(first_group, first_group + len(weights.setup.cache_groups))
        self.whole = NamedSharding(weights.setup.mesh, PartitionSpec())
        self.specs: compiled.Specs = ()
        self._pages = sizes.group_pages(weights.setup.phase)[first_group : self.groups.stop]
        self._cache: FlatCache | None = None
        self._structure: Any = None  # of the cache
        self._places: list[list[int]] = []  # of each group's arrays among the flat cache's
        self._handoffs: list[Any] = []  # the structure of each group's `Handoff`
        if any(self._pages):
            self._flat_cache()

    @property
    def cache(self) -> Cache:
        return self._flat_cache().unflatten(self._structure)

    @cache.setter
    def cache(self, cache: Cache) -> None:
        self._cache = FlatCache.of(cache)

    @property
    def stamps(self) -> tuple[jax.Array, ...]:
        return self._flat_cache().stamps

    @stamps.setter
    def stamps(self, stamps: tuple[jax.Array, ...]) -> None:
        self._cache = self._flat_cache()._replace(stamps=stamps)

    def reset(self) -> None:
        """Drop the cache, which may have been donated and lost. The next use makes another."""
        self._cache = None

    def change(self, function: Callable[..., Any], **others: Any) -> Any:
        """Call one of the functions in `compiled` that donate the cache."""
        self._cache, result = function(*self._flat_cache(), self._structure, self._integrity, others)
        return result

    def export_pages(self, source: Row | None, part: Part, destination: "DeviceCache") -> Exported:
        """That part of the row, for one of the groups of `destination`. With no row, padding."""
        sizes, weights, group = self._sizes, destination.weights, self.group_filling(part.group, destination)
        export = compiled.exporter(
            weights.setup, sizes.page_size, weights.kv_scales, destination.groups.index(part.group)
        )
        table = page_table([source] if source else [], 1, len(sizes.prefill_groups), sizes.table_width)
        cache, entries = self.cache.only(self.groups.index(group)), np.array(part.entries, np.int32)
        return export(cache, table.of_group(group), entries, integrity=self._integrity)

    def group_filling(self, group: int, destination: "DeviceCache") -> int:
        filled = destination.weights.setup.cache_groups[destination.groups.index(group)]
        return self.groups[source_of(filled, self.weights.setup.cache_groups)]

    def import_pages(self, handoff: Handoff, group: int, leases: Sequence[Lease]) -> RowFaults:
        mesh, size = self.weights.setup.mesh, len(handoff.lengths)
        by_head = NamedSharding(mesh, self._spec_by_head(group))
        arrived = jax.device_put(handoff, Handoff(by_head, self.whole, self.whole))  # type: ignore[arg-type]
        pages = padded([lease.page for lease in leases], size, np.int32)
        generations = padded([lease.generation for lease in leases], size, np.uint32)
        importer = compiled.importer(mesh, self.specs, self.groups.index(group))
        return self.change(importer, handoff=arrived, pages=pages, generations=generations)

    def deserialise(self, payload: jax.Array, part: Part) -> Exported:
        """From one device."""
        deserialise, _ = self._deserialiser(part)
        return deserialise(jax.device_put(payload, self.whole))

    def payload_shape(self, part: Part) -> jax.ShapeDtypeStruct:
        _, size = self._deserialiser(part)
        mesh = self.weights.setup.mesh
        sharding = NamedSharding(Mesh(mesh.devices[:1, :1], mesh.axis_names), PartitionSpec())
        return jax.ShapeDtypeStruct((size,), np.uint8, sharding=sharding)

    def blank_payload(self, part: Part) -> jax.Array:
        shape = self.payload_shape(part)
        return jax.device_put(np.zeros(shape.shape, shape.dtype), shape.sharding)

    def checksums(self, group: int, pages: np.ndarray) -> jax.Array:
        arrays, stamps, specs = self._of_group(group)
        return compiled.checksummer(self.weights.setup.mesh, specs)(arrays, stamps, pages)

    def copy_out(self, group: int, pages: np.ndarray) -> tuple[list[jax.Array], jax.Array]:
        """Each of the group's arrays at those pages, and their digests and lengths."""
        arrays, stamps, _ = self._of_group(group)
        return compiled.copier(self.weights.setup.mesh)(arrays, stamps, pages)

    def copy_in(
        self, group: int, arrays: Sequence[np.ndarray], stamps: np.ndarray, leases: Sequence[Lease]
    ) -> None:
        """The reverse. Whatever goes wrong will show in the pages' checksums."""
        mesh, leaves = self.weights.setup.mesh, [*arrays, *stamps.T]
        if mesh.is_multi_process:  # JAX would compare every process's copy, and raise if one were damaged
            specs = [self._spec_by_head(group)] * len(arrays) + [PartitionSpec()] * 2
            leaves = [place(leaf, mesh, spec) for leaf, spec in zip(leaves, specs, strict=True)]
        self.import_pages(self._handoffs[self.groups.index(group)].unflatten(leaves), group, leases)

    def page_shapes(self, group: int) -> list[jax.ShapeDtypeStruct]:
        """Of one page of each of the group's arrays."""
        return [jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for array in self._of_group(group)[0]]

    def _spec_by_head(self, group: int) -> PartitionSpec:
        return spec_by_head(self.weights.setup.cache_groups[self.groups.index(group)])

    def _of_group(self, group: int) -> tuple[tuple[jax.Array, ...], jax.Array, compiled.Specs]:
        flat, index = self._flat_cache(), self.groups.index(group)
        places = self._places[index]
        return (
            tuple(flat.pages[at] for at in places),
            flat.stamps[index],
            tuple(self.specs[at] for at in places),
        )

    def _deserialiser(self, part: Part) -> tuple[Callable[..., Any], int]:
        group = self.groups.index(part.group)
        return compiled.deserialiser(self.weights.setup, self._sizes.page_size, group, len(part.entries))

    def _flat_cache(self) -> FlatCache:
        if self._cache is None:
            empty = new_cache(self.weights, self._pages, self._sizes.page_size)
            self._structure = interned(jax.tree.structure(empty))
            numbered = self._structure.unflatten(range(self._structure.num_leaves))
            groups = range(len(self.groups))
            self._places = [jax.tree.leaves(numbered.only(index).layers) for index in groups]
            self._handoffs = [
                jax.tree.structure(abstract_export(empty.only(index), 1)[0]) for index in groups
            ]
            self._cache, self.specs = FlatCache.of(empty), compiled.specs_of(empty)
        return self._cache
