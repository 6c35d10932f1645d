"""What the engine reports."""

from dataclasses import dataclass

import numpy as np

from mkd.base.display import html_fields
from mkd.scheduler.stages import Counts, Stages
from mkd.tiers.host import HostTier
from mkd.tiers.store import Store
from mkd.worker.workers import Workers

# One outlying channel in one layer of a large model is about three times this fraction of its KV.
_SATURATION_THAT_MATTERS = 1e-5
# Gaussian values lose this fraction when they are so small that most have fewer than FP8's three bits.
_UNDERFLOW_THAT_MATTERS = 0.02


@dataclass(frozen=True)
class Score:
    """How likely the model finds a continuation."""

    token_ids: list[int]  # the continuation's
    logprobs: list[float]  # one for each of them
    logits: np.ndarray | None  # float32 [tokens, vocab], on request


@dataclass(frozen=True)
class Stats:
    """The first five and `host_kv_bytes` describe the engine now, and the rest count from its start."""

    pages_in_use: int  # held by live requests, in both pools
    kv_tokens: int  # what the decode pool can hold, in the layers that keep the most
    waiting: int
    running: int
    kv_bytes: int  # of the decode pool, on each device
    prompt_tokens: int  # really prefilled: prefix hits are left out, and replays are counted
    generated_tokens: int
    prefix_hit_tokens: int  # in any tier
    preemptions: int
    faults: int
    pages_checked: int
    saturated_values: int  # KV values clipped to their format's range
    prefill_seconds: float  # with the handoff, and without compiling
    decode_seconds: float
    decode_tokens: int  # that stood in decode steps, replays included
    decode_steps: int
    drafted_tokens: int  # that decode steps checked
    accepted_tokens: int  # of those, the ones that became output
    compilations: int  # executables built, or fetched from the cache on disk
    compile_seconds: float
    failed_prefills: int  # attempts on a prefill process, whether or not another then succeeded
    underflowed_values: int  # of prompts' KV, which an FP8 decode cache holds as zero
    host_hit_tokens: int
    store_hit_tokens: int
    host_kv_bytes: int
    damaged_pages: int  # of the prefix cache, which failed their checksum and were dropped
    store_failures: int  # reads and writes that failed or were late
    unstored_pages: int  # that were made, and could not be written to the store
    idle_prefill_tokens: int  # of replies, which `prompt_tokens` leaves out

    def _repr_html_(self) -> str:
        return html_fields("Stats", {name: f"{round(value, 3):,}" for name, value in vars(self).items()})


def stats(
    stages: Stages,
    workers: Workers,
    host: HostTier | None,
    store: Store | None,
    kv_bytes: int,
    failed_prefills: int,
    will_restart: bool,
) -> Stats:
    """After an interrupt, the state is given as the restart will leave it."""
    sizes, meter = stages.sizes, workers.meter
    if will_restart:
        pages_in_use, running = 0, 0
        waiting = sum(not (one.request.finish_reason or one.request.is_idle) for one in stages.live.values())
    else:
        pages_in_use = stages.prefill_pool.in_use + stages.decode_pool.in_use
        waiting, running = len(stages.waiting), len(stages.running) - bool(stages.running_idle)
    return Stats(
        pages_in_use=pages_in_use,
        kv_tokens=sizes.decode_pages * sizes.page_size,
        waiting=waiting,
        running=running,
        kv_bytes=kv_bytes,
        **vars(stages.counts),
        pages_checked=meter.pages_checked,
        saturated_values=meter.saturated_values,
        prefill_seconds=meter.seconds["prefill"],
        decode_seconds=meter.seconds["decode"],
        compilations=meter.compilations,
        compile_seconds=meter.compile_seconds,
        failed_prefills=failed_prefills,
        underflowed_values=meter.underflowed_values,
        host_kv_bytes=host.nbytes if host else 0,
        store_failures=store.failures if store else 0,
        unstored_pages=store.unwritten_pages if store else 0,
    )


def range_warning(counts: Counts, workers: Workers) -> str | None:
    """If KV does not fit its format, at either end. Only a user's format or scales can cause that."""
    fraction = workers.meter.underflowed_values / max(workers.meter.values_watched_for_underflow, 1)
    if fraction > _UNDERFLOW_THAT_MATTERS:
        return (
            f"{fraction:.0%} of KV values underflowed to zero, being too small for the cache's scale; "
            "kv='bf16' avoids that"
        )
    if not (saturated := workers.meter.saturated_values):
        return None
    setups = workers.decode.weights.setup, workers.prefill.weights.setup
    config, tokens = setups[0].config, counts.prompt_tokens + counts.decode_tokens
    values = sum(heads * width for n in range(config.layers) for heads, width in config.cached(n).values())
    if saturated <= _SATURATION_THAT_MATTERS * tokens * values:
        return None
    formats = [format for setup in setups for format in config.cached_formats(setup.precision)]
    narrowest = min(formats, key=lambda format: format.largest)
    return f"{saturated} KV values were clipped to the {narrowest.name.upper()} range; kv='bf16' avoids that"
