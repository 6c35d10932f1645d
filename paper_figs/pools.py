"""How far prefill and decode keep out of each other's way in one process: python pools.py MODEL."""

import json
import sys
import time
from functools import partial

import jax
import numpy as np

import mkd
from mkd.bench import machine
from mkd.bench.workload import Load, measure, random_prompts, variant
from mkd.cache.receipt import Receipt
from mkd.scheduler.allocator import Lease
from mkd.scheduler.plans import HandoffPlan, Pending, Plan, Prediction, Row, Sizes
from mkd.scheduler.request import Request
from mkd.scheduler.scheduler import Scheduler
from mkd.scheduler.settings import Settings

REPEATS, FAKE_STEP_SECONDS, QUIET_TOKENS = 5, 0.005, 100


def medians(runs: list[dict]) -> dict:
    columns = {name: [run[name] for run in runs] for name in runs[0]}
    return {name: {"median": np.median(v), "min": min(v), "max": max(v)} for name, v in columns.items()}


def in_turns(runners: dict) -> dict:
    """The first round compiles, and is left out."""
    rounds = [{name: run(seed) for name, run in runners.items()} for seed in range(REPEATS + 1)][1:]
    return {name: medians([one[name] for one in rounds]) for name in runners}


def beside_a_long_prompt(llm: mkd.Engine, seed: int) -> dict:
    running = llm.submit([1, 2, 3], max_tokens=4000, ignore_eos=True)
    while len(running.token_ids) < QUIET_TOKENS:
        llm.step()
    long = llm.submit(random_prompts(llm, Load(1, 1024), seed)[0], max_tokens=1)
    llm.wait(long)
    llm.cancel(running)
    llm.step()
    gaps = np.diff(running.token_times)
    quiet, during = np.percentile(gaps[1 : QUIET_TOKENS - 1], 95), np.percentile(gaps[QUIET_TOKENS - 1 :], 95)
    return {
        "tokens": len(running.token_ids) - QUIET_TOKENS,
        "quiet_p95_s": quiet,
        "p95_s": during,
        "p95_over_quiet": during / quiet,
        "prefill_s": long.token_times[0],
    }


def short_prompts(llm: mkd.Engine, seed: int) -> dict:
    began = time.perf_counter()
    llm.generate(random_prompts(llm, Load(32, 32), seed), max_tokens=1, cache_salt=str(began))
    return {"seconds": time.perf_counter() - began}


class Clockwork:
    """A device on which every step takes the same time. It costs the host nothing, and computes nothing."""

    def __init__(self) -> None:
        self.free_at = self.busy_seconds = 0.0

    def launch(self, plan: Plan) -> Pending:
        if isinstance(plan, HandoffPlan):
            return Pending(list, lambda: True)
        self.free_at = done_at = max(self.free_at, time.perf_counter()) + FAKE_STEP_SECONDS
        self.busy_seconds += FAKE_STEP_SECONDS

        def wait() -> list[Prediction]:
            time.sleep(max(done_at - time.perf_counter(), 0))
            return [Prediction(1, 0.0, Receipt(0, 0, 0, 0, 0))] * len(plan.rows)

        return Pending(wait, lambda: time.perf_counter() >= done_at)

    def export(self, source: Row, first_entry: int) -> list:
        return []

    def reset(self) -> None:
        pass


def idle_share(requests: int, overlap: bool) -> dict:
    """Over whole requests of 32 tokens in and 400 out. Each receipt is worked out, and then let pass."""
    device, sizes = Clockwork(), Sizes(64, 1024, 1024, 8192, 64, 256, 64)
    modes = {"prefix_cache": True, "replay_faults": False, "check_receipts": False, "overlap": overlap}
    scheduler = Scheduler(device, sizes, **modes)
    for id in range(requests):
        scheduler.stages.add(Request(id, [id] * 32, Settings(400), 0))
    began = time.perf_counter()
    while scheduler.stages.live:
        for request in scheduler.step():
            request.ledger.receipt(request.computed, Lease(0, 0), 1, 0.0)
    return {"idle": 1 - device.busy_seconds / (time.perf_counter() - began)}


def main(name: str) -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    shared, apart = mkd.Engine.load(name), mkd.Engine.load(name, prefill_mesh=[1])
    engines = {"shared": shared, "budget": variant(shared, prefill_budget=32), "apart": apart}
    modes = {"plain": False, "overlapped": True}
    by_mode = {mode: variant(shared, overlap=overlap) for mode, overlap in modes.items()}
    batches = {"one at a time": variant(shared, max_batch=1), "batched": shared}
    result = {
        "model": name,
        "repeats": REPEATS,
        "long_prompt": in_turns({n: partial(beside_a_long_prompt, llm) for n, llm in engines.items()}),
        "short_prompts": in_turns({n: partial(short_prompts, llm) for n, llm in batches.items()}),
        "decode": {
            requests: in_turns(
                {n: partial(measure, llm, Load(requests, 32, 64)) for n, llm in by_mode.items()}
            )
            for requests in (1, 64)
        },
        "fake_device": {
            requests: {
                n: medians([idle_share(requests, on) for _ in range(REPEATS)]) for n, on in modes.items()
            }
            for requests in (1, 64)
        },
    }
    print(json.dumps(result | {"machine": machine.describe()}))


if __name__ == "__main__":
    main(sys.argv[1])
