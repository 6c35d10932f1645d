"""How many prefill and decode GPUs some traffic needs, by the estimate of `speed`."""

import bisect
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mkd.base import validate
from mkd.checkpoint import ModelName
from mkd.config import Phase, Precision, parse_precision
from mkd.errors import CapacityError, OptionError
from mkd.memory import planner
from mkd.memory.cache_plan import CacheSizes, how_hits_are_counted, trace_hits
from mkd.memory.gpus import GpuChoice, display_name, gpu_of
from mkd.memory.speed import Replica
from mkd.memory.trace import BLOCK_TOKENS, Traced, read_trace
from mkd.phase.sharding import KV_SHARDINGS, token_ways
from mkd.scheduler.sizes import LARGEST_BATCH

_SPARE_DEVIATIONS = 2  # of a Poisson count of requests, which a decode replica has room for beyond its mean
_LENGTHS_ESTIMATED = 24  # between which the time of a prompt is interpolated
_MOST_REPLICAS = 2**40
_ABOUT_EQUAL_REQUESTS = (
    "Requests arrive at random, have these lengths, share no prefix, and go to any replica alike."
)
_ABOUT_A_TRACE = (
    "Requests arrive at random, with the trace's lengths. Decode takes them all to be of the mean.",
    "Each goes to the prefill replica that has its prefix, so their caches act as one. A hit costs no time.",
)


@dataclass(frozen=True, repr=False)
class DeploymentPlan(planner.PrintedPlan):
    """The prefill and decode GPUs that some traffic needs. Every figure is an estimate."""

    model: str
    device: str
    gpus_per_replica: int
    prefill_gpus: int
    decode_gpus: int
    prefill_tokens_per_second: float  # of one replica while it is busy
    prefill_utilisation: float
    prefix_hit_rate: float  # of prompt tokens, with that many replicas' caches. It is 0 without a trace.
    first_token_seconds: float  # the mean, with the wait for a prefill replica
    requests_per_decode_replica: int  # the mean, rounded up
    token_seconds: float  # between a request's tokens, at that load
    decode_limit: str  # what keeps a replica from taking more: latency, memory or max_batch
    assumptions: list[str]

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def _title(self) -> str:
        return f"{self.model} on replicas of {self.gpus_per_replica} x {display_name(self.device)} (estimate)"

    def _figures(self) -> dict[str, str]:
        hits = f", and {self.prefix_hit_rate:.1%} of prompt tokens hit" if self.prefix_hit_rate else ""
        return {
            "prefill": f"{self.prefill_gpus:,} GPUs; a replica is busy {self.prefill_utilisation:.0%} of the "
            f"time, at {self.prefill_tokens_per_second:,.0f} tok/s{hits}",
            "decode": f"{self.decode_gpus:,} GPUs; a replica runs {self.requests_per_decode_replica:,} "
            f"requests, and {self.decode_limit} limits it",
            "first token": f"{self.first_token_seconds:.2f} s",
            "each token": f"{1000 * self.token_seconds:.1f} ms",
        }


