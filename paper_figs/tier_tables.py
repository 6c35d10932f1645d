"""The tables about the prefix cache's tiers."""

import numpy as np
from scipy import stats

from mkd.bench.workload import medians_and_ranges
from paper_figs.data import Table, measured, mib, spread

SOURCES = {
    "none": "No cache",
    "pool": "The pool",
    "host memory": "Host memory",
    "folder": "A folder, in a new process",
    "folder, from disk": "The same, after dropping the page cache",
    "Redis": "Redis on loopback, in a new process",
}
TROUBLES = {
    "flip_bytes": "A bit flipped in every record",
    "cut_short": "Every record cut short",
    "swap_records": "Records under each other's names",
    "flush": "Everything deleted",
    "fill_the_disk": "The disk or the server full",
    "freeze": "Reads that never return",
    "kill": "The server killed, or the folder gone",
    "kill_a_writer": "Another writer frozen in mid-record, then `kill -9`",
}


def _spread(seconds: list[float], form: str = ".2f") -> str:
    return spread(medians_and_ranges([{"": one} for one in seconds])[""], form)


def tier_first_tokens() -> Table:
    own, peer = (measured("tiers")[name] for name in ("first_token_s", "peer_first_token_s"))
    yield "Seconds to the first token", "mkd, defaults", "Times sooner", "llama.cpp, Q5_K_M"
    for name, words in SOURCES.items():
        sooner = "" if name == "none" else f"{np.median(own['none']) / np.median(own[name]):.0f}"
        yield words, _spread(own[name]), sooner, _spread(peer[name]) if name in peer else ""


def tier_writing() -> Table:
    plain, tiered = measured("tiers")["writing"].values()
    figures = {
        "prefill_s": "The prompt's first token",
        "longest_gap_s": "The other request's longest gap",
        "later_gap_s": "Its mean gap afterwards",
    }
    yield "Median, ms", "No cache", "Host memory and a folder", "Change (95%)"
    for figure, words in figures.items():
        logs = np.log(np.divide(tiered[figure], plain[figure]))
        low, high = np.expm1(stats.t.interval(0.95, len(logs) - 1, logs.mean(), stats.sem(logs)))
        medians = (f"{1000 * np.median(one[figure]):,.1f}" for one in (plain, tiered))
        yield words, *medians, f"{np.expm1(logs.mean()):+.1%} ({low:+.1%} to {high:+.1%})"
    own = np.median(tiered["tier_threads_cpu_s"])
    share = f"{own / np.median(plain['cpu_s']):.1%} of the prefill's"
    yield "CPU time of the threads that copy and write", "", f"{1000 * own:.1f}", share


def next_turn() -> Table:
    seconds = measured("tiers")["next_turn_s"]
    yield "The next turn's first token, s", "With `prefill_replies`", "Times sooner", "An idle step, s"
    sooner = np.divide(seconds["off"], seconds["on"]).tolist()
    yield (
        _spread(seconds["off"]),
        _spread(seconds["on"]),
        _spread(sooner, ".1f"),
        _spread(seconds["idle step"]),
    )


def trace_hits() -> Table:
    rows = measured("trace_hits")["rows"]
    yield "Cache, in tokens", *(f"{row['cache_tokens']:,}" for row in rows[:-1]), "No limit"
    names = {
        "planner": "Calculated by `mkd plan`",
        "engine": "The engine",
        "from_host": "Of that, from host memory",
    }
    for figure, words in names.items():
        yield words, *(f"{row[figure]:.1%}" for row in rows)


def store_troubles() -> Table:
    folder, redis = measured("store_soak")["by_store"].values()
    rows = {words: (folder["troubles"][name], redis["troubles"][name]) for name, words in TROUBLES.items()}
    rows["5,000 requests after those"] = folder["healthy"], redis["healthy"]
    yield "A folder / Redis", "Damaged pages found", "Failed reads and writes", "Longest to a first token, s"
    for words, both in rows.items():
        forms = {"damaged_pages": "", "store_failures": "", "longest_wait_s": ".2f"}
        yield words, *(" / ".join(format(one[name], form) for one in both) for name, form in forms.items())


def store_memory() -> Table:
    result = measured("store_soak")
    yield (
        "",
        "Resident MiB after 500 requests",
        "After 5,000",
        "Most in host memory, KiB",
        "Most in the store, KiB",
    )
    for words, row in zip(("A folder", "Redis"), result["by_store"].values(), strict=True):
        most = (f"{row['most_bytes'][tier] / 1024:,.0f}" for tier in ("host", "store"))
        yield words, mib(row["resident_bytes"]["500"]), mib(row["resident_bytes"]["5000"]), *most
