"""The tables of KL, accuracy and valid tool calls."""

import mkd
from mkd.bench.shapes import GRANITE
from paper_figs import data
from paper_figs.data import Table, cache_words, interval, measured, mib

_PACKINGS = {
    "ct-fp8-channel": "compressed-tensors FP8, by channel",
    "ct-int8-channel": "compressed-tensors INT8, by channel",
    "ct-int4-zeros": "compressed-tensors INT4, with zero points",
    "ct-nvfp4": "compressed-tensors NVFP4",
    "gptq-ordered": "GPTQ, in activation order",
    "awq": "AWQ",
    "modelopt-fp8": "ModelOpt FP8",
}
_TOOL_RECIPES = {
    "fp8": "FP8, BF16 KV",
    "fp8/fp8,kv=fp8": "FP8, FP8 KV",
    "fp8/int4,kv=bf16": "INT4, BF16 KV",
    "fp8/int4,kv=fp8": "INT4, FP8 KV (the default)",
    "granite-best.toml": "The tuned mix",
}


def extending() -> Table:
    yield "In decode", "KL (95%)", "Weights, MiB", "KV tokens in a GiB"
    for row in measured("extending")["rows"]:
        size = mib(row["weight_bytes"])
        if row["weight_bytes_are_nominal"]:
            size += " (nominal)"
        yield row["recipe"], interval(row["kl"], ".4f"), size, f"{row['kv_tokens_per_gib']:,}"


def formats() -> Table:
    yield "Prefill/decode", "KL (95%)", "KL p99", "Same top token", "Perplexity", "Decode MiB"
    for row in measured("formats")["rows"]:
        yield (
            f"`{row['recipe']}`",
            interval(row["kl"], ".3f"),
            f"{row['kl_p99']:.2f}",
            f"{row['same_top_token']:.1%}",
            f"{row['perplexity']:.2f}",
            mib(row["weight_bytes"]),
        )


def packed() -> Table:
    yield "Checkpoint", "KL from transformers, in nats"
    for kind, kl in measured("packed")["kl"].items():
        yield _PACKINGS[kind], f"{kl:.0e}"


def exports() -> Table:
    result = measured("exports")
    yield "Export", "Result"
    for kv, kl in result["kl"].items():
        floor = result["kl_between_backends"][kv]
        yield (
            f"Calibrated SmolLM2 in transformers, with {kv.upper()} KV",
            f"KL from mkd of {kl:.1e}; mkd's two CPU backends differ by {floor:.1e}",
        )
    for recipe, is_same in result["is_identical"].items():
        yield f"Granite at `{recipe}`, read back by mkd", "Identical logits" if is_same else "Other logits"


def integer_formats() -> Table:
    words = [("Exact", cache) for cache in ("INT8", "INT8 keys, INT4 values", "INT4", "INT4, calibrated")]
    words += [("INT8", "Exact")]
    words += [
        (f"{some}, INT8 rest", "INT8") for some in ("INT4 experts", "UINT4 experts", "INT4 gate and up")
    ]
    yield "Decode's weights", "Its cache", "KL (95%)", "Weights, MiB", "KV tokens in a GiB"
    for names, row in zip(words, measured("integer_formats")["rows"], strict=True):
        yield *names, interval(row["kl"], ".4f"), mib(row["weight_bytes"]), f"{row['kv_tokens_per_gib']:,}"


def position() -> Table:
    wide, narrow = (row["kl_by_position"] for row in measured("position")["rows"])
    yield "Prompt tokens", "BF16 KV", "FP8 KV"
    for at in wide:
        yield at, interval(wide[at], ".4f"), interval(narrow[at], ".4f")


def recent() -> Table:
    results = {kind: measured(f"recent_{kind}")["rows"] for kind in ("prose", "chat", "code")}
    fp8, *others = (cache_words(row["recipe"]) for row in results["prose"])
    yield "Text", "Context", f"KL of {fp8}", *others
    for kind, (first, *rows) in results.items():
        for at, kl in first["kl_by_position"].items():
            ratios = (interval(row["kl_ratio_by_position"][at], ".2f") for row in rows)
            yield kind, f"{int(at):,}", interval(kl, ".4f"), *ratios


def recent_capacity() -> Table:
    caches = {"BF16": ("bf16", 0), "FP8": ("fp8", 0), "INT4": ("int4", 0), "INT4, 128 recent": ("int4", 128)}
    yield "Planned tokens over BF16's", *caches
    for context in (2048, 8192, 32768):
        plans = [mkd.plan(GRANITE, kv=kv, kv_recent=wide, context=context) for kv, wide in caches.values()]
        yield f"Requests of {context:,}", *(f"{plan.kv_tokens / plans[0].kv_tokens:.2f}" for plan in plans)


def needle() -> Table:
    yield "Context", "Decode's cache", "Exact", "Difference, points", "Log-probability less FP8's"
    for row in measured("needle")["rows"]:
        if row["depth"] is None:
            exact, change = row["exact_difference"], row["logprob_difference"]
            changes = [interval(exact, "+.0f", scale=100), interval(change, "+.2f")] if exact else ["", ""]
            found = interval(row["exact"], ".0f", scale=100)
            yield f"{row['context']:,}", cache_words(row["recipe"]), found, *changes


def recent_tool_calls() -> Table:
    return tool_calls("recent_tool_calls")


def calibration() -> Table:
    yield "Held out", "Tokens", "Plain KL", "Calibrated KL", "Paired change (95%)", "Relative"
    for kind in ("prose", "chat", "code"):
        result = measured(f"best_{kind}")
        plain, fitted = (row["kl"]["mean"] for row in result["rows"])
        change = interval(data.paired_kl_change(result), "+.3f")
        relative = f"{fitted / plain - 1:+.0%}"
        yield kind, f"{result['tokens']:,}", f"{plain:.3f}", f"{fitted:.3f}", change, relative


def tasks() -> Table:
    def with_difference(row: dict) -> str:
        return f"{row['score']['mean'] * 100:.1f}; {interval(row['difference'], '+.1f', scale=100)}"

    yield "Task", "Items", *data.TASK_RECIPES.values()
    for first, *others in zip(*map(data.task_rows, data.TASK_RECIPES), strict=True):
        score = interval(first["score"], ".1f", scale=100)
        yield first["task"], first["items"], score, *map(with_difference, others)


def agents() -> Table:
    by_precision = measured("agents")["results"]
    yield "Calls that went right", *by_precision
    for kind in next(iter(by_precision.values())):
        columns = [kinds[kind] for kinds in by_precision.values()]
        yield kind, *(f"{sum(one['ok'] for one in calls)} of {len(calls)}" for calls in columns)


def tool_calls(result: str = "tool_calls") -> Table:
    by_recipe: dict[str, list[str]] = {}
    for row in measured(result)["rows"]:
        cells = by_recipe.setdefault(
            row["recipe"], [_TOOL_RECIPES.get(row["recipe"]) or cache_words(row["recipe"])]
        )
        difference = interval(row["difference"], "+.1f", scale=100) if row["difference"] else ""
        cells += [f"{round(row['score']['mean'] * row['items'])} of {row['items']}", difference]
    yield "Decode", "Valid", "Difference", "As expected", "Difference"
    yield from by_recipe.values()


def held_tool_calls() -> Table:
    return tool_calls("held_tool_calls")
