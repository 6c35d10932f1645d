"""The device side of the engine: both phases' weights and caches, and the calls that change them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from mkd.cache.handoff import Handoff
from mkd.cache.pool import PAGES_SPEC, abstract_cache, cache_maker
from mkd.cache.table import FAULT_KINDS, NON_FINITE, NONE, RANGE, PageTable, RowFaults
from mkd.config import Phase
from mkd.errors import Fault, Stamp
from mkd.model.weights import Weights
from mkd.runtime import batch, compiled
from mkd.runtime.holding import GENERATION, PAGE, Holding
from mkd.runtime.request import Request
from mkd.runtime.scheduler import Prediction, Sizes
from mkd.steps import StepOutput

_SHORTEST_CHUNK = 16
_HANDOFF_BUCKETS = (1, 4, 16)  # pages


@dataclass
class Measurements:
    pages_checked: int = 0
    saturated_values: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    decode_tokens: int = 0


class Worker:
    def __init__(self, prefill: Weights, decode: Weights, sizes: Sizes, integrity: str) -> None:
        self.weights: dict[Phase, Weights] = {"prefill": prefill, "decode": decode}
        self.sizes = sizes
        self.integrity = integrity
        self.measured = Measurements()
        self._chunks = batch.buckets(_SHORTEST_CHUNK, sizes.prefill_chunk)
        self._batches = batch.buckets(1, sizes.max_batch)
        self._export = compiled.exporter(decode.setup, sizes.page_size, decode.kv_scales)
        self._import = compiled.importer(decode.setup.mesh)
        self._new_cache = {
            phase: cache_maker(abstract_cache(weights.setup, pages, sizes.page_size, dict(weights.kv_scales)))
            for (phase, weights), pages in zip(self.weights.items(), (sizes.prefill_pages, sizes.decode_pages), strict=True)
        }
        self.restart()

    def restart(self) -> None:
        self.caches = {}  # the old pools go before the new ones come
        self.caches = {phase: make() for phase, make in self._new_cache.items()}

    def warm_up(self, largest_batch: int, longest_chunk: int) -> None:
        """Run each shape once on nothing but padding, which changes no page."""
        for chunk in batch.buckets(_SHORTEST_CHUNK, min(longest_chunk, self.sizes.prefill_chunk)):
            self.run("prefill", self._table([], 0, 1), np.zeros((1, chunk), np.int32), [])
        for rows in batch.buckets(1, min(largest_batch, self.sizes.max_batch)):
            self.run("decode", self._table([], 0, rows), np.zeros(rows, np.int32), [])
        for pages in _HANDOFF_BUCKETS:
            handoff, _ = self.export_pages(None, 0, pages)
            self.import_pages(handoff, [], [])
        jax.block_until_ready(self.caches)

    def prefill(self, request: Request, tokens: Sequence[int]) -> Prediction | Fault:
        began = time.perf_counter()
        chunk = batch.padded(tokens, batch.bucket_for(len(tokens), self._chunks))[None]
        output = self.run("prefill", self._table([request.holding], len(tokens), 1), chunk, [request])
        (outcome,) = self._outcomes(output, [request], "prefill")
        self.measured.prefill_seconds += time.perf_counter() - began
        return outcome

    def decode(self, requests: Sequence[Request]) -> list[Prediction | Fault]:
        began = time.perf_counter()
        rows = batch.bucket_for(len(requests), self._batches)
        table = self._table([request.holding for request in requests], 1, rows)
        output = self.run("decode", table, batch.padded([r.next_input for r in requests], rows), requests)
        outcomes = self._outcomes(output, requests, "decode")
        self.measured.decode_seconds += time.perf_counter() - began
        self.measured.decode_tokens += len(requests)
        return outcomes

    def hand_off(self, request: Request, destination: Holding, first_entry: int) -> Fault | None:
        end = -(-len(request.prompt_token_ids) // self.sizes.page_size)
        intercept, request.intercept_handoff = request.intercept_handoff, None
        for first in range(first_entry, end, _HANDOFF_BUCKETS[-1]):
            count = min(end - first, _HANDOFF_BUCKETS[-1])
            handoff, faults = self.export_pages(request.holding, first, batch.bucket_for(count, _HANDOFF_BUCKETS))
            if fault := _fault(faults, 0, request, "export"):
                return fault
            leases = destination.entries[:, first : first + count]
            if intercept and not intercept(destination.leases[first : first + count]):
                continue
            if fault := _fault(self.import_pages(handoff, leases[PAGE], leases[GENERATION]), 0, request, "import"):
                return fault
        return None

    def run(self, phase: Phase, table: PageTable, tokens: np.ndarray, requests: Sequence[Request]) -> StepOutput:
        weights = self.weights[phase]
        self.caches[phase], output = compiled.step(phase, weights.setup.mesh)(
            weights, self.caches[phase], table, tokens, batch.sampler(requests, len(tokens)), integrity=self.integrity
        )
        return output

    def export_pages(self, source: Holding | None, first: int, count: int) -> tuple[Handoff, RowFaults]:
        table = self._table([source] if source else [], 0, 1)
        entries = np.arange(first, first + count, dtype=np.int32)
        handoff, faults, saturated = self._export(self.caches["prefill"], table, entries, integrity=self.integrity)
        self.measured.saturated_values += int(saturated)
        return handoff, faults

    def import_pages(
        self, handoff: Handoff, pages: Sequence[int] | np.ndarray, generations: Sequence[int] | np.ndarray
    ) -> RowFaults:
        mesh, size = self.weights["decode"].setup.mesh, len(handoff.lengths)
        whole = NamedSharding(mesh, PartitionSpec())
        arrived = jax.device_put(handoff, Handoff(NamedSharding(mesh, PAGES_SPEC), whole, whole))  # type: ignore[arg-type]
        leases = batch.padded(pages, size), batch.padded(generations, size, np.uint32)
        self.caches["decode"], faults = self._import(self.caches["decode"], arrived, *leases, integrity=self.integrity)
        return faults

    def _table(self, holdings: Sequence[Holding | None], count: int, rows: int) -> PageTable:
        if self.integrity != "off":
            self.measured.pages_checked += sum(-(-(h.length + count) // h.page_size) for h in holdings if h)
        return batch.page_table(holdings, count, rows, self.sizes.table_width)

    def _outcomes(self, output: StepOutput, requests: Sequence[Request], stage: str) -> list[Prediction | Fault]:
        tokens, logprobs = np.asarray(output.tokens).tolist(), np.asarray(output.logprobs).tolist()
        self.measured.saturated_values += int(np.asarray(output.saturated))
        outcomes: list[Prediction | Fault] = []
        for row, request in enumerate(requests):
            if tokens[row] < 0:
                fault = _fault(output.faults, row, request, stage)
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
    page, expected, found = (np.asarray(field)[row].tolist() for field in (faults.pages, faults.expected, faults.found))
    if code == NON_FINITE:
        return Fault(request.id, FAULT_KINDS[code], stage)
    return Fault(request.id, FAULT_KINDS[code], stage, page, Stamp(*expected), None if code == RANGE else Stamp(*found))
