"""The tables of docs/pools.md."""

import numpy as np
from scipy import stats

from mkd.base.display import table
from paper_figs.data import measured
from paper_figs.tables import spread

TROUBLES = {
    "kill_in_mid_transfer": "`kill -9` of one in mid-transfer, then a restart",
    "freeze": "One frozen in mid-transfer",
    "damage_bytes": "A bit of a transfer changed",
    "cancel_at_each_stage": "Cancels at each stage",
}


def long_prompt() -> str:
    names = {"shared": "One device", "budget": "One device, `prefill_budget=32`", "apart": "Two devices"}
    rows = [
        [
            names[name],
            spread(row["tokens"], ".0f"),
            spread(row["p95_s"], ".0f", 1000),
            spread(row["p95_over_quiet"], ".1f"),
            spread(row["prefill_s"], ".1f"),
        ]
        for name, row in measured("pools")["long_prompt"].items()
    ]
    return table(
        ["", "Its tokens meanwhile", "Its p95 gap, ms", "Over the quiet p95", "The prefill, s"], rows
    )


def idle() -> str:
    rows = [
        [requests, *(spread(share, ".1%") for share in modes.values())]
        for requests, modes in measured("idle")["idle"].items()
    ]
    return table(["Requests", "Idle with `overlap=False`", "Idle with overlap"], rows)


def overlap() -> str:
    rows = [
        [requests, *(spread(mode["decode_tok_s"], ".0f") for mode in modes.values())]
        for requests, modes in measured("pools")["decode"].items()
    ]
    return table(["Requests", "Tokens a second with `overlap=False`", "With overlap"], rows)


def short_prompts() -> str:
    rows = [
        [name.capitalize(), spread(row["seconds"], ".2f")]
        for name, row in measured("pools")["short_prompts"].items()
    ]
    return table(["32 prompts of 32 tokens", "Seconds"], rows)


def load_latency() -> str:
    def both(figure: dict, scale: float, form: str) -> str:
        return " / ".join(format(seconds * scale, form) for seconds in figure.values())

    series = measured("load")["series"]
    rows = [
        [
            f"{row['rate']:g}",
            name,
            f"{row['output_tok_s']:.1f}",
            both(row["first_token_s"], 1, ".1f"),
            both(row["between_tokens_s"], 1000, ".0f"),
        ]
        for at_one_rate in zip(*series.values(), strict=True)
        for name, row in zip(series, at_one_rate, strict=True)
    ]
    return table(["Arrivals a second", "Pools", "Output tok/s", "First token, s", "Between tokens, ms"], rows)


def check_under_load() -> str:
    rows = []
    for name, figure in {
        "Time to first token": "first_token_s",
        "Time between tokens": "between_tokens_s",
    }.items():
        off, full = (
            np.array([pair[level][figure]["p95"] for pair in measured("load")["check"]])
            for level in ("off", "full")
        )
        logs = np.log(full / off)
        low, high = np.expm1(stats.t.interval(0.95, len(logs) - 1, logs.mean(), stats.sem(logs)))
        change = f"{np.expm1(logs.mean()):+.1%} ({low:+.1%} to {high:+.1%})"
        rows.append([name, *(f"{np.exp(np.log(p95s).mean()) * 1000:,.0f}" for p95s in (off, full)), change])
    return table(["p95 of", "`off`, ms", "`full`, ms", "Change (95%)"], rows)


def cluster() -> str:
    def ended(tally: dict) -> list[str]:
        return [f"{tally.get(reason, 0):,}" for reason in ("length", "cancelled", "aborted")]

    result = measured("cluster")
    rows = [
        [TROUBLES[name], *ended(row["ended"]), str(row["failed_attempts"])]
        for name, row in result["troubles"].items()
    ]
    rows.append(["The long run after those", *ended(result["ended"]), ""])
    return table(["What happens", "Right", "Cancelled", "Failed", "Attempts repeated"], rows)


def cluster_memory() -> str:
    readings = list(measured("cluster")["resident_bytes"].items())
    shown = [readings[0], readings[len(readings) // 2 - 1], readings[-1]]
    rows = [
        [name.capitalize(), *(f"{by_name[name] / 2**20:,.0f}" for _, by_name in shown)]
        for name in readings[0][1]
    ]
    return table(["Resident MiB after requests", *(f"{int(count):,}" for count, _ in shown)], rows)
