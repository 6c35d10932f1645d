"""Measures one case in this process: `python -m mkd.bench.kernels.measure NAME [--rehearse] [--brief]`.

Each figure is printed as a line of JSON as soon as it is known, with the riskiest work last. Once all is
compiled and checked it prints `READY`, and times nothing until its standard input ends.
"""

import contextlib
import dataclasses
import functools
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import mkd
from mkd.base import jax_settings
from mkd.bench import workload
from mkd.bench.kernels import cases, peers, workloads
from mkd.bench.kernels.process import READY
from mkd.bench.kernels.timing import Timer
from mkd.bench.workload import Load
from mkd.config import DEFAULT_DECODE
from pallas_kernels import cards

Figures = dict[str, Any]
Timing = Callable[[], Figures | float]

# Of the largest value. Rounding to bfloat16 gives under a third of this.
_TOLERANCE = 0.02


def card(case: cases.Card, timer: Timer) -> Iterator[Figures]:
    mkd.backends.resolve("interpret" if timer.rehearse else "pallas", jax.devices()[:1])
    yield {"device": jax.devices()[0].device_kind, "kernels": str(cards.current()), "jax": jax.__version__}
    yield {"usable_bytes": (jax.devices()[0].memory_stats() or {}).get("bytes_limit")}
    words = jax.random.bits(jax.random.key(0), (case.copy_bytes // 4,))
    yield {"copy_bytes_per_second": 2 * words.nbytes / timer.rotated(jnp.invert, (words,), words.nbytes)}
    square = jax.random.normal(jax.random.key(0), (case.matmul_side, case.matmul_side))
    for name, dtype in (("bf16", jnp.bfloat16), ("fp8", jnp.float8_e4m3fn)):
        multiply = functools.partial(jnp.einsum, "mk,nk->mn", preferred_element_type=jnp.bfloat16)
        seconds = timer.rotated(multiply, (square.astype(dtype),) * 2, square.size)
        yield {f"{name}_flops_per_second": 2 * case.matmul_side**3 / seconds}


def kernel(case: cases.Kernel, timer: Timer, brief: bool) -> Iterator[Figures]:
    work = workloads.of(case, timer.rehearse)
    tolerance = _TOLERANCE if work.expected.dtype == jnp.float32 else 0
    bytes_written = work.expected.nbytes + (work.operands[0].nbytes if work.is_in_place else 0)
    compile_rotated = timer.compile_in_place if work.is_in_place else timer.compile_rotated
    yield {"bytes": work.bytes_read + bytes_written, "flops": work.flops, "cores": work.cores}

    def checked(options: dict[str, Any]) -> Timing:
        function = functools.partial(work.kernel, **options)
        error = float(jnp.abs(work.result(**options) - work.expected).max() / jnp.abs(work.expected).max())
        if not error <= tolerance:
            raise ArithmeticError(f"it differs from float32 arithmetic by {error:.2g} of the largest value")
        seconds = compile_rotated(function, work.operands, work.bytes_read)
        return lambda: {"error": error, "seconds": seconds()}

    default = checked({})
    plain = _forgiving(compile_rotated, work.plain, work.plain_operands, work.bytes_read)
    others = {
        ", ".join(f"{name}={value}" for name, value in options.items()): _forgiving(checked, options)
        for options in work.sweep[: 0 if brief else 1 if timer.rehearse else None]
    }
    older = {}
    if cards.current().is_hopper:
        for name in list(cases.OLDER_CARDS)[: 1 if brief or timer.rehearse else None]:
            with _as_card(name):
                older[name] = _forgiving(checked, {})
    _wait_for_the_device()
    yield _attempt(default)
    yield {"xla": _attempt(plain)}
    present = {} if brief else peers.present(case, timer, work.bytes_read)
    for kind, timings in (("older_cards", older), ("sweep", others), ("peers", present)):
        figures = {}
        for name, timing in timings.items():
            figures[name] = _attempt(timing)
            yield {kind: figures}


def steps(case: cases.Steps, timer: Timer) -> Iterator[Figures]:
    """Through the whole engine, with the default weights and with the full check."""
    backend = "xla" if not case.use_kernels else "interpret" if timer.rehearse else "pallas"
    loads = [Load(rows, case.prompt, case.steps) for rows in case.rows]
    llm = mkd.Engine.random(
        case.shape,
        decode=mkd.Precision(DEFAULT_DECODE.weights, kv=case.kv),
        backend=backend,
        max_batch=max(case.rows),
        max_context=case.prompt + max(load.new_tokens(case.prompt) for load in loads),
        prefill_chunk=case.prompt,
        progress=False,
    )
    yield {"engine": llm.describe()}
    for load in loads:
        workload.measure(llm, load, seed=0)  # compiles
    _wait_for_the_device()
    rates: dict[str, float] = {}
    for load in loads:
        figures = workload.measure(llm, load, seed=0)
        rates |= {
            f"decode, {load.requests} rows": figures["decode_tok_s"],
            "prefill": figures["prefill_tok_s"],
        }
        yield {"tokens_per_second": rates}


def _as_card(name: str | None) -> contextlib.AbstractContextManager[None]:
    """The kernels of an older card, on this one's multiprocessors."""
    if name is None:
        return contextlib.nullcontext()
    here = cards.current()
    return cards.targeting(
        dataclasses.replace(here, capability=min(cases.OLDER_CARDS[name], here.capability))
    )


def _wait_for_the_device() -> None:
    print(f"\n{READY}", flush=True)
    sys.stdin.read()


def _failure(error: Exception) -> Figures:
    return {"failure": f"{type(error).__name__}: {str(error).strip()[:300]}"}


def _forgiving(prepare: Callable[..., Timing], *arguments: Any) -> Timing:
    try:
        return prepare(*arguments)
    except Exception as error:  # a tiling may not fit
        return functools.partial(_failure, error)


def _attempt(timing: Timing) -> Figures:
    try:
        result = timing()
    except Exception as error:  # a peer may not take the shape
        return _failure(error)
    return result if isinstance(result, dict) else {"seconds": result}


@jax_settings.standalone
def main(name: str, *flags: str) -> None:
    timer = Timer(rehearse="--rehearse" in flags)
    case = cases.find(name, timer.rehearse)
    if isinstance(case, cases.Card):
        measured = card(case, timer)
    elif isinstance(case, cases.Steps):
        measured = steps(case, timer)
    else:
        measured = kernel(case, timer, brief="--brief" in flags)
    with _as_card(case.as_card if isinstance(case, cases.Steps) else None):
        for figures in measured:
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
