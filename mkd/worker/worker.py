"""One phase on its devices: its weights, its cache, and the calls that change that cache."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from mkd.backends.native.arena import Packed
from mkd.base import compilation_cache
from mkd.base.interning import interned
from mkd.cache.handoff import Handoff
from mkd.cache.kv_cache import PAGES_SPEC, Cache
from mkd.cache.receipt import Receipt
from mkd.cache.table import FAULT_KINDS, NON_FINITE, NONE, RANGE, RECEIPT, PageTable, RowFaults
from mkd.errors import Fault, Stamp
from mkd.model.weights import Weights
from mkd.scheduler.allocator import Lease
from mkd.scheduler.plans import Outcomes, Pending, Prediction, Row, Sizes
from mkd.steps import StepOutput, new_cache
from mkd.worker import batch, compiled
from mkd.worker.compiled import FlatCache
from mkd.worker.meter import Meter

_SHORTEST_CHUNK = 16


class Worker:
    def __init__(
        self, weights: Weights, packed: Weights | Packed, sizes: Sizes, integrity: str, meter: Meter
    ) -> None:
        """`packed` is `weights` as the step takes them."""
        self.weights, self.packed = weights, packed
        self._setup, self._sizes, self._integrity, self._meter = weights.setup, sizes, integrity, meter
        if self._setup.phase == "prefill":
            self._pages = sizes.prefill_pages
            self._heights, self._chunks = [1], batch.buckets(_SHORTEST_CHUNK, sizes.prefill_chunk)
        else:
            self._pages = sizes.decode_pages
            self._heights, self._chunks = batch.buckets(1, sizes.max_batch), [1]
        self._kinds_launched: set[tuple[int, int, bool]] = set()
        empty = new_cache(weights, self._pages, sizes.page_size)
        self._structure = interned(jax.tree.structure(empty.layers))
        self._cache: FlatCache | None = FlatCache.of(empty)

    @property
    def cache(self) -> Cache:
        return self._flat_cache().unflatten(self._structure)

    @cache.setter
    def cache(self, cache: Cache) -> None:
        self._cache = FlatCache.of(cache)

    def reset(self) -> None:
        """Drop the cache, which may have been donated and lost. The next use makes another."""
        self._cache = None

    def warm_up(self) -> None:
        """Run each shape once on nothing but padding, which changes no page."""
        for height in self._heights:
            for chunk in self._chunks:
                output = self.run(self._table([], height), batch.tokens([], height, chunk))
                self._choose_again(output, [])

    def launch(self, rows: Sequence[Row]) -> Pending:
        height = batch.bucket_for(len(rows), self._heights)
        chunk = batch.bucket_for(max(len(row.tokens) for row in rows), self._chunks)
        is_greedy = not any(row.draw or row.forced >= 0 for row in rows)
        # Opening the compilation cache is too slow for every step, and only a new kind of call needs it.
        kind = height, chunk, is_greedy
        with contextlib.nullcontext() if kind in self._kinds_launched else compilation_cache.on_disk():
            output = self.run(self._table(rows, height), batch.tokens(rows, height, chunk))
            greedy = output.tokens, output.logprobs, output.receipts
            choices = greedy if is_greedy else self._choose_again(output, rows)
        self._kinds_launched.add(kind)
        return functools.partial(self._outcomes, rows, output, choices)

    def run(self, table: PageTable, tokens: np.ndarray) -> StepOutput:
        """One greedy step over `tokens` [rows, chunk]."""
        step = compiled.step(self._setup.phase, self._setup.mesh)
        return self._change_cache(step, weights=self.packed, table=table, tokens=tokens)

    def export_pages(
        self, source: Row | None, entries: range, destination: Weights
    ) -> tuple[Handoff, RowFaults, jax.Array]:
        """Those entries of the row, in the KV format of `destination`. With no row, padding."""
        export = compiled.exporter(destination.setup, self._sizes.page_size, destination.kv_scales)
        table = self._table([source] if source else [], 1)
        return export(self.cache, table, np.array(entries, np.int32), integrity=self._integrity)

    def import_pages(self, handoff: Handoff, leases: Sequence[Lease]) -> RowFaults:
        mesh, size = self._setup.mesh, len(handoff.lengths)
        whole = NamedSharding(mesh, PartitionSpec())
        arrived = jax.device_put(handoff, Handoff(NamedSharding(mesh, PAGES_SPEC), whole, whole))  # type: ignore[arg-type]
        pages = batch.padded([lease.page for lease in leases], size, np.int32)
        generations = batch.padded([lease.generation for lease in leases], size, np.uint32)
        return self._change_cache(
            compiled.importer(mesh), handoff=arrived, pages=pages, generations=generations
        )

    def _flat_cache(self) -> FlatCache:
        if self._cache is None:
            self._cache = FlatCache.of(new_cache(self.weights, self._pages, self._sizes.page_size))
        return self._cache

    def _change_cache(self, function: Callable[..., Any], **others: Any) -> Any:
        self._cache, result = function(self._flat_cache(), self._structure, self._integrity, others)
        return result

    def _table(self, rows: Sequence[Row], height: int) -> PageTable:
        if self._integrity != "off":
            self._meter.pages_checked += sum(
                self._sizes.pages_for(row.start + len(row.tokens)) for row in rows
            )
        return batch.page_table(rows, height, self._sizes.table_width)

    def _choose_again(
        self, output: StepOutput, rows: Sequence[Row]
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        choose = compiled.chooser(self._setup.backend, self._setup.mesh)
        return choose(output.logits, output.receipts, batch.sampler(rows, len(output.tokens)))

    def _outcomes(self, rows: Sequence[Row], output: StepOutput, choices: Sequence[jax.Array]) -> Outcomes:
        is_faulted = (np.asarray(output.tokens) < 0).tolist()
        tokens, logprobs, receipts = (np.asarray(array).tolist() for array in choices)
        self._meter.saturated_values += int(np.asarray(output.saturated))
        outcomes: list[Prediction | Fault] = []
        for index, row in enumerate(rows):
            if is_faulted[index]:
                fault = read_fault(output.faults, index, row.request_id, self._setup.phase)
                # With no fault of its own, the device took the row for padding.
                outcomes.append(fault or Fault(row.request_id, FAULT_KINDS[RECEIPT], self._setup.phase))
            else:
                logits = np.asarray(output.logits)[index] if row.wants_logits else None
                outcomes.append(Prediction(tokens[index], logprobs[index], Receipt(*receipts[index]), logits))
        return outcomes


def read_fault(faults: RowFaults, index: int, request_id: int, stage: str) -> Fault | None:
    code = int(np.asarray(faults.codes)[index])
    if code == NONE:
        return None
    if code == NON_FINITE:
        return Fault(request_id, FAULT_KINDS[code], stage)
    page, expected, found = (
        np.asarray(field)[index].tolist() for field in (faults.pages, faults.expected, faults.found)
    )
    return Fault(
        request_id, FAULT_KINDS[code], stage, page, Stamp(*expected), None if code == RANGE else Stamp(*found)
    )
