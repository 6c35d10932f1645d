"""The tables about keeping prefill and decode apart."""

import numpy as np
from scipy import stats

from paper_figs.data import Table, measured, mib, spread

TROUBLES = {
    "kill_in_mid_transfer": "`kill -9` of one in mid-transfer, then a restart",
    "freeze": "One frozen in mid-transfer",
    "damage_bytes": "A bit of a transfer changed",
    "cancel_at_each_stage": "Cancels at each stage",
}


def long_prompt() -> Table:
    names = {"shared": "One device", "budget": "One device, `prefill_budget=32`", "apart": "Two devices"}
    yield "", "Its tokens meanwhile", "Its p95 gap, ms", "Over the quiet p95", "The prefill, s"
    for name, row in measured("pools")["long_prompt"].items():
        gaps = spread(row["p95_s"], scale=1000), spread(row["p95_over_quiet"], ".1f")
        yield names[name], spread(row["tokens"]), *gaps, spread(row["prefill_s"], ".1f")


def idle() -> Table:
    yield "Requests", "Idle with `overlap=False`", "Idle with overlap"
    for requests, modes in measured("idle")["idle"].items():
        yield requests, *(spread(fraction, ".1%") for fraction in modes.values())


def overlap() -> Table:
    yield "Requests", "Tokens a second with `overlap=False`", "With overlap"
    for requests, modes in measured("pools")["decode"].items():
        yield requests, *(spread(mode["decode_tok_s"]) for mode in modes.values())


def short_prompts() -> Table:
    yield "32 prompts of 32 tokens", "Seconds"
    for name, row in measured("pools")["short_prompts"].items():
        yield name.capitalize(), spread(row["seconds"], ".2f")


def scoring() -> Table:
    yield "Model", "Seconds to generate", "Seconds to score", "Times as fast"
    for name, row in measured("scoring")["models"].items():
        seconds = spread(row["generate_s"], ".2f"), spread(row["score_s"], ".2f")
        yield name.partition("/")[2], *seconds, spread(row["ratio"], ".1f")


def load_latency() -> Table:
    series = measured("load")["series"]
    yield "Arrivals a second", "Pools", "Output tok/s", "First token, s", "Between tokens, ms"
    for at_one_rate in zip(*series.values(), strict=True):
        for name, row in zip(series, at_one_rate, strict=True):
            first = " / ".join(f"{seconds:.1f}" for seconds in row["first_token_s"].values())
            between = " / ".join(f"{seconds * 1000:.0f}" for seconds in row["between_tokens_s"].values())
            yield f"{row['rate']:g}", name, f"{row['output_tok_s']:.1f}", first, between


def check_under_load() -> Table:
    pairs = measured("load")["check"]
    figures = {"Time to first token": "first_token_s", "Time between tokens": "between_tokens_s"}
    yield "p95 of", "`off`, ms", "`full`, ms", "Change (95%)"
    for name, figure in figures.items():
        off, full = (np.array([pair[level][figure]["p95"] for pair in pairs]) for level in ("off", "full"))
        logs = np.log(full / off)
        low, high = np.expm1(stats.t.interval(0.95, len(logs) - 1, logs.mean(), stats.sem(logs)))
        change = f"{np.expm1(logs.mean()):+.1%} ({low:+.1%} to {high:+.1%})"
        yield name, f"{stats.gmean(off) * 1000:,.0f}", f"{stats.gmean(full) * 1000:,.0f}", change


def cluster() -> Table:
    def ended(tally: dict) -> list[str]:
        return [f"{tally.get(reason, 0):,}" for reason in ("length", "cancelled", "aborted")]

    result = measured("cluster")
    yield "What happens", "Right", "Cancelled", "Failed", "Attempts repeated"
    for name, row in result["troubles"].items():
        yield TROUBLES[name], *ended(row["ended"]), row["failed_attempts"]
    yield "The long run after those", *ended(result["ended"]), ""


def cluster_memory() -> Table:
    readings = list(measured("cluster")["resident_bytes"].items())
    shown = [readings[0], readings[len(readings) // 2 - 1], readings[-1]]
    yield "Resident MiB after requests", *(f"{int(count):,}" for count, _ in shown)
    for name in readings[0][1]:
        yield name.capitalize(), *(mib(by_name[name]) for _, by_name in shown)