def plan_deployment(
    model: Mapping[str, Any] | ModelName,
    *,
    requests_per_second: float | None = None,
    prompt_tokens: int | None = None,
    output_tokens: int | None = None,
    trace: str | os.PathLike[str] | None = None,
    host_kv_memory: int | str | None = None,
    kv_store_size: int | str | None = None,
    first_token_seconds: float = 2.0,
    token_seconds: float = 0.05,
    device: GpuChoice = "h200",
    gpus: int = 1,
    prefill: Precision | str | None = None,
    decode: Precision | str | None = None,
    kv_sharding: str = "heads",
    memory_fraction: float = planner.DEFAULT_MEMORY_FRACTION,
    prefill_tokens_per_second: float | None = None,
    revision: str | None = None,
    draft: ModelName | None = None,
) -> DeploymentPlan:
    """The fewest replicas of `gpus` GPUs that meet both latency targets, or a `CapacityError` that says why.

    A `trace` in Mooncake's format gives the lengths, the shared prefixes and the default rate. Its hits count
    each replica's pool and `host_kv_memory`, and a store of `kv_store_size`.
    `prefill_tokens_per_second`, measured on one replica, takes the place of its estimate.
    """
    if trace is not None and (prompt_tokens or output_tokens):
        raise OptionError("a trace gives the lengths, so it takes no prompt_tokens or output_tokens")
    if trace is None and (host_kv_memory or kv_store_size):
        raise OptionError("host_kv_memory and kv_store_size need a trace, which says what prompts share")
    requests = [] if trace is None else read_trace(trace)
    if requests and requests_per_second is None:
        if not (span := requests[-1].time - requests[0].time):
            raise OptionError("the trace's requests all come at once, so requests_per_second must be given")
        requests_per_second = (len(requests) - 1) / span
    rate = validate.number("requests_per_second", requests_per_second, 1e-6, 1e6)
    first_target = validate.number("first_token_seconds", first_token_seconds, 1e-6, 1e4)
    token_target = validate.number("token_seconds", token_seconds, 1e-6, 10)
    gpu = gpu_of(device)
    gpus = validate.integer("gpus", gpus, 1, 4096)
    memory_fraction = validate.number("memory_fraction", memory_fraction, 0.01, 1)
    subject, caveats = planner.read_outline(model, revision)
    config = subject.config
    loaded_prefill, loaded_decode = subject.precisions
    if not requests:
        prompt = validate.integer("prompt_tokens", prompt_tokens, 1, config.max_positions - 1)
        output = validate.integer("output_tokens", output_tokens, 1, config.max_positions - prompt)
        requests = [Traced(0, prompt, output, [])]
    longest = max(one.prompt_tokens + one.output_tokens for one in requests)
    if longest > config.max_positions:
        raise OptionError(
            f"the trace has a request of {longest:,} tokens, and the model {config.max_positions:,} positions"
        )
    ways = token_ways(config, gpus, validate.choice("kv_sharding", kv_sharding, KV_SHARDINGS))
    drafter, about_drafts = planner.read_drafter(model, revision, config, draft)
    prefiller = Replica(config, parse_precision("prefill", prefill or loaded_prefill), gpu, gpus)
    decoder = Replica(config, parse_precision("decode", decode or loaded_decode), gpu, gpus, ways)
    prefiller, decoder = (planner.with_drafter(one, drafter) for one in (prefiller, decoder))
    outputs, hits = [one.output_tokens for one in requests], trace_hits(prefiller, requests)
    # A request is in a decode step once for each token that it makes.
    prompt, output = round(np.average(hits.prompt_tokens, weights=outputs)), round(np.mean(outputs))

    _requests_that_fit("prefill", prefiller, memory_fraction, int(hits.prompt_tokens.max()))
    ends = BLOCK_TOKENS if trace else prompt, hits.prompt_tokens.max()
    lengths = np.unique([0, *np.geomspace(*ends, _LENGTHS_ESTIMATED).round()])
    if prefill_tokens_per_second is None:
        seconds = np.array([0, *(prefiller.prefill_seconds(int(length)) for length in lengths[1:])])
        source = "For GLM 5.2, prefill's estimate is three times the published speed."
    else:
        seconds = lengths / validate.number("prefill_tokens_per_second", prefill_tokens_per_second, 1, 1e9)
        source = "Prefill runs at the speed that you gave."
    caches = CacheSizes.of(prefiller, memory_fraction, host_kv_memory, kv_store_size)

    def prefill_queue(replicas: int) -> _Queue:
        cached = np.minimum(hits.by_request(caches.together(replicas)), hits.prompt_tokens - 1)
        service = np.interp(hits.prompt_tokens, lengths, seconds) - np.interp(cached, lengths, seconds)
        return _Queue(rate / replicas, service, hits.prompt_tokens - cached)

    prefillers = _prefill_replicas(prefill_queue, first_target)
    queue = prefill_queue(prefillers)

    _requests_that_fit("decode", decoder, memory_fraction, longest)
    fitting = _requests_that_fit("decode", decoder, memory_fraction, prompt + output)
    decoders, rows, step, limit = _decode_replicas(decoder, rate, prompt, output, token_target, fitting)
    return DeploymentPlan(
        model=subject.name,
        device=gpu.name,
        gpus_per_replica=gpus,
        prefill_gpus=prefillers * gpus,
        decode_gpus=decoders * gpus,
        prefill_tokens_per_second=float(queue.computed.sum() / queue.service.sum()),
        prefill_utilisation=queue.utilisation,
        prefix_hit_rate=hits.rate(caches.together(prefillers)),
        first_token_seconds=queue.seconds,
        requests_per_decode_replica=rows,
        token_seconds=step,
        decode_limit=limit,
        assumptions=[
            *caveats,
            f"Prefill is {prefiller.precision.as_text()} and decode is {decoder.precision.as_text()}.",
            *([*_ABOUT_A_TRACE, *how_hits_are_counted(prefiller)] if trace else [_ABOUT_EQUAL_REQUESTS]),
            *planner.window_assumptions(decoder, prompt + output),
            *planner.state_assumptions(decoder),
            "A prefill replica takes one prompt at a time. The handoff's time is left out.",
            f"A decode replica meets its target with {_SPARE_DEVIATIONS} standard deviations more requests.",
            *about_drafts,
            planner.HOW_SPEED_IS_ESTIMATED,
            source,
        ],
    )


