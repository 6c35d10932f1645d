"""The fit behind `mkd.memory.speed`, and the tables of its estimates. Nothing here was timed on a GPU."""

import numpy as np
from scipy.optimize import lsq_linear

import mkd
from mkd.bench.shapes import GLM_5_2, KIMI_K2_6
from mkd.checkpoint.families import parse_config
from mkd.memory import speed
from mkd.memory.gpus import GPUS
from mkd.phase.sharding import KV_SHARDINGS
from paper_figs import data
from paper_figs.data import Table

# Not published. 32 requests fit in 686,000 tokens and 64 do not, so it lies between 10,719 and 21,437.
CONTEXT = 16384
GLM_RECIPES = {
    "FP8": mkd.Precision("fp8", kv="fp8"),
    "INT4 experts, BF16 rest (published)": mkd.Precision("int4", kv="fp8", rest="bf16"),
    "INT4 experts, FP8 rest": mkd.Precision("int4", kv="fp8", rest="fp8"),
}


def kimi(kv: str, token_ways: int = 1) -> speed.Replica:
    precision = mkd.Precision("int4", kv=kv, rest="bf16")
    return speed.Replica(parse_config(KIMI_K2_6), precision, GPUS["h200"], 8, token_ways)


def fit() -> speed.Constants:
    """Least squares on the relative error of each step's time. The fraction of the peak may not pass 1."""
    terms, unexplained = [], []
    for kv, speeds in data.PUBLISHED_KV_TOK_S.items():
        for rows, published in speeds.items():
            work, seconds = kimi(kv).decode_step(rows, CONTEXT), rows / published
            at_peak = work.reading_seconds + work.arithmetic_seconds
            fitted = work.launches * 1e-6, at_peak, work.converting_layers * 1e-6, work.narrow_reading_seconds
            terms.append(np.array(fitted) / seconds)
            unexplained.append(1 - work.seconds(speed.Constants(0, np.inf, 0, 0)) / seconds)
    launch, slowdown, layer, converting = lsq_linear(terms, unexplained, ([0, 1, 0, 0], np.inf), "bvls").x
    return speed.Constants(launch * 1e-6, 1 / slowdown, layer * 1e-6, converting)


def kimi_speeds() -> list[tuple[str, int, int, float]]:
    """The format of the cache, the requests, and the published and estimated tokens a second."""
    return [
        (kv, rows, published, rows / kimi(kv).decode_step(rows, CONTEXT).seconds())
        for kv, speeds in data.PUBLISHED_KV_TOK_S.items()
        for rows, published in speeds.items()
    ]


def glm_speeds(precision: mkd.Precision) -> list[float]:
    """In the order of WEIGHT_LOADS."""
    decode = speed.Replica(parse_config(GLM_5_2), precision, GPUS["h200"], 8)
    prefill = speed.Replica(
        decode.config, mkd.Precision(precision.weights, "bf16", precision.rest), decode.gpu, 8
    )
    speeds = [rows / decode.decode_step(rows, CONTEXT).seconds() for rows in (1, 32, 64)]
    return [*speeds, CONTEXT / prefill.prefill_seconds(CONTEXT)]


def exchange_seconds(rows: int) -> float:
    """What splitting Kimi's cache adds to a step in collectives and launches, before it saves any reading."""
    whole, split = (kimi("fp8", ways).decode_step(rows, CONTEXT) for ways in (1, 8))
    unsaved = split._replace(
        reading_seconds=whole.reading_seconds, narrow_reading_seconds=whole.narrow_reading_seconds
    )
    return unsaved.seconds() - whole.seconds()


def _beside(estimate: float, published: float | None) -> list[str]:
    if published is None:
        return ["", f"{estimate:,.0f}", ""]
    return [f"{published:,}", f"{estimate:,.0f}", f"{estimate / published - 1:+.0%}"]


def capacity() -> Table:
    yield "On 8 H200s", "[Published](performance.md#published-claims)", "Planned", "Planned, split by tokens"
    for kv, tokens in data.PUBLISHED_KV_TOKENS.items():
        planned = [f"{data.planned_kv_tokens(kv, how):,}" for how in KV_SHARDINGS]
        yield f"Kimi K2.6, tokens of {kv.upper()} KV", f"{tokens:,}", *planned
    for rest, published in (("bf16", f"{data.PUBLISHED_GLM_TOKENS:,}"), ("fp8", "")):
        plans = [
            mkd.plan(GLM_5_2, gpus=8, weights="int4", rest=rest, kv_sharding=how) for how in KV_SHARDINGS
        ]
        planned = [f"{plan.kv_tokens:,}" for plan in plans]
        yield f"GLM 5.2 with {rest.upper()} rest, tokens of FP8 KV", published, *planned
    for format, size in data.PUBLISHED_WEIGHT_GB.items():
        gib = data.planned_weight_gib(format)
        yield f"GLM 5.2, {format.upper()} checkpoint", f"{size} GB", f"{gib:.0f} GiB", ""


def constants() -> Table:
    fitted = speed.FITTED
    yield "Constant", "Value", "Source"
    yield "A launch", f"{fitted.launch_seconds * 1e6:.2f} µs", "Fitted"
    reached = f"{fitted.fraction_of_peak:.2f}, its bound"
    yield "The fraction of their peaks that reading and arithmetic reach", reached, "Fitted"
    yield "A layer that converts its cache", f"{fitted.converting_layer_seconds * 1e6:.1f} µs", "Fitted"
    yield "Converting a cache, over reading it", f"{fitted.converting_per_reading:.2f}", "Fitted"
    yield "A collective, before its bytes", f"{speed.COLLECTIVE_SECONDS * 1e6:.0f} µs", "Assumed"


def kimi_estimates() -> Table:
    yield "Cache", "Requests", "Published, tok/s", "Estimated", "Error"
    for kv, requests, published, estimate in kimi_speeds():
        yield kv.upper(), requests, *_beside(estimate, published)


def glm_estimates() -> Table:
    published = [*data.PUBLISHED_WEIGHT_TOK_S.values(), [None] * len(data.WEIGHT_LOADS)]
    yield "Weights", "Load", "Published, tok/s", "Estimated", "Error"
    for (name, precision), speeds in zip(GLM_RECIPES.items(), published, strict=True):
        for load, estimate, theirs in zip(data.WEIGHT_LOADS, glm_speeds(precision), speeds, strict=True):
            yield name, load, *_beside(estimate, theirs)


def split_costs() -> Table:
    def step(rows: int, ways: int) -> str:
        seconds = kimi("fp8", ways).decode_step(rows, CONTEXT).seconds()
        return f"{seconds * 1e3:.1f} ms, {rows / seconds:,.0f} tok/s"

    room = data.planned_kv_tokens("fp8") // CONTEXT
    yield "Requests", "Repeated", "Split", "Of which the exchange"
    for rows in (1, 32, 64, 512):
        repeated = step(rows, 1) if rows <= room else "Does not fit"
        yield rows, repeated, step(rows, 8), f"{exchange_seconds(rows) * 1e3:.1f} ms"
