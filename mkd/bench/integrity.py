"""What the page check catches at each level, and what it costs."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mkd import faults
from mkd.bench import machine
from mkd.bench.check_cost import check_seconds
from mkd.bench.workload import Load, Log, fill, pages_needed, random_prompts, timed_step, variant
from mkd.engine import Engine
from mkd.scheduler.request import Completion

LEVELS = ("off", "tags", "full")
_TOKENS_AFTER_FAULT = 6
_RESAMPLES = 2000


def integrity(llm: Engine, loads: Sequence[Load], trials: int, log: Log) -> dict[str, Any]:
    return {
        "engine": llm.describe(),
        "detection": detection(llm, trials, log),
        "cost": [cost(llm, load, log) for load in loads],
        "machine": machine.describe(),
    }


def detection(llm: Engine, trials: int, log: Log) -> dict[str, dict[str, dict[str, int]]]:
    """Counts of caught, harmless and silently wrong, by fault kind and level."""
    page_size = llm.sizes.page_size
    of_state = (*faults.STATE_KINDS, *faults.SNAPSHOT_KINDS) if llm.model.config.recurrent_layers else ()
    kinds = (*faults.KINDS, *faults.HANDOFF_KINDS, *of_state, *faults.UNDETECTED_KINDS)
    matrix: dict[str, dict[str, Any]] = {
        kind: {level: collections.Counter() for level in LEVELS} for kind in kinds
    }
    for level in LEVELS:
        log(f"injecting faults with integrity={level}")
        engine = variant(llm, pages=8, integrity=level, on_fault="abort", prefix_cache=False)
        # Only an engine with a prefix cache takes snapshots.
        caching = variant(engine, prefix_cache=True) if of_state else engine
        for trial in range(trials):
            prompt, other = random_prompts(llm, Load(2, page_size + 1 + trial % page_size), trial)
            clean = _run(engine, prompt, None)
            for kind in kinds:
                victim = caching if kind in faults.SNAPSHOT_KINDS else engine
                _run(victim, other, None, max_tokens=2)  # or the pages might still hold the right data
                out = _run(victim, prompt, kind)
                is_right = (out.token_ids, out.logprobs) == (
                    clean.token_ids[: len(out.token_ids)],
                    clean.logprobs[: len(out.logprobs)],
                )
                matrix[kind][level][
                    "silently wrong" if not is_right else "caught" if out.faults else "harmless"
                ] += 1
    return {kind: {level: dict(counts) for level, counts in row.items()} for kind, row in matrix.items()}


def _run(
    llm: Engine, prompt: list[int], kind: str | None, max_tokens: int = 2 + _TOKENS_AFTER_FAULT
) -> Completion:
    request = llm.submit(prompt, max_tokens=max_tokens, ignore_eos=True)
    while kind not in faults.HANDOFF_KINDS + faults.SNAPSHOT_KINDS and len(request.token_ids) < 2:
        llm.step()
    if kind:
        faults.inject(llm, request, kind)
    return llm.wait(request)


def cost(llm: Engine, load: Load, log: Log) -> dict[str, Any]:
    """Two engines decode the same requests, taking turns step by step in alternating order.

    They do not overlap their steps, or one would be timed while the other's ran.
    """
    log(f"timing the check at {load}")
    pages = max(pages_needed(llm, load), llm.sizes.decode_pages)
    engines = [variant(llm, pages=pages, integrity=level, overlap=False) for level in ("off", "full")]
    for engine in engines:
        fill(engine, load, seed=0)
    seconds = np.zeros((load.steps, 2))
    for step in range(load.steps):
        for which in (step % 2, 1 - step % 2):
            seconds[step, which] = timed_step(engines[which])
    device, host = check_seconds(engines[1].sizes, load.requests, load.context + load.steps // 2)
    step_seconds = float(np.median(seconds[:, 1]))
    return {
        **vars(load),
        "step_s": step_seconds,
        "check_device_s": device,
        "check_host_s": host,
        "check_share_of_step": (device + host) / step_seconds,
        "throughput_change": _paired_change(seconds, lambda samples: 1 / samples.mean(-2)),
        "p95_latency_change": _paired_change(seconds, lambda samples: np.percentile(samples, 95, axis=-2)),
    }


def _paired_change(seconds: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray]) -> dict[str, float]:
    """Full against off, with a 95% bootstrap interval over pairs of steps."""
    resampled = statistic(
        seconds[np.random.default_rng(0).integers(len(seconds), size=(_RESAMPLES, len(seconds)))]
    )
    low, high = np.percentile(resampled[:, 1] / resampled[:, 0] - 1, [2.5, 97.5])
    off, full = statistic(seconds)
    return {"estimate": float(full / off - 1), "low": float(low), "high": float(high)}
