"""How far prefill and decode keep out of each other's way in one process: python pools.py MODEL."""

import json
import sys
import time
from functools import partial

import jax
import numpy as np

import mkd
from mkd.bench import machine
from mkd.bench.workload import Load, measure, medians_and_ranges, random_prompts, variant

REPEATS, QUIET_TOKENS = 5, 100


def in_turns(runners: dict) -> dict:
    """The first round compiles, and is left out."""
    rounds = [{name: run(seed) for name, run in runners.items()} for seed in range(REPEATS + 1)][1:]
    return {name: medians_and_ranges([one[name] for one in rounds]) for name in runners}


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
    }
    print(json.dumps(result | {"machine": machine.describe()}))


if __name__ == "__main__":
    main(sys.argv[1])
