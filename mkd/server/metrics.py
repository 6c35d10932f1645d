"""What `/metrics` shows."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from mkd.cache.table import FAULT_KINDS
from mkd.engine.reports import Stats

_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5)]
_GAUGES = {
    "pages_in_use": "Pages that live requests hold, in both pools.",
    "kv_tokens": "Tokens that the decode pool can hold.",
    "waiting": "Requests in the queue.",
    "running": "Requests in prefill or decode.",
    "host_kv_bytes": "Bytes of prompts' KV in host memory.",
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens prefilled.",
    "generated_tokens": "Tokens generated.",
    "decode_steps": "Decode steps, each for all the requests in it.",
    "drafted_tokens": "Drafts that decode steps checked.",
    "accepted_tokens": "Drafts that became output.",
    "prefix_hit_tokens": "Prompt tokens found in the prefix cache, in any tier.",
    "host_hit_tokens": "Of those, the ones from host memory.",
    "store_hit_tokens": "Of those, the ones from the store.",
    "damaged_pages": "Cached pages that failed their checksum, and were dropped.",
    "store_failures": "Reads and writes of the store that failed or were late.",
    "unstored_pages": "Pages that were made, and could not be written to the store.",
    "idle_prefill_tokens": "Tokens of replies prefilled while idle.",
    "preemptions": "Requests that gave up their pages, to be replayed.",
    "pages_checked": "Pages checked against their stamps.",
    "saturated_values": "KV values clipped to their format's range.",
    "underflowed_values": "KV values of prompts that an FP8 cache holds as zero.",
    "failed_prefills": "Attempts on a prefill process that failed.",
    "compilations": "Executables built or fetched.",
}


class Metrics:
    """A Prometheus registry of the engine's counts and the server's latencies."""

    def __init__(self, stats: Stats) -> None:
        self.stats = stats  # replaced by the engine's thread, so that a scrape never waits for a step
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.ended = Counter("mkd_requests", "Requests ended.", ["finish_reason"], registry=self.registry)
        self.faults = Counter("mkd_page_faults", "Failed page checks.", ["kind"], registry=self.registry)
        for kind in FAULT_KINDS[1:]:
            self.faults.labels(kind)
        self.first_token = self._latency("first_token", "From arrival to the first token.")
        self.between_tokens = self._latency("between_tokens", "From one token to the next.")
        self.whole_request = self._latency("request", "From arrival to the end.")

    def _latency(self, name: str, about: str) -> Histogram:
        return Histogram(f"mkd_{name}_seconds", about, buckets=_SECONDS, registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        stats = vars(self.stats)
        yield from (GaugeMetricFamily(f"mkd_{name}", about, stats[name]) for name, about in _GAUGES.items())
        for name, about in _COUNTERS.items():
            yield CounterMetricFamily(f"mkd_{name}", about, stats[name])
