"""The tables of speed and overheads, and of where each result was measured."""

import statistics
from collections import defaultdict

from paper_figs import data
from paper_figs.data import Table, interval, measured, spread


def origins() -> Table:
    names = defaultdict(list)
    for path in sorted(data.RESULTS.glob("*.json")):
        result = measured(path.stem)
        origin = "Not recorded", ""
        if machine := result.get("machine"):
            model = " (family {}, model {})".format(*machine["cpu_model"]) if "cpu_model" in machine else ""
            origin = data.cpu(result) + model, machine["commit"]
        names[origin].append(f"`{path.stem}`")
    yield "CPU", "Commit", "Results"
    for origin, found in sorted(names.items(), key=lambda group: -len(group[1])):
        yield *origin, ", ".join(found)


def backends() -> Table:
    yield "Backend", "Prefill of 32, tok/s", "Decode, tok/s"
    for row in measured("backends")["rows"]:
        yield row["name"], spread(row["prefill_tok_s"]), spread(row["decode_tok_s"], ".1f")


def _peak(result: dict, format: str) -> str:
    speeds = (row.get("decode_tok_s") for row in result["rows"] if row["name"] == format)
    return spread(max(filter(None, speeds), key=lambda speed: speed["median"]))


def kv() -> Table:
    yield "Decode, tok/s", "BF16 KV", "FP8 KV", "FP8's relative cost of a token"
    for limit in (32, 4):
        result = measured(f"kv_{limit}")
        cost = f"{result['fp8_relative_cost_per_token']:.2f}"
        yield f"Peak, where BF16 stops at {limit} requests", _peak(result, "bf16"), _peak(result, "fp8"), cost
    wide, narrow = (row["decode_tok_s"] for row in measured("kv_long")["rows"])
    yield (
        "One request at 4k context",
        spread(wide),
        spread(narrow),
        f"{wide['median'] / narrow['median']:.2f}",
    )


def recent_speed() -> Table:
    yield "Decode's cache", "Decode, tok/s"
    for words, row in zip(("FP8", "INT4, 128 recent", "INT4"), measured("recent_speed")["rows"], strict=True):
        yield words, spread(row["decode_tok_s"], ".1f")


def weights() -> Table:
    yield "Weights", "MiB", *(f"{load}, tok/s" for load in data.WEIGHT_LOADS)
    for name, engine in measured("weights")["engines"].items():
        yield name, data.mib(engine["weight_bytes"]), *map(spread, data.weight_speeds(name))


def nvfp4_speed() -> Table:
    speeds = {(row["name"], row["requests"]): row["decode_tok_s"] for row in measured("nvfp4_speed")["rows"]}
    yield "In four bits", "Requests", "INT4 decode, tok/s", "NVFP4 decode, tok/s", "Ratio"
    for part, recipe in (("Experts", data.DEFAULTS), ("Experts and the rest", data.ALL_INT4)):
        for requests in (1, 8):
            int4, nvfp4 = (
                speeds[f"mkd {one}", requests] for one in (recipe, recipe.replace("int4", "nvfp4"))
            )
            yield part, requests, spread(int4), spread(nvfp4), f"{nvfp4['median'] / int4['median']:.2f}"


def overheads() -> Table:
    result = measured("overheads")
    sections = {
        "Host work and dispatch in a decode step": {
            f"A batch of {one['requests']}": _host_time(one["host_s"], one["step_s"])
            for one in result["host"]
        },
        "Scheduling a step of 4 requests": {
            case: f"{seconds * 1e3:.2f} ms" for case, seconds in result["scheduling_s"].items()
        },
        "A decode step of 1 request": {
            case: f"{seconds * 1e3:.1f} ms" for case, seconds in result["step_s"].items()
        },
        "Resident memory gained in prefill": {
            f"After {tokens} tokens": f"{size / 2**20:+.0f} MiB"
            for tokens, size in result["prefill_growth_bytes"].items()
        },
    }
    yield "What", "Case", "Measured"
    for what, cases in sections.items():
        for index, (case, figure) in enumerate(cases.items()):
            yield "" if index else what, case, figure