def _requests_that_fit(phase: Phase, replica: Replica, memory_fraction: float, tokens: int) -> int:
    requests, _ = planner.capacity(replica, phase, memory_fraction, tokens)
    if requests:
        return requests
    raise CapacityError(
        f"the {phase} weights and one request of {tokens:,} tokens do not fit on {replica.gpus} x "
        f"{display_name(replica.gpu.name)}; give a replica more gpus, or a narrower precision"
    )


class _Queue(NamedTuple):
    """One prefill replica, as an M/G/1 queue."""

    rate: float
    service: np.ndarray  # seconds, for each kind of request
    computed: np.ndarray  # tokens, likewise

    @property
    def utilisation(self) -> float:
        return float(self.rate * self.service.mean())

    @property
    def seconds(self) -> float:
        """The mean to a first token, by the Pollaczek-Khinchine formula."""
        if self.utilisation >= 1:
            return math.inf
        wait = self.rate * np.square(self.service).mean() / (2 * (1 - self.utilisation))
        return float(self.service.mean() + wait)


def _prefill_replicas(queue_with: Callable[[int], _Queue], target: float) -> int:
    counts = range(1, _MOST_REPLICAS)
    if (best := queue_with(counts[-1])).seconds > target:
        raise CapacityError(
            f"one prompt takes about {best.service.mean():.2g} s on an idle replica, so none meets "
            f"{target:g} s to the first token; give a replica more gpus, or raise the target"
        )
    return counts[bisect.bisect_left(counts, True, key=lambda count: queue_with(count).seconds <= target)]


def _decode_replicas(
    replica: Replica, rate: float, prompt: int, output: int, target: float, fitting: int
) -> tuple[int, int, float, str]:
    """How many, with the mean rows and step time of each, and what limits the rows."""

    def step(rows: float) -> float:
        return replica.decode_step(math.ceil(rows), prompt + output // 2).seconds()

    room = min(fitting, LARGEST_BATCH)
    if not (most := bisect.bisect_right(range(1, room + 1), target, key=step)):
        raise CapacityError(
            f"a token takes about {1000 * step(1):.1f} ms even for one request, so no replica meets "
            f"{1000 * target:g} ms; raise the target"
        )
    # The mean at which `most` is _SPARE_DEVIATIONS standard deviations above it.
    mean = (math.sqrt(most + _SPARE_DEVIATIONS**2 / 4) - _SPARE_DEVIATIONS / 2) ** 2
    # By Little's law, a replica's rows are its arrival rate times the time that each request stays.
    replicas = math.ceil(rate * output * step(mean) / mean)
    batches = range(1, math.ceil(mean) + 1)
    rows = batches[bisect.bisect_left(batches, True, key=lambda n: n >= rate / replicas * output * step(n))]
    if most < room:
        return replicas, rows, step(rows), "latency"
    return replicas, rows, step(rows), "memory" if most == fitting else "max_batch"
