"""One phase on its devices: its weights, its cache, and the calls that change that cache."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mkd.backends.deferred import Packed
from mkd.base import cache_folder
from mkd.base.arithmetic import bucket_for
from mkd.base.interning import interned
from mkd.cache.groups import CacheGroup
from mkd.cache.handoff import Handoff
from mkd.cache.kv_cache import PAGES_SPEC, Cache
from mkd.cache.payload import Exported, Part
from mkd.cache.table import RowFaults
from mkd.model.weights import Weights
from mkd.phase.sharding import place
from mkd.scheduler.allocator import Lease
from mkd.scheduler.sizes import LARGEST_BATCH, Sizes
from mkd.scheduler.work import Outcomes, Prediction, Row, padded, page_table
from mkd.steps import new_cache
from mkd.worker import compiled, layout
from mkd.worker.compiled import FlatCache
from mkd.worker.meter import Meter


class Worker:
    """It pads each step to one of a few shapes, so that compilation is bounded."""

    def __init__(
        self, weights: Weights, packed: Weights | Packed, sizes: Sizes, integrity: str, meter: Meter
    ) -> None:
        """`packed` is `weights` as the step takes them. With no pages, nothing is allocated."""
        self.weights, self.packed = weights, packed
        self._setup, self._sizes, self._integrity, self._meter = weights.setup, sizes, integrity, meter
        self._pages = sizes.group_pages(self._setup.phase)
        self._heights = sizes.decode_heights
        # Random draws nearly double a tiny step's compilation, so they are left out until first needed.
        self._draws = False
        self._kinds_launched: set[tuple[int, int, bool]] = set()
        # Of one length in every engine, so that those that differ in `max_batch` share their compilations.
        self._last_tokens = place(np.zeros(LARGEST_BATCH, np.int32), self._setup.mesh, PartitionSpec())
        self._cache: FlatCache | None = None
        self._structure: Any = None  # of the cache
        self._specs: compiled.Specs = ()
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

    def reset(self) -> None:
        """Drop the cache, which may have been donated and lost. The next use makes another."""
        self._cache = None

    def undo_last_step(self) -> None:
        """With the old stamps, the slots that it wrote count as unwritten, and it can be run again."""
        self._cache = self._flat_cache()._replace(stamps=self.stamps_before_last_step)

    def warm_up(self) -> None:
        """Run each shape once on nothing but padding, which changes no page."""
        self._draws = True
        for shape in self._sizes.step_shapes(self._setup.phase):
            self._run([], *shape)

    def launch(self, rows: Sequence[Row]) -> tuple[jax.Array, Callable[[], Outcomes]]:
        """An array that is ready when the step is done, and a function that then reads its outcomes."""
        longest = max(len(row.tokens) for row in rows)
        if self._setup.phase == "prefill":
            width = bucket_for(longest, self._sizes.prefill_widths)
            height = 1 if len(rows) == 1 else self._sizes.prefill_rows(width)
        elif longest > 1:
            height, width = 1, self._sizes.decode_chunk
        else:
            height, width = bucket_for(len(rows), self._heights), 1
        self._draws = self._draws or any(row.draw for row in rows)
        # Opening the compilation cache is too slow for every step, and only a new kind of call needs it.
        kind, before = (height, width, self._draws), self.stamps
        with contextlib.nullcontext() if kind in self._kinds_launched else cache_folder.on_disk():
            results, logits, chosen = self._run(rows, height, width)
        if width == 1:  # a step of known tokens may come between one that chooses and the next
            self._last_tokens = chosen
        self._kinds_launched.add(kind)
        self.stamps_before_last_step = before
        results.copy_to_host_async()
        return results, functools.partial(self._outcomes, rows, results, logits)

    def export_pages(self, source: Row | None, part: Part, destination: Weights) -> Exported:
        """That part of the row, in the KV format of `destination`. With no row, padding."""
        export = compiled.exporter(
            destination.setup, self._sizes.page_size, destination.kv_scales, part.group
        )
        rows, cache = [source] if source else [], self.cache.only(part.group)
        self._count_checks(rows, cache.groups)
        table = page_table(rows, 1, len(self._pages), self._sizes.table_width).of_group(part.group)
        return export(cache, table, np.array(part.entries, np.int32), integrity=self._integrity)

    def import_pages(self, handoff: Handoff, group: int, leases: Sequence[Lease]) -> RowFaults:
        mesh, size = self._setup.mesh, len(handoff.lengths)
        whole = NamedSharding(mesh, PartitionSpec())
        arrived = jax.device_put(handoff, Handoff(NamedSharding(mesh, PAGES_SPEC), whole, whole))  # type: ignore[arg-type]
        pages = padded([lease.page for lease in leases], size, np.int32)
        generations = padded([lease.generation for lease in leases], size, np.uint32)
        importer = compiled.importer(mesh, self._specs, group)
        return self._change_cache(importer, handoff=arrived, pages=pages, generations=generations)

    def deserialise(self, payload: jax.Array, part: Part) -> Exported:
        """From one device."""
        deserialise, _ = compiled.deserialiser(
            self._setup, self._sizes.page_size, part.group, len(part.entries)
        )
        return deserialise(jax.device_put(payload, NamedSharding(self._setup.mesh, PartitionSpec())))

    def payload_shape(self, part: Part) -> jax.ShapeDtypeStruct:
        _, size = compiled.deserialiser(self._setup, self._sizes.page_size, part.group, len(part.entries))
        mesh = self._setup.mesh
        sharding = NamedSharding(Mesh(mesh.devices[:1, :1], mesh.axis_names), PartitionSpec())
        return jax.ShapeDtypeStruct((size,), np.uint8, sharding=sharding)

    def blank_payload(self, part: Part) -> jax.Array:
        shape = self.payload_shape(part)
        return jax.device_put(np.zeros(shape.shape, shape.dtype), shape.sharding)

    def _run(self, rows: Sequence[Row], height: int, width: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        self._count_checks(rows, self._sizes.cache_groups)
        inputs = layout.inputs_layout(self._setup.phase, len(self._pages), self._sizes.table_width, width)
        step = compiled.step(self._setup.phase, self._setup.mesh, self._specs, inputs, self._draws)
        words = layout.write_inputs(rows, height, inputs)
        return self._change_cache(step, weights=self.packed, words=words, previous=self._last_tokens)

    def _flat_cache(self) -> FlatCache:
        if self._cache is None:
            empty = new_cache(self.weights, self._pages, self._sizes.page_size)
            self._structure = interned(jax.tree.structure(empty))
            self._cache, self._specs = FlatCache.of(empty), compiled.specs_of(empty)
        return self._cache

    def _change_cache(self, function: Callable[..., Any], **others: Any) -> Any:
        self._cache, result = function(*self._flat_cache(), self._structure, self._integrity, others)
        return result

    def _count_checks(self, rows: Sequence[Row], groups: Sequence[CacheGroup]) -> None:
        if self._integrity != "off":
            sizes = self._sizes
            self._meter.pages_checked += sum(
                sizes.pages_for(row.start + len(row.tokens)) - group.first_entry(row.start, sizes.page_size)
                for row in rows
                for group in groups
            )

    def _outcomes(self, rows: Sequence[Row], results: jax.Array, logits: jax.Array) -> Outcomes:
        choices = logits.shape[1] if logits.ndim == 3 else 1
        outcomes, saturated = layout.read_results(np.asarray(results), choices, rows, self._setup.phase)
        self._meter.saturated_values += saturated
        for index, (row, outcome) in enumerate(zip(rows, outcomes, strict=True)):
            if row.wants_logits and isinstance(outcome, Prediction):
                by_choice = np.atleast_2d(np.asarray(logits)[index])
                outcomes[index] = outcome._replace(logits=by_choice[: len(outcome.tokens)])
        return outcomes
