"""The docs' tables. A page asks for one by its function's name, in an HTML comment."""

from statistics import fmean

from mkd.base.display import table
from paper_figs import data
from paper_figs.data import measured

DEFAULTS, ALL_INT4 = "mkd fp8 / int4,kv=fp8", "mkd int4,rest=int4 / int4,rest=int4,kv=fp8"
Q4, Q8 = "llama.cpp Q4_0", "llama.cpp Q8_0"
KL_ROW = "KL from float32, in nats"
WORKLOADS = {
    "Decode, 1 request": ("decode_tok_s", 1, 32),
    "Decode, 8 requests": ("decode_tok_s", 8, 32),
    "Decode, 32 requests": ("decode_tok_s", 32, 32),
    "Decode at 4k context": ("decode_tok_s", 1, 4096),
    "Prefill of 512": ("prefill_tok_s", 1, 512),
}


def _spread(figure: dict, form: str = ".0f") -> str:
    return f"{figure['median']:{form}} ({figure['min']:{form}}-{figure['max']:{form}})"


def _interval(figure: dict, form: str, key: str = "mean", scale: float = 1) -> str:
    middle, low, high = (format(figure[name] * scale, form) for name in (key, "low", "high"))
    return f"{middle} ({low} to {high})"


def _speeds(figure: str, requests: int, context: int) -> dict[str, dict]:
    rows = measured("speed")["rows"]
    return {
        row["name"]: row[figure] for row in rows if (row["requests"], row["context"]) == (requests, context)
    }


def _kls() -> dict[str, str]:
    ours = {row["recipe"]: row["kl"]["mean"] for row in measured("formats")["rows"]}
    theirs = {format: fmean(one["kl"]) for format, one in measured("llama_cpp_kl")["by_window"].items()}
    kls = {DEFAULTS: ours["fp8/int4,kv=fp8"], ALL_INT4: ours["int4,rest=int4,kv=fp8"]}
    return {engine: f"{kl:.3f}" for engine, kl in (kls | {Q4: theirs["Q4_0"], Q8: theirs["Q8_0"]}).items()}


def headline() -> str:
    rows = [
        [name, *(f"{_speeds(*load)[engine]['median']:.0f}" for engine in (DEFAULTS, ALL_INT4, Q4))]
        for name, load in WORKLOADS.items()
    ]
    rows.append([KL_ROW, *(_kls()[engine] for engine in (DEFAULTS, ALL_INT4, Q4))])
    return table(["Tokens a second", "mkd, defaults", "mkd, all INT4", Q4], rows)


def speed() -> str:
    rows = []
    for name, load in WORKLOADS.items():
        speeds, peer = _speeds(*load), Q8 if load[0] == "prefill_tok_s" else Q4
        ratios = (speeds[a]["median"] / speeds[b]["median"] for a, b in ((DEFAULTS, peer), (ALL_INT4, Q4)))
        cells = (_spread(speeds[engine]) for engine in (DEFAULTS, ALL_INT4, Q4, Q8))
        rows.append([name, *cells, *(f"{ratio:.2f}" for ratio in ratios)])
    rows.append([KL_ROW, *(_kls()[engine] for engine in (DEFAULTS, ALL_INT4, Q4, Q8)), "", ""])
    return table(
        ["Tokens a second", "Defaults", "All INT4", "Q4_0", "Q8_0", "Defaults ratio", "All INT4 ratio"], rows
    )


def backends() -> str:
    rows = [
        [row["name"], _spread(row["prefill_tok_s"]), _spread(row["decode_tok_s"], ".1f")]
        for row in measured("backends")["rows"]
    ]
    return table(["Backend", "Prefill of 32, tok/s", "Decode, tok/s"], rows)


def _peak(result: dict, format: str) -> dict:
    speeds = (row.get("decode_tok_s") for row in result["rows"] if row["name"] == format)
    return max(filter(None, speeds), key=lambda speed: speed["median"])


def kv() -> str:
    rows = []
    for name, limit in (("kv_32", 32), ("kv_4", 4)):
        result = measured(name)
        peaks = (_spread(_peak(result, format)) for format in ("bf16", "fp8"))
        rows.append(
            [
                f"Peak, where BF16 stops at {limit} requests",
                *peaks,
                f"{result['fp8_relative_cost_per_token']:.2f}",
            ]
        )
    wide, narrow = (row["decode_tok_s"] for row in measured("kv_long")["rows"])
    rows.append(
        [
            "One request at 4k context",
            _spread(wide),
            _spread(narrow),
            f"{wide['median'] / narrow['median']:.2f}",
        ]
    )
    return table(["Decode, tok/s", "BF16 KV", "FP8 KV", "FP8's relative cost of a token"], rows)


def weights() -> str:
    result = measured("weights")
    rows = [
        [name, f"{engine['weight_bytes'] / 2**20:,.0f}", *map(_spread, data.weight_speeds(name))]
        for name, engine in result["engines"].items()
    ]
    return table(["Weights", "MiB", *(f"{load}, tok/s" for load in data.WEIGHT_LOADS)], rows)


