"""The docs' tables. A page asks for one by its function's name, in an HTML comment."""

from collections import defaultdict
from statistics import fmean

from mkd.base.display import table
from paper_figs import data
from paper_figs.data import measured


def spread(figure: dict, form: str = ".0f", scale: float = 1) -> str:
    middle, low, high = (format(figure[name] * scale, form) for name in ("median", "min", "max"))
    return f"{middle} ({low}-{high})"


def _interval(figure: dict, form: str, key: str = "mean", scale: float = 1) -> str:
    middle, low, high = (format(figure[name] * scale, form) for name in (key, "low", "high"))
    return f"{middle} ({low} to {high})"


def origins() -> str:
    names = defaultdict(list)
    for path in sorted(data.RESULTS.glob("*.json")):
        result = measured(path.stem)
        machine, origin = result.get("machine"), ("Not recorded", "")
        if machine:
            model = " (family {}, model {})".format(*machine["cpu_model"]) if "cpu_model" in machine else ""
            origin = data.cpu(result) + model, machine["commit"]
        names[origin].append(f"`{path.stem}`")
    groups = sorted(names.items(), key=lambda group: -len(group[1]))
    return table(["CPU", "Commit", "Results"], [[*origin, ", ".join(found)] for origin, found in groups])


def backends() -> str:
    rows = [
        [row["name"], spread(row["prefill_tok_s"]), spread(row["decode_tok_s"], ".1f")]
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
        peaks = (spread(_peak(result, format)) for format in ("bf16", "fp8"))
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
            spread(wide),
            spread(narrow),
            f"{wide['median'] / narrow['median']:.2f}",
        ]
    )
    return table(["Decode, tok/s", "BF16 KV", "FP8 KV", "FP8's relative cost of a token"], rows)


def weights() -> str:
    result = measured("weights")
    rows = [
        [name, f"{engine['weight_bytes'] / 2**20:,.0f}", *map(spread, data.weight_speeds(name))]
        for name, engine in result["engines"].items()
    ]
    return table(["Weights", "MiB", *(f"{load}, tok/s" for load in data.WEIGHT_LOADS)], rows)


def overheads() -> str:
    result = measured("overheads")

    def series(what: str, figures: dict, scale: float, form: str, at: str = "{}") -> list[list[str]]:
        return [
            ["" if index else what, at.format(case), form.format(value * scale)]
            for index, (case, value) in enumerate(figures.items())
        ]

    starts, host = result["first_token_s"], result["host"]
    rows = [
        [
            "First token from process start",
            "`mkd quantize` output",
            spread(starts["quantised"], ".1f") + " s",
        ],
        ["", "Hub files", spread(starts["hub"], ".1f") + " s"],
        *(
            [
                "" if index else "Host work and dispatch in a decode step",
                f"A batch of {one['requests']}",
                f"{one['host_s'] * 1e3:.1f} ms, {one['host_s'] / one['step_s']:.0%} of the step",
            ]
            for index, one in enumerate(host)
        ),
        *series("Scheduling a step of 4 requests", result["scheduling_s"], 1e3, "{:.2f} ms"),
        *series("A decode step of 1 request", result["step_s"], 1e3, "{:.1f} ms"),
        *series(
            "Resident memory gained in prefill",
            result["prefill_growth_bytes"],
            2**-20,
            "{:+.0f} MiB",
            "After {} tokens",
        ),
    ]
    return table(["What", "Case", "Measured"], rows)


def serving() -> str:
    rows = [[row["name"], spread(row["decode_tok_s"])] for row in measured("serving")["rows"]]
    return table(["Through", "Tokens a second, prefill included: median (range)"], rows)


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


def soak() -> str:
    counts = {
        "Requests": "requests",
        "Tokens compared": "tokens",
        "Pages reallocated": "reallocations",
        "Faults injected": "injected",
        "Faults reported": "caught",
    }
    rows = [
        [f"`{policy}`", *(f"{tally[count]:,}" for count in counts.values())]
        for policy, tally in measured("soak")["by_policy"].items()
    ]
    return table(["`on_fault`", *counts], rows)


def extending() -> str:
    rows = [
        [
            row["recipe"],
            _interval(row["kl"], ".4f"),
            f"{row['weight_bytes'] / 2**20:,.0f}" + " (nominal)" * row["weight_bytes_are_nominal"],
            f"{row['kv_tokens_per_gib']:,}",
        ]
        for row in measured("extending")["rows"]
    ]
    return table(["In decode", "KL (95%)", "Weights, MiB", "KV tokens in a GiB"], rows)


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


def packed() -> str:
    words = {
        "ct-fp8-channel": "compressed-tensors FP8, by channel",
        "ct-int8-channel": "compressed-tensors INT8, by channel",
        "ct-int4-zeros": "compressed-tensors INT4, with zero points",
        "ct-nvfp4": "compressed-tensors NVFP4",
        "gptq-ordered": "GPTQ, in activation order",
        "awq": "AWQ",
        "modelopt-fp8": "ModelOpt FP8",
    }
    rows = [[words[kind], f"{kl:.0e}"] for kind, kl in measured("packed")["kl"].items()]
    return table(["Checkpoint", "KL from transformers, in nats"], rows)


def exports() -> str:
    result = measured("exports")
    rows = [
        [
            f"Calibrated SmolLM2 in transformers, with {kv.upper()} KV",
            f"KL from mkd of {kl:.1e}; mkd's two CPU backends differ by {floor:.1e}",
        ]
        for (kv, kl), floor in zip(result["kl"].items(), result["kl_between_backends"].values(), strict=True)
    ]
    rows += [
        [f"Granite at `{recipe}`, read back by mkd", "Identical logits" if is_same else "Other logits"]
        for recipe, is_same in result["is_identical"].items()
    ]
    return table(["Export", "Result"], rows)


def integer_formats() -> str:
    words = [
        *(["Exact", cache] for cache in ("INT8", "INT8 keys, INT4 values", "INT4", "INT4, calibrated")),
        ["INT8", "Exact"],
        *(
            [f"{experts}, INT8 rest", "INT8"]
            for experts in ("INT4 experts", "UINT4 experts", "INT4 gate and up")
        ),
    ]
    rows = [
        [
            *names,
            _interval(row["kl"], ".4f"),
            f"{row['weight_bytes'] / 2**20:,.0f}",
            f"{row['kv_tokens_per_gib']:,}",
        ]
        for names, row in zip(words, measured("integer_formats")["rows"], strict=True)
    ]
    return table(["Decode's weights", "Its cache", "KL (95%)", "Weights, MiB", "KV tokens in a GiB"], rows)


def position() -> str:
    wide, narrow = (row["kl_by_position"] for row in measured("position")["rows"])
    rows = [[at, _interval(wide[at], ".4f"), _interval(narrow[at], ".4f")] for at in wide]
    return table(["Prompt tokens", "BF16 KV", "FP8 KV"], rows)


def calibration() -> str:
    return _plain_and_calibrated("held_out")


def best() -> str:
    return _plain_and_calibrated("best")


def _plain_and_calibrated(results: str) -> str:
    rows = []
    for kind in ("prose", "chat", "code"):
        result = measured(f"{results}_{kind}")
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
