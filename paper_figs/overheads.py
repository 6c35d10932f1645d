"""What should stay small as things grow, on Granite: python overheads.py."""

import json
import tempfile
import time

import numpy as np
import psutil

import mkd
from mkd.bench import machine
from mkd.bench.workload import Load, fill, timed_step, variant
from mkd.checkpoint.files import DEFAULT_MODEL


def host_time(llm: mkd.Engine, requests: int) -> dict:
    """The calling thread sleeps while the step runs, so its CPU time is the host's work and dispatch."""
    llm = variant(llm)
    fill(llm, Load(requests, 8, 40), 0)
    samples = []
    for _ in range(40):
        before = time.thread_time()
        samples.append((timed_step(llm), time.thread_time() - before))
    step, host = np.median(samples, axis=0)
    return {"requests": requests, "step_s": step, "host_s": host}


def step_seconds(engines: dict[str, mkd.Engine]) -> dict:
    for llm in engines.values():
        fill(llm, Load(1, 128, 200), 0)
    seconds = np.median([[timed_step(llm) for llm in engines.values()] for _ in range(200)], axis=0)
    return dict(zip(engines, seconds, strict=True))


def scheduling_seconds(llm: mkd.Engine) -> dict:
    """A step less its time in the worker, with four requests running and the rest queued."""
    engines = {}
    for queued in (400, 4000):
        engine = variant(llm, pages=queued, max_batch=4, overlap=False)
        engines[f"{queued:,} submitted, and a pool of as many pages"] = engine
        for token in range(queued):
            engine.submit([token], max_tokens=200, ignore_eos=True)
        engine.step()
        assert (engine.stats().running, engine.sizes.decode_pages) == (4, queued)

    def in_workers(stats: mkd.Stats) -> float:
        return stats.prefill_seconds + stats.decode_seconds + stats.compile_seconds

    def scheduling(engine: mkd.Engine) -> float:
        before, seconds, after = engine.stats(), timed_step(engine), engine.stats()
        return seconds - (in_workers(after) - in_workers(before))

    seconds = np.median([list(map(scheduling, engines.values())) for _ in range(100)], axis=0)
    return dict(zip(engines, seconds, strict=True))


def prefill_growth(llm: mkd.Engine) -> dict:
    """Resident bytes gained as one prompt is prefilled, by tokens done."""
    request = llm.submit(np.random.default_rng(0).integers(40_000, size=16384), max_tokens=1)
    llm.step()
    start, growth = psutil.Process().memory_info().rss, {}
    while not request.finish_reason:
        llm.step()
        growth[llm.stats().prompt_tokens] = psutil.Process().memory_info().rss - start
    return {tokens: growth[tokens] for tokens in (4096, 8192, 16384)}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        mkd.quantize(DEFAULT_MODEL, folder)
        llm = mkd.Engine.load(folder)
        result: dict = {"host": [host_time(llm, requests) for requests in (1, 64)]}
        result["scheduling_s"] = scheduling_seconds(llm)
        large = mkd.Engine.load(folder, kv_memory="8GiB", max_context=131072, overlap=False)
        small = mkd.Engine.load(folder, kv_memory="64MiB", max_context=1024, overlap=False)
        result["step_s"] = step_seconds(
            {"A 64 MiB pool, `max_context` 1,024": small, "An 8 GiB pool, `max_context` 131,072": large}
        )
        del small, llm
        result["prefill_growth_bytes"] = prefill_growth(variant(large))
    print(json.dumps(result | {"machine": machine.describe()}))


if __name__ == "__main__":
    main()
