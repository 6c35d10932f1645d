"""Measures one case in this process: `python -m mkd.bench.kernels.measure NAME [--rehearse]`.

Each figure is printed as a line of JSON as soon as it is known, with the riskiest work last.
"""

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
from mkd.bench.kernels.timing import Timer
from mkd.bench.workload import Load

Figures = dict[str, Any]

# Of the largest value. Rounding to bfloat16 gives under a third of this.
_TOLERANCE = 0.02


def card(case: cases.Card, timer: Timer) -> Iterator[Figures]:
    mkd.backends.resolve("interpret" if timer.rehearse else "pallas", jax.devices()[:1])
    yield {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    words = jax.random.bits(jax.random.key(0), (case.copy_bytes // 4,))
    yield {"copy_bytes_per_second": 2 * words.nbytes / timer.rotated(jnp.invert, (words,), words.nbytes)}
    square = jax.random.normal(jax.random.key(0), (case.matmul_side, case.matmul_side))
    for name, dtype in (("bf16", jnp.bfloat16), ("fp8", jnp.float8_e4m3fn)):
        multiply = functools.partial(jnp.einsum, "mk,nk->mn", preferred_element_type=jnp.bfloat16)
        seconds = timer.rotated(multiply, (square.astype(dtype),) * 2, square.size)
        yield {f"{name}_flops_per_second": 2 * case.matmul_side**3 / seconds}


def kernel(case: cases.Kernel, timer: Timer) -> Iterator[Figures]:
    work = workloads.of(case, timer.rehearse)
    tolerance = _TOLERANCE if work.expected.dtype == jnp.float32 else 0
    yield {"bytes": work.bytes_read + work.expected.nbytes, "flops": work.flops, "cores": work.cores}

    def checked(options: dict[str, Any]) -> Figures:
        function = functools.partial(work.kernel, **options)
        error = float(jnp.abs(function(*work.operands) - work.expected).max() / jnp.abs(work.expected).max())
        if not error <= tolerance:
            return {"failure": f"it differs from float32 arithmetic by {error:.2g} of the largest value"}
        return {"error": error, "seconds": timer.rotated(function, work.operands, work.bytes_read)}

    yield checked({})
    yield {"xla": _attempt(timer.rotated, work.plain, work.plain_operands, work.bytes_read)}
    sweep, timed_peers = {}, {}
    for options in work.sweep[: 1 if timer.rehearse else None]:
        sweep[", ".join(f"{name}={value}" for name, value in options.items())] = _attempt(checked, options)
        yield {"sweep": sweep}
    for name, time_peer in peers.present(case, timer, work.bytes_read).items():
        timed_peers[name] = _attempt(time_peer)
        yield {"peers": timed_peers}


def steps(case: cases.Steps, timer: Timer) -> Iterator[Figures]:
    """Through the whole engine, at the default precisions and with the full check."""
    backend = "xla" if not case.use_kernels else "interpret" if timer.rehearse else "pallas"
    loads = [Load(rows, case.prompt, case.steps) for rows in case.rows]
    llm = mkd.Engine.random(
        case.shape,
        backend=backend,
        max_batch=max(case.rows),
        max_context=case.prompt + max(load.new_tokens(case.prompt) for load in loads),
        prefill_chunk=case.prompt,
        progress=False,
    )
    yield {"engine": llm.describe()}
    rates: dict[str, float] = {}
    for load in loads:
        figures = workload.measure(llm, load, seed=0)
        rates |= {
            f"decode, {load.requests} rows": figures["decode_tok_s"],
            "prefill": figures["prefill_tok_s"],
        }
        yield {"tokens_per_second": rates}


def _attempt(measure: Callable[..., Figures | float], *arguments: Any) -> Figures:
    try:
        result = measure(*arguments)
    except Exception as error:  # a tiling may not fit, and a peer may not take the shape
        return {"failure": f"{type(error).__name__}: {str(error).strip()[:300]}"}
    return result if isinstance(result, dict) else {"seconds": result}


@jax_settings.standalone
def main(name: str, *flags: str) -> None:
    timer = Timer(rehearse="--rehearse" in flags)
    case = cases.find(name, timer.rehearse)
    measure: Any = (
        card if isinstance(case, cases.Card) else steps if isinstance(case, cases.Steps) else kernel
    )
    for figures in measure(case, timer):
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
