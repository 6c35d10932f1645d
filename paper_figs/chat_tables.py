"""The tables about tool calls, schemas and hostile clients."""

from mkd.base.display import table
from mkd.evaluate.reports import interval
from paper_figs.data import measured


def agents() -> str:
    by_precision = measured("agents")["results"]
    rows: dict[str, list[str]] = {}
    for kinds in by_precision.values():
        for name, results in kinds.items():
            rows.setdefault(name, [name]).append(f"{sum(one['ok'] for one in results)} of {len(results)}")
    return table(["Calls that went right", *by_precision], list(rows.values()))


_RECIPES = {
    "fp8": "FP8, BF16 KV",
    "fp8/fp8,kv=fp8": "FP8, FP8 KV",
    "fp8/int4,kv=bf16": "INT4, BF16 KV",
    "fp8/int4,kv=fp8": "INT4, FP8 KV (the default)",
    "granite-best.toml": "The tuned mix",
}


def tool_calls() -> str:
    return _calls("tool_calls")


def held_tool_calls() -> str:
    return _calls("held_tool_calls")


def _calls(result: str) -> str:
    by_recipe: dict[str, list[str]] = {}
    for row in measured(result)["rows"]:
        cells = by_recipe.setdefault(row["recipe"], [_RECIPES[row["recipe"]]])
        difference = interval(row["difference"], "{:+.1%}").replace("%", "") if row["difference"] else ""
        cells += [f"{round(row['score']['mean'] * row['items'])} of {row['items']}", difference]
    return table(["Decode", "Valid", "Difference", "As expected", "Difference"], list(by_recipe.values()))


def hostile() -> str:
    def waits(seconds: dict[str, float]) -> str:
        return f"{1000 * seconds['median']:.0f} / {1000 * seconds['max']:.0f}"

    rows = [
        [name, waits(row["health"]), waits(row["small_call"]), str(row["growth_mib"])]
        for name, row in measured("hostile")["rows"].items()
    ]
    return table(
        ["Hostile client", "`/health`, median / worst ms", "Small call, ms", "Peak growth, MiB"], rows
    )
