"""Benchmark results as Markdown tables, which read well in a terminal and paste into a report."""

from typing import Any

from mkd.base.display import table
from mkd.base.validate import format_bytes


def _machine(machine: dict[str, Any]) -> str:
    peak = format_bytes(machine["peak_device_bytes"] or machine["peak_host_bytes"])
    return (
        f"{machine['device']}, {machine['threads']} threads, commit {machine['commit']}; peak memory {peak}"
    )


def _speed(figure: dict[str, float]) -> str:
    return f"{figure['median']:.1f} ({figure['min']:.0f}-{figure['max']:.0f})"


def throughput(result: dict[str, Any]) -> str:
    limit = result["machine"]["bandwidth_bytes_s"]

    def cells(row: dict[str, Any]) -> list[str]:
        shown = [f"{row['requests']} x {row['context']}", row["name"]]
        if row.get("out_of_pages"):
            return [*shown, "", "out of pages"]
        shown += [_speed(row["prefill_tok_s"]), _speed(row["decode_tok_s"])]
        if "first_token_s" in row:
            gaps = (1000 * row[f"between_tokens_{p}_s"]["median"] for p in ("p50", "p95"))
            shown += [
                f"{row['decode_bytes_s']['median'] / limit:.0%}",
                f"{row['first_token_s']['median']:.2f}",
            ]
            shown.append(" / ".join(f"{gap:.1f}" for gap in gaps))
        return shown

    header = ["load", "engine", "prefill tok/s", "decode tok/s", "bandwidth", "first token s", "p50 / p95 ms"]
    lines = [table(header, [cells(row) for row in result["rows"]]), ""]
    for name, engine in result["engines"].items():
        if "weight_bytes" in engine:
            lines.append(f"{name}: {format_bytes(engine['weight_bytes'])} of decode weights")
        else:
            peak, size = result["peak_tok_s"][name], format_bytes(engine["kv_bytes"])
            lines.append(f"{name}: {engine['kv_tokens']} tokens in {size}, peak {peak:.1f} tok/s")
    if cost := result.get("fp8_relative_cost_per_token"):
        lines.append(f"At peak, a token costs {cost:.2f} times as much with FP8 KV.")
    lines.append(
        f"Medians (ranges) of {result['repeats']} runs. "
        f"Bandwidth is a fraction of the measured {limit / 1e9:.1f} GB/s."
    )
    return "\n".join([*lines, _machine(result["machine"])])


def real_prompts(result: dict[str, Any]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        accepted, drafted = (row[f"{kind}_tokens"]["median"] for kind in ("accepted", "drafted"))
        counts = f"{row['tokens_a_step']['median']:.2f}", f"{accepted:.0f} of {drafted:.0f}"
        return [row["prompts"], str(row["requests"]), row["name"], _speed(row["decode_tok_s"]), *counts]

    header = ["prompts", "at once", "engine", "decode tok/s", "tokens a step", "drafts accepted"]
    lines = [table(header, [cells(row) for row in result["rows"]]), ""]
    return "\n".join([*lines, f"Medians (ranges) of {result['repeats']} runs.", _machine(result["machine"])])


def serving(result: dict[str, Any]) -> str:
    rows = [[row["name"], _speed(row["decode_tok_s"])] for row in result["rows"]]
    summary = f"The server gives {result['server_over_engine']:.1%} of the engine's throughput."
    return "\n\n".join(
        [table(["through", "tok/s, prefill included"], rows), summary, _machine(result["machine"])]
    )


def load(result: dict[str, Any]) -> str:
    def both(figure: dict[str, float] | None, scale: float, form: str) -> str:
        return " / ".join(format(seconds * scale, form) for seconds in figure.values()) if figure else ""

    rows = [
        [
            f"{row['rate']:.3g}" if row["rate"] else "all at once",
            f"{row['requests'] - sum(row['errors'].values())} of {row['requests']}",
            f"{row['requests_s']:.2f}",
            f"{row['output_tok_s']:.1f}",
            both(row["first_token_s"], 1, ".2f"),
            both(row["between_tokens_s"], 1000, ".1f"),
        ]
        for row in result["rows"]
    ]
    header = ["arrivals/s", "served", "requests/s", "output tok/s", "first token s", "between tokens ms"]
    errors = [f"{count} failed: {error}" for row in result["rows"] for error, count in row["errors"].items()]
    notes = ["Times are p50 / p95."]
    if "trace" in result and (rate := result["rows"][0]["prefix_hit_rate"]) is not None:
        by_tier = [f"{tokens:,} from the {tier}" for tier, tokens in result.get("hit_tokens", {}).items()]
        notes.append(f"{rate:.1%} of prompt tokens hit" + (f": {', '.join(by_tier)}." if by_tier else "."))
    where = result.get("url") or _machine(result["machine"])
    return "\n".join([table(header, rows), "", *errors, *notes, f"{result['model']}; {where}"])


def integrity(result: dict[str, Any]) -> str:
    def outcomes(counts: dict[str, int]) -> str:
        return ", ".join(name if len(counts) == 1 else f"{name} {count}" for name, count in counts.items())

    def change(figure: dict[str, float]) -> str:
        return f"{figure['estimate']:+.1%} ({figure['low']:+.1%} to {figure['high']:+.1%})"

    detection = [[kind, *map(outcomes, levels.values())] for kind, levels in result["detection"].items()]
    costs = [
        [
            f"{row['requests']} x {row['context']}",
            f"{row['step_s'] * 1e3:.1f}",
            f"{row['check_device_s'] * 1e6:.0f} + {row['check_host_s'] * 1e6:.0f}",
            f"{row['check_share_of_step']:.2%}",
            change(row["throughput_change"]),
            change(row["p95_latency_change"]),
        ]
        for row in result["cost"]
    ]
    cost_header = [
        "load",
        "step ms",
        "device + host us",
        "of the step",
        "throughput (95%)",
        "p95 latency (95%)",
    ]
    parts = (
        table(["fault", "off", "tags", "full"], detection),
        table(cost_header, costs),
        _machine(result["machine"]),
    )
    return "\n\n".join(parts)
