"""The device side of the engine: both phases' weights and caches, and the calls that change them."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from mkd.backends.native.arena import Arena
from mkd.cache.handoff import Handoff
from mkd.cache.kv_cache import PAGES_SPEC, Cache
from mkd.cache.table import FAULT_KINDS, NON_FINITE, NONE, RANGE, PageTable, RowFaults
from mkd.config import Phase
from mkd.errors import Fault, Stamp
from mkd.model.weights import Weights
from mkd.scheduler.holding import GENERATION, PAGE, Holding
from mkd.scheduler.request import Request
from mkd.scheduler.scheduler import Prediction, Sizes
from mkd.steps import StepOutput, new_cache
from mkd.worker import batch, compiled

_SHORTEST_CHUNK = 16
_HANDOFF_BUCKETS = (1, 4, 16)  # pages


@dataclass
class Measurements:
    pages_checked: int = 0
    saturated_values: int = 0
    compile_seconds: float = 0.0
    decode_tokens: int = 0


class Worker:
    def __init__(self, prefill: Weights, decode: Weights, arena: Arena, sizes: Sizes, integrity: str) -> None:
        self.weights: dict[Phase, Weights] = {"prefill": prefill, "decode": decode}
        packed = arena.pack(decode, NamedSharding(decode.setup.mesh, PartitionSpec()))
        self._arguments = {"prefill": prefill, "decode": packed}
        self.sizes = sizes
        self.integrity = integrity
        self.measured = Measurements()
        self.seconds = {"prefill": 0.0, "decode": 0.0}  # in steps, without compiling
        self._chunks = batch.buckets(_SHORTEST_CHUNK, sizes.prefill_chunk)
        self._batches = batch.buckets(1, sizes.max_batch)
        self._export = compiled.exporter(decode.setup, sizes.page_size, decode.kv_scales)
        self._import = compiled.importer(decode.setup.mesh)
        self.restart()

    def restart(self) -> None:
        self.caches: dict[Phase, Cache] = {}  # the old pools go before the new ones come
        pages = {"prefill": self.sizes.prefill_pages, "decode": self.sizes.decode_pages}
        for phase, weights in self.weights.items():
            self.caches[phase] = new_cache(weights, pages[phase], self.sizes.page_size)

    def warm_up(self) -> None:
        """Run each shape once on nothing but padding, which changes no page."""
        shapes: list[tuple[Phase, tuple[int, ...]]] = [("prefill", (1, chunk)) for chunk in self._chunks]
        shapes += [("decode", (rows,)) for rows in self._batches]
        for phase, shape in shapes:
            table = self._table([], 0, shape[0])
            self._sample(phase, self.run(phase, table, np.zeros(shape, np.int32)), table, [])
        for pages in _HANDOFF_BUCKETS:
            handoff, _ = self.export_pages(None, 0, pages)
            self.import_pages(handoff, [], [])
        jax.block_until_ready(self.caches)

    def prefill(self, request: Request, tokens: Sequence[int]) -> Prediction | Fault:
        chunk = batch.padded(tokens, batch.bucket_for(len(tokens), self._chunks))[None]
        with self._timing("prefill"):
            return self._predict("prefill", [request], len(tokens), chunk)[0]

    def decode(self, requests: Sequence[Request]) -> list[Prediction | Fault]:
        self.measured.decode_tokens += len(requests)
        rows = batch.bucket_for(len(requests), self._batches)
        with self._timing("decode"):
            return self._predict("decode", requests, 1, batch.padded([r.next_input for r in requests], rows))

    def hand_off(self, request: Request, destination: Holding, first_entry: int) -> Fault | None:
        with self._timing("prefill"):
            return self._transfer(request, destination, first_entry)

    def _transfer(self, request: Request, destination: Holding, first_entry: int) -> Fault | None:
        end = -(-len(request.prompt_token_ids) // self.sizes.page_size)
        intercept, request.intercept_handoff = request.intercept_handoff, None
        for first in range(first_entry, end, _HANDOFF_BUCKETS[-1]):
            count = min(end - first, _HANDOFF_BUCKETS[-1])
            handoff, faults = self.export_pages(
                request.holding, first, batch.bucket_for(count, _HANDOFF_BUCKETS)
            )
            if fault := _fault(faults, 0, request, "export"):
                return fault
            leases = destination.entries[:, first : first + count]
            if intercept and not intercept(destination.leases[first : first + count]):
                continue
            if fault := _fault(
                self.import_pages(handoff, leases[PAGE], leases[GENERATION]), 0, request, "import"
            ):
                return fault
        return None

    def run(self, phase: Phase, table: PageTable, tokens: np.ndarray) -> StepOutput:
        step = compiled.step(phase, self.weights[phase].setup.mesh)
        self.caches[phase], output = self._call(
            step, self._arguments[phase], self.caches[phase], table, tokens, integrity=self.integrity
        )
        return output

    def export_pages(self, source: Holding | None, first: int, count: int) -> tuple[Handoff, RowFaults]:
        table = self._table([source] if source else [], 0, 1)
        entries = np.arange(first, first + count, dtype=np.int32)
        handoff, faults, saturated = self._call(
            self._export, self.caches["prefill"], table, entries, integrity=self.integrity
        )
        self.measured.saturated_values += int(saturated)
        return handoff, faults

    def import_pages(
        self, handoff: Handoff, pages: Sequence[int] | np.ndarray, generations: Sequence[int] | np.ndarray
    ) -> RowFaults:
        mesh, size = self.weights["decode"].setup.mesh, len(handoff.lengths)
        whole = NamedSharding(mesh, PartitionSpec())
        arrived = jax.device_put(handoff, Handoff(NamedSharding(mesh, PAGES_SPEC), whole, whole))  # type: ignore[arg-type]
        leases = batch.padded(pages, size), batch.padded(generations, size, np.uint32)
        self.caches["decode"], faults = self._call(
            self._import, self.caches["decode"], arrived, *leases, integrity=self.integrity
        )
        return faults

    @contextlib.contextmanager
    def _timing(self, phase: Phase) -> Iterator[None]:
        began, compiling = time.perf_counter(), self.measured.compile_seconds
        yield
        self.seconds[phase] += time.perf_counter() - began - (self.measured.compile_seconds - compiling)

    def _call(self, function: Callable[..., Any], *arguments: Any, **static: Any) -> Any:
        began, compilations = time.perf_counter(), compiled.compilations()
        result = function(*arguments, **static)
        if compiled.compilations() > compilations:
            self.measured.compile_seconds += time.perf_counter() - began
        return result

    def _table(self, holdings: Sequence[Holding | None], count: int, rows: int) -> PageTable:
        if self.integrity != "off":
            self.measured.pages_checked += sum(-(-(h.length + count) // h.page_size) for h in holdings if h)
        return batch.page_table(holdings, count, rows, self.sizes.table_width)

    def _sample(
        self, phase: Phase, output: StepOutput, table: PageTable, requests: Sequence[Request]
    ) -> tuple[jax.Array, jax.Array]:
        setup, settings = self.weights[phase].setup, batch.sampler(requests, len(table.starts))
        return self._call(
            compiled.sampler(setup.backend, setup.mesh), output.logits, settings, table.starts + table.counts
        )

    def _predict(
        self, phase: Phase, requests: Sequence[Request], count: int, inputs: np.ndarray
    ) -> list[Prediction | Fault]:
        table = self._table([request.holding for request in requests], count, len(inputs))
        output = self.run(phase, table, inputs)
        chosen = output.tokens, output.logprobs
        if any(request.settings.temperature or request.next_forced >= 0 for request in requests):
            chosen = self._sample(phase, output, table, requests)
        is_faulted = (np.asarray(output.tokens) < 0).tolist()
        tokens, logprobs = (np.asarray(array).tolist() for array in chosen)
        self.measured.saturated_values += int(np.asarray(output.saturated))
        outcomes: list[Prediction | Fault] = []
        for row, request in enumerate(requests):
            if is_faulted[row]:
                fault = _fault(output.faults, row, request, phase)
                assert fault
                outcomes.append(fault)
            else:
                logits = np.asarray(output.logits)[row] if request.summarise_logits else None
                outcomes.append(Prediction(tokens[row], logprobs[row], logits))
        return outcomes


def _fault(faults: RowFaults, row: int, request: Request, stage: str) -> Fault | None:
    code = int(np.asarray(faults.codes)[row])
    if code == NONE:
        return None
    page, expected, found = (
        np.asarray(field)[row].tolist() for field in (faults.pages, faults.expected, faults.found)
    )
    if code == NON_FINITE:
        return Fault(request.id, FAULT_KINDS[code], stage)
    return Fault(
        request.id, FAULT_KINDS[code], stage, page, Stamp(*expected), None if code == RANGE else Stamp(*found)
    )