def overheads() -> str:
    result = measured("overheads")

    def series(figures: dict, scale: float, form: str, unit: str) -> list[str]:
        return ["; ".join(figures), "; ".join(format(v * scale, form) for v in figures.values()) + unit]

    starts, host = result["first_token_s"], result["host"]
    rows = [
        [
            "First token from process start",
            "`mkd quantize` output",
            _spread(starts["quantised"], ".1f") + " s",
        ],
        ["", "Hub files", _spread(starts["hub"], ".1f") + " s"],
        *(
            [
                "Host work and dispatch in a decode step",
                f"A batch of {one['requests']}",
                f"{one['host_s'] * 1e3:.1f} ms, {one['host_s'] / one['step_s']:.0%} of the step",
            ]
            for one in host
        ),
        ["A step's time outside the worker", *series(result["scheduling_s"], 1e3, ".2f", " ms")],
        ["Decode step, by pool and `max_context`", *series(result["step_s"], 1e3, ".1f", " ms")],
        [
            "Resident memory gained, by tokens prefilled",
            *series(result["prefill_growth_bytes"], 2**-20, "+.0f", " MiB"),
        ],
    ]
    return table(["What", "At", "Measured"], rows)


def serving() -> str:
    rows = [[row["name"], _spread(row["decode_tok_s"])] for row in measured("serving")["rows"]]
    return table(["Through", "Tokens a second, prefill included: median (range)"], rows)


def capacity() -> str:
    rows = [
        [f"Kimi K2.6 on 8 H200s, tokens of {kv.upper()} KV", f"{tokens:,}", f"{data.planned_kv_tokens(kv):,}"]
        for kv, tokens in data.PUBLISHED_KV_TOKENS.items()
    ]
    rows += [
        [f"GLM 5.2, {format.upper()} checkpoint", f"{size} GB", f"{data.planned_weight_gib(format):.0f} GiB"]
        for format, size in data.PUBLISHED_WEIGHT_GB.items()
    ]
    return table(["", "[Published](claims.md)", "Planned"], rows)


def check_cost() -> str:
    rows = [
        [
            str(row["requests"]),
            f"{row['step_s'] * 1e3:.1f} ms",
            f"{row['check_device_s'] * 1e6:.0f} + {row['check_host_s'] * 1e6:.0f} µs",
            f"{row['check_share_of_step']:.2%}",
            *(
                _interval(row[name], "+.1%", "estimate")
                for name in ("throughput_change", "p95_latency_change")
            ),
        ]
        for row in measured("integrity")["cost"]
    ]
    return table(
        ["Requests", "Step", "Device + host", "Share", "Throughput change", "p95 latency change"], rows
    )


def formats() -> str:
    rows = [
        [
            f"`{row['recipe']}`",
            _interval(row["kl"], ".3f"),
            f"{row['kl_p99']:.2f}",
            f"{row['same_top_token']:.1%}",
            f"{row['perplexity']:.2f}",
            f"{row['weight_bytes'] / 2**20:,.0f}",
        ]
        for row in measured("formats")["rows"]
    ]
    return table(["Prefill/decode", "KL (95%)", "KL p99", "Same top token", "Perplexity", "Decode MiB"], rows)


def position() -> str:
    wide, narrow = (row["kl_by_position"] for row in measured("position")["rows"])
    rows = [[at, _interval(wide[at], ".4f"), _interval(narrow[at], ".4f")] for at in wide]
    return table(["Prompt tokens", "BF16 KV", "FP8 KV"], rows)


def calibration() -> str:
    rows = []
    for kind in ("prose", "chat", "code"):
        result = measured(f"held_out_{kind}")
        plain, fitted = (row["kl"]["mean"] for row in result["rows"])
        change = _interval(data.paired_kl_change(result), "+.3f")
        rows.append(
            [
                kind,
                f"{result['tokens']:,}",
                f"{plain:.3f}",
                f"{fitted:.3f}",
                change,
                f"{fitted / plain - 1:+.0%}",
            ]
        )
    return table(["Held out", "Tokens", "Plain KL", "Calibrated KL", "Paired change (95%)", "Relative"], rows)


def calibration_stages() -> str:
    report = measured("calibration")["calibration"]
    errors = {"nearest": 1.0} | {
        s: fmean(one[s] for one in report["error_over_nearest"]) for s in ("gptq", "optax")
    }
    rows = [[stage, f"{error:.1%}", str(report["kept"].get(stage, 0))] for stage, error in errors.items()]
    return table(["Stage", "Held-out squared error, mean of layers", "Experts that kept it"], rows)


def tasks() -> str:
    rows = [
        [
            first["task"],
            str(first["items"]),
            _interval(first["score"], ".1f", scale=100),
            *(
                f"{row['score']['mean'] * 100:.1f}; {_interval(row['difference'], '+.1f', scale=100)}"
                for row in others
            ),
        ]
        for first, *others in zip(*map(data.task_rows, data.TASK_RECIPES), strict=True)
    ]
    return table(["Task", "Items", *data.TASK_RECIPES.values()], rows)