def _of_runs(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def first_token() -> Table:
    runs = measured("first_token")["runs"]
    yield "Seconds, from", "The first start", "Later starts"
    for words, name in (("Hub files", "hub"), ("`mkd quantize` output", "quantised")):
        yield (
            words,
            f"{runs[name]['this']['cold_s']:.0f}",
            spread(_of_runs(runs[name]["this"]["warm_s"]), ".1f"),
        )


def loading() -> Table:
    def speed(runs: list[dict]) -> str:
        return spread(_of_runs([result["bytes"] / 1e9 / one["wall_s"] for one in runs]), ".1f")

    result = measured("loading")
    ways = {"mkd": "`Model.load`", "read": "A copy, by reading", "mapped": "A copy, by mapping"}
    yield f"{result['bytes'] / 1e9:.1f} GB of files", "GB/s", "With memory ready", "Peak resident GB"
    for way, words in ways.items():
        as_found, just_used = (result["runs"][memory][way] for memory in ("as_found", "just_used"))
        yield (
            words,
            speed(as_found),
            speed(just_used),
            f"{max(one['peak_bytes'] for one in as_found) / 1e9:.1f}",
        )


def _host_time(host: float, step: float) -> str:
    return f"{host * 1e3:.1f} ms, {host / step:.0%} of the step"


def serving() -> Table:
    yield "Through", "Tokens a second, prefill included: median (range)"
    for row in measured("serving")["rows"]:
        yield row["name"], spread(row["decode_tok_s"])


def hostile() -> Table:
    def waits(seconds: dict[str, float]) -> str:
        return f"{1000 * seconds['median']:.0f} / {1000 * seconds['max']:.0f}"

    yield "Hostile client", "`/health`, median / worst ms", "Small call, ms", "Peak growth, MiB"
    for name, row in measured("hostile")["rows"].items():
        yield name, waits(row["health"]), waits(row["small_call"]), row["growth_mib"]


def check_cost() -> Table:
    yield "Requests", "Step", "Device + host", "Of the step", "Throughput change", "p95 latency change"
    for row in measured("integrity")["cost"]:
        yield (
            row["requests"],
            f"{row['step_s'] * 1e3:.1f} ms",
            f"{row['check_device_s'] * 1e6:.0f} + {row['check_host_s'] * 1e6:.0f} µs",
            f"{row['check_share_of_step']:.2%}",
            interval(row["throughput_change"], "+.1%", "estimate"),
            interval(row["p95_latency_change"], "+.1%", "estimate"),
        )


_JOBS = {"edits": "Code edits", "tool calls": "Tool calls", "chat": "Open chat", "batch": "32 requests"}


def _by_engine_and_job() -> dict[str, dict[str, dict]]:
    engines: dict[str, dict[str, dict]] = {}
    for row in measured("drafts")["rows"]:
        engines.setdefault(row["name"], {})[row["prompts"].removesuffix(".jsonl")] = row
    return engines


def drafts() -> Table:
    engines = _by_engine_and_job()
    yield "Decode, tokens a second", *_JOBS.values()
    for name, rows in engines.items():
        yield name, *(spread(rows[job]["decode_tok_s"]) if job in rows else "" for job in _JOBS)


def draft_gains() -> Table:
    engines = _by_engine_and_job()
    yield "Speed with lookup over none", *_JOBS.values()
    for name, plain in engines.items():
        if drafted := engines.get(f"{name}, lookup"):
            speeds = (
                [rows[job]["decode_tok_s"]["median"] for job in _JOBS if job in rows]
                for rows in (drafted, plain)
            )
            yield name, *(f"{ours / base:.2f}" for ours, base in zip(*speeds, strict=True))


def soak() -> Table:
    counts = {
        "Requests": "requests",
        "Tokens compared": "tokens",
        "Drafts checked": "drafted_tokens",
        "Drafts accepted": "accepted_tokens",
        "Pages reallocated": "reallocations",
        "Faults injected": "injected",
        "Faults reported": "caught",
    }
    yield "Family", "`on_fault`", *counts
    for model, result in (("Granite", "soak"), ("Kimi Linear", "soak_recurrent")):
        for policy, tally in measured(result)["by_policy"].items():
            yield model, f"`{policy}`", *(f"{tally[count]:,}" for count in counts.values())
