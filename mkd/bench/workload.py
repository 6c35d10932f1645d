"""One measured run through the whole engine, and the summary of several."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from mkd.base.arithmetic import ceil_div, round_up
from mkd.engine import Engine
from mkd.engine.options import Options
from mkd.engine.sizing import pool_bytes
from mkd.errors import OptionError
from mkd.memory import byte_counts
from mkd.memory.pools import pages_held
from mkd.scheduler.request import Request

Log = Callable[[str], None]
_Work = TypeVar("_Work")


@dataclass(frozen=True)
class Load:
    """A batch to time: so many requests decoding at once."""

    requests: int
    context: int  # prompt tokens in each
    steps: int = 32  # timed decode steps

    def __str__(self) -> str:
        return f"{self.requests} x {self.context}"

    def new_tokens(self, prefill_chunk: int) -> int:
        """Enough that the first request is still running when the last has had its timed steps."""
        return self.steps + (self.requests - 1) * ceil_div(self.context, prefill_chunk) + 5


def variant(llm: Engine, *, kv: str | None = None, pages: int | None = None, **options: Any) -> Engine:
    """An engine on the same weights, with pools of its own. Other `options` are those of `from_model`."""
    model = llm.model.with_kv(decode=kv)
    options = llm.options | {"max_context": llm.max_context} | options
    if pages:
        pool = pool_bytes(model.decode_weights.setup, Options.parse(options))
        options["kv_memory"] = pool.of(round_up(pages, pool.ways))
    return Engine.from_model(model, **options)


def pages_needed(llm: Engine, load: Load) -> int:
    tokens = load.context + load.new_tokens(llm.sizes.prefill_chunk)
    return load.requests * pages_held(llm.sizes, "decode", tokens)


def random_prompts(llm: Engine, load: Load, seed: int) -> list[list[int]]:
    rng = np.random.default_rng(seed)
    return rng.integers(llm.model.config.vocab, size=(load.requests, load.context)).tolist()


def fill(llm: Engine, load: Load, seed: int) -> tuple[list[Request], list[float]]:
    """Submit distinct prompts, and step until all are decoding. Also returns each one's wait for a token."""
    sizes = llm.sizes
    if sizes.draft_tokens:
        raise OptionError("random prompts fall into loops, which drafts predict; time them with draft=None")
    if load.requests > sizes.max_batch or pages_needed(llm, load) > sizes.decode_pages:
        raise OptionError(f"{load} tokens cannot all decode at once; raise max_batch or kv_memory")
    new_tokens = load.new_tokens(sizes.prefill_chunk)
    salt = str(time.time_ns())  # no prefix hits
    prompts = random_prompts(llm, load, seed)
    began = time.perf_counter()
    requests = [llm.submit(p, max_tokens=new_tokens, ignore_eos=True, cache_salt=salt) for p in prompts]
    waits: list[float] = []
    while len(requests[-1].token_ids) < 2 and not requests[-1].finish_reason:
        llm.step()
        started = sum(1 for request in requests if request.token_ids)
        waits += [time.perf_counter() - began] * (started - len(waits))
    return requests, waits


def timed_step(llm: Engine) -> float:
    began = time.perf_counter()
    ended = llm.step()
    seconds = time.perf_counter() - began
    if ended:
        raise OptionError(f"a request ended during the timed steps: {ended[0]!r}")
    return seconds


def measure(llm: Engine, load: Load, seed: int) -> dict[str, float]:
    """A run that compiled is thrown away and made again."""
    before = llm.stats()
    requests, waits = fill(llm, load, seed)
    filled = llm.stats()
    gaps = [timed_step(llm) for _ in range(load.steps)]
    for request in requests:
        llm.cancel(request)
    llm.step()  # waits for the step in flight, which would slow whatever is measured next
    if llm.stats().compilations > before.compilations:
        return measure(llm, load, seed)
    setup = llm.decode_weights.setup
    step_bytes = byte_counts.decode_step_bytes(
        setup.config, setup.precision, setup.mesh.size, load.requests, load.context
    )
    return {
        "prefill_tok_s": load.requests * load.context / (filled.prefill_seconds - before.prefill_seconds),
        "decode_tok_s": load.requests / float(np.mean(gaps)),
        "decode_bytes_s": step_bytes / float(np.mean(gaps)),
        "first_token_s": float(np.median(waits)),
        "between_tokens_p50_s": float(np.percentile(gaps, 50)),
        "between_tokens_p95_s": float(np.percentile(gaps, 95)),
    }


def interleave(
    runners: Mapping[str, Callable[[_Work, int], dict[str, float]]], load: _Work, repeats: int, log: Log
) -> list[dict[str, Any]]:
    """Take turns, so that a machine's changing speed falls on all alike. Each figure keeps its spread."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in runners}
    for repeat in range(repeats):
        for name, run in runners.items():
            runs[name].append(run(load, repeat))
            log(f"{name}, {load}: {runs[name][-1]['decode_tok_s']:.1f} tok/s")
    return [{"name": name, **medians_and_ranges(runs[name])} for name in runners]


def medians_and_ranges(runs: Sequence[dict[str, float]]) -> dict[str, dict[str, float]]:
    columns = {figure: [run[figure] for run in runs] for figure in runs[0]}
    return {
        figure: {"median": float(np.median(v)), "min": min(v), "max": max(v)} for figure, v in columns.items()
    }
