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


def tool_calls() -> str:
    by_metric: dict[str, list[str]] = {}
    for row in measured("tool_calls")["rows"]:
        cells = by_metric.setdefault(row["metric"].capitalize(), [str(row["items"])])
        if row["difference"]:
            cells.append(
                f"{row['score']['mean']:.1%}; {interval(row['difference'], '{:+.1%}')}".replace("%", "")
            )
        else:
            cells.append(interval(row["score"], "{:.1%}").replace("%", ""))
    header = ["Replies", "Cases", "FP8, BF16 KV", "FP8, FP8 KV", "INT4, FP8 KV"]
    return table(header, [[metric, *cells] for metric, cells in by_metric.items()])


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
