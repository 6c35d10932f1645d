"""The fit behind `mkd.memory.speed`, and the tables of docs/planning.md. Nothing here was timed on a GPU."""

import numpy as np
from scipy.optimize import lsq_linear

import mkd
from mkd.base.display import table
from mkd.bench.shapes import GLM_5_2, KIMI_K2_6
from mkd.checkpoint.families import parse_config
from mkd.memory import speed
from mkd.memory.gpus import GPUS
from mkd.phase.sharding import KV_SHARDINGS
from paper_figs import data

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


def _beside(estimate: float, published: float) -> list[str]:
    return [f"{published:,}", f"{estimate:,.0f}", f"{estimate / published - 1:+.0%}"]


def capacity() -> str:
    rows = [
        [
            f"Kimi K2.6, tokens of {kv.upper()} KV",
            f"{tokens:,}",
            *(f"{data.planned_kv_tokens(kv, how):,}" for how in KV_SHARDINGS),
        ]
        for kv, tokens in data.PUBLISHED_KV_TOKENS.items()
    ]
    for rest, published in (("bf16", f"{data.PUBLISHED_GLM_TOKENS:,}"), ("fp8", "")):
        plans = (
            mkd.plan(GLM_5_2, gpus=8, weights="int4", rest=rest, kv_sharding=how) for how in KV_SHARDINGS
        )
        rows.append(
            [
                f"GLM 5.2 with {rest.upper()} rest, tokens of FP8 KV",
                published,
                *(f"{one.kv_tokens:,}" for one in plans),
            ]
        )
    rows += [
        [
            f"GLM 5.2, {format.upper()} checkpoint",
            f"{size} GB",
            f"{data.planned_weight_gib(format):.0f} GiB",
            "",
        ]
        for format, size in data.PUBLISHED_WEIGHT_GB.items()
    ]
    return table(["On 8 H200s", "[Published](claims.md)", "Planned", "Planned, split by tokens"], rows)


def constants() -> str:
    fitted = speed.FITTED
    rows = [
        ["A launch", f"{fitted.launch_seconds * 1e6:.2f} µs", "Fitted"],
        [
            "The share of their peaks that reading and arithmetic reach",
            f"{fitted.fraction_of_peak:.2f}, its bound",
            "Fitted",
        ],
        ["A layer that converts its cache", f"{fitted.converting_layer_seconds * 1e6:.1f} µs", "Fitted"],
        ["Converting a cache, over reading it", f"{fitted.converting_per_reading:.2f}", "Fitted"],
        ["A collective, before its bytes", f"{speed.COLLECTIVE_SECONDS * 1e6:.0f} µs", "Assumed"],
    ]
    return table(["Constant", "Value", "Source"], rows)


def kimi_estimates() -> str:
    rows = [
        [kv.upper(), str(n), *_beside(estimate, published)] for kv, n, published, estimate in kimi_speeds()
    ]
    return table(["Cache", "Requests", "Published, tok/s", "Estimated", "Error"], rows)


def glm_estimates() -> str:
    rows = []
    for (name, precision), published in zip(
        GLM_RECIPES.items(), (*data.PUBLISHED_WEIGHT_TOK_S.values(), None), strict=True
    ):
        for index, (load, estimate) in enumerate(zip(data.WEIGHT_LOADS, glm_speeds(precision), strict=True)):
            rows.append(
                [
                    name,
                    load,
                    *(_beside(estimate, published[index]) if published else ["", f"{estimate:,.0f}", ""]),
                ]
            )
    return table(["Weights", "Load", "Published, tok/s", "Estimated", "Error"], rows)


def split_costs() -> str:
    room = data.planned_kv_tokens("fp8") // CONTEXT

    def step(rows: int, ways: int) -> str:
        seconds = kimi("fp8", ways).decode_step(rows, CONTEXT).seconds()
        return (
            f"{seconds * 1e3:.1f} ms, {rows / seconds:,.0f} tok/s"
            if ways > 1 or rows <= room
            else "Does not fit"
        )

    rows = [[str(n), step(n, 1), step(n, 8), f"{exchange_seconds(n) * 1e3:.1f} ms"] for n in (1, 32, 64, 512)]
    return table(["Requests", "Repeated", "Split", "Of which the exchange"], rows)
