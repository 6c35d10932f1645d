"""How much of a trace's prompts a prefill replica would find in its pool, its host memory and a store."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mkd.base import validate
from mkd.base.arithmetic import round_up
from mkd.base.validate import format_bytes
from mkd.checkpoint import ModelName
from mkd.config import PAGE_SIZE, Precision, parse_precision
from mkd.memory import planner
from mkd.memory.gpus import GpuChoice, display_name, gpu_of
from mkd.memory.speed import PREFILL_CHUNK, Replica
from mkd.memory.trace import BLOCK_TOKENS, SnapshotHits, Traced, TraceHits, read_trace

_SIZES_IN_A_DECADE, _PRINTED_EVERY = 8, 4


def trace_hits(replica: Replica, requests: Sequence[Traced]) -> TraceHits:
    if not replica.slot_bytes:
        return TraceHits(requests)
    tokens = _tokens_a_snapshot(replica)
    return SnapshotHits(requests, tokens, interval=round_up(tokens, PREFILL_CHUNK))


def how_hits_are_counted(replica: Replica) -> list[str]:
    assumptions = [
        f"Requests come one at a time to a cache of whole blocks of {BLOCK_TOKENS} tokens, which starts "
        "empty and drops the least recently used."
    ]
    if replica.slot_bytes:
        assumptions += [
            f"A hit must end at a snapshot of recurrent state, of {format_bytes(replica.whole_slot_bytes)}. "
            f"Each tier keeps one for every {_tokens_a_snapshot(replica):,} tokens, and sizes include them.",
            "A prompt that has all of an earlier one's whole blocks is taken to go on from that one's end.",
        ]
    return assumptions


def _tokens_a_snapshot(replica: Replica) -> int:
    return planner.pool_of(replica, "prefill", replica.config.max_positions).sizes.snapshot_pages * PAGE_SIZE


def _cached_token_bytes(replica: Replica) -> int:
    """Of one copy of a token's KV, with its share of a snapshot."""
    return planner.whole_token_bytes(replica) + replica.whole_slot_bytes // _tokens_a_snapshot(replica)


class CacheSizes(NamedTuple):
    """In tokens."""

    pool: int  # of one replica, as is its host memory
    host: int
    store: int  # which all replicas share

    @classmethod
    def of(
        cls,
        replica: Replica,
        memory_fraction: float,
        host_kv_memory: int | str | None,
        kv_store_size: int | str | None,
    ) -> "CacheSizes":
        _, pages = planner.capacity(replica, "prefill", memory_fraction, replica.config.max_positions)
        host = validate.byte_size_or_zero("host_kv_memory", host_kv_memory or 0)
        store = validate.byte_size_or_zero("kv_store_size", kv_store_size or 0)
        token_bytes = _cached_token_bytes(replica)
        return cls(pages * PAGE_SIZE, host // token_bytes, store // token_bytes)

    def together(self, replicas: int) -> int:
        """A store holds copies of what the replicas have, so it adds only what it has beyond them."""
        return max(replicas * (self.pool + self.host), self.store)


@dataclass(frozen=True, repr=False)
class CachePlan(planner.PrintedPlan):
    """The fractions of a trace's prompt tokens that caches of several sizes would hit."""

    model: str
    device: str
    gpus: int
    requests: int
    kv_bytes_per_token: int  # one copy, in prefill's format, with its share of any snapshots of state
    # Tokens and hit rate, of the pool and then with each tier that is given.
    tiers: dict[str, tuple[int, float]]
    hit_rates: dict[int, float]  # by tokens. The largest cache drops nothing.
    assumptions: list[str]

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def _title(self) -> str:
        where = f"{self.model} on {self.gpus} x {display_name(self.device)}"
        return f"Prompt tokens that hit, in {self.requests:,} requests to {where}"

    def _figures(self) -> dict[str, str]:
        def size(tokens: int) -> str:
            return f"{tokens:,} tokens ({format_bytes(tokens * self.kv_bytes_per_token)})"

        *limited, largest = self.hit_rates
        return {
            **{name: f"{rate:.1%}, in {size(tokens)}" for name, (tokens, rate) in self.tiers.items()},
            **{size(tokens): f"{self.hit_rates[tokens]:.1%}" for tokens in limited[::_PRINTED_EVERY]},
            "no limit": f"{self.hit_rates[largest]:.1%}, in {size(largest)}",
        }


def plan_cache(
    model: Mapping[str, Any] | ModelName,
    trace: str | os.PathLike[str],
    *,
    device: GpuChoice = "h200",
    gpus: int = 1,
    prefill: Precision | str | None = None,
    host_kv_memory: int | str | None = None,
    kv_store_size: int | str | None = None,
    memory_fraction: float = planner.DEFAULT_MEMORY_FRACTION,
    revision: str | None = None,
    draft: ModelName | None = None,
) -> CachePlan:
    """For one prefill replica of `gpus` GPUs. `trace` is a file in Mooncake's format."""
    gpu, gpus = gpu_of(device), validate.integer("gpus", gpus, 1, 4096)
    memory_fraction = validate.number("memory_fraction", memory_fraction, 0.01, 1)
    subject, caveats = planner.read_outline(model, revision)
    drafter, _ = planner.read_drafter(model, revision, subject.config, draft)
    precision = parse_precision("prefill", prefill or subject.precisions[0])
    replica = planner.with_drafter(Replica(subject.config, precision, gpu, gpus), drafter)
    sizes = CacheSizes.of(replica, memory_fraction, host_kv_memory, kv_store_size)
    hits = trace_hits(replica, read_trace(trace))

    tiers = {"the prefill pool": sizes.pool}
    if sizes.host:
        tiers["with host memory"] = sizes.pool + sizes.host
    if sizes.store:
        tiers["with the store"] = sizes.together(1)
    last = np.log10(hits.distinct_tokens)
    powers = np.arange(max(int(last) - 3, 3), last, 1 / _SIZES_IN_A_DECADE)
    curve = [*(int(float(f"{10**power:.1e}")) for power in powers), hits.distinct_tokens]
    return CachePlan(
        model=subject.name,
        device=gpu.name,
        gpus=gpus,
        requests=len(hits.prompt_tokens),
        kv_bytes_per_token=_cached_token_bytes(replica),
        tiers={name: (tokens, hits.rate(tokens)) for name, tokens in tiers.items()},
        hit_rates={tokens: hits.rate(tokens) for tokens in curve if tokens <= hits.distinct_tokens},
        assumptions=[*caveats, f"Prefill is {precision.as_text()}.", *how_hits_are_counted(replica)],
    )
