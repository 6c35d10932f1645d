"""Speed against KL, for mkd's recipes and both peers' formats: the figures, and the tables made from them."""

from typing import NamedTuple

import numpy as np

from mkd.base.display import table
from paper_figs import data
from paper_figs.data import measured
from paper_figs.tables import spread

PEERS, PEER_FORMATS = ("llama.cpp", "ik_llama.cpp"), ("Q8_0", "Q5_K_M", "Q4_K_M", "Q4_0")
OURS = {
    data.BEST: "tuned mix",
    data.ALL_INT8: "all INT8",
    data.DEFAULTS: "defaults",
    data.ALL_INT4: "all INT4",
}
RIVAL_FORMAT = "Q5_K_M"
WORKLOADS = {
    "Decode, 1 request": ("decode_tok_s", 1, 32),
    "Decode, 8 requests": ("decode_tok_s", 8, 32),
    "Decode, 32 requests": ("decode_tok_s", 32, 32),
    "Prefill of 512": ("prefill_tok_s", 1, 512),
}


class Point(NamedTuple):
    engine: str
    format: str  # in words
    kl: dict[str, float]  # with a 95% interval. A file's is llama.cpp's, whichever peer reads it.
    speeds: dict[str, dict[str, float]]  # by workload


def points() -> list[Point]:
    if data.origin(measured("formats")) != data.origin(measured("llama_cpp_kl")):
        raise ValueError("formats and llama_cpp_kl share a table, so remake them together")
    ours = {row["recipe"]: row["kl"] for row in measured("formats")["rows"]}
    found = [Point("mkd", words, ours[recipe], _speeds(f"mkd {recipe}")) for recipe, words in OURS.items()]
    return found + [
        Point(peer, format, _peer_kl(format), _speeds(f"{peer} {format}"))
        for format in PEER_FORMATS
        for peer in PEERS
    ]


def _speeds(engine: str) -> dict[str, dict[str, float]]:
    rows = {
        (row["requests"], row["context"]): row for row in measured("speed")["rows"] if row["name"] == engine
    }
    return {name: rows[requests, context][figure] for name, (figure, requests, context) in WORKLOADS.items()}


def _peer_kl(format: str) -> dict[str, float]:
    windows = measured("llama_cpp_kl")["by_window"][format]
    mean, reach = np.mean(windows["kl"]), 1.96 * np.linalg.norm(windows["kl_error"]) / len(windows["kl"])
    return {"mean": mean, "low": mean - reach, "high": mean + reach}


def headline() -> str:
    by_format = {point.format: point for point in points() if point.engine == "mkd"}
    ours = by_format[OURS[data.DEFAULTS]], by_format[OURS[data.BEST]]
    rivals = [point for point in points() if point.format == RIVAL_FORMAT]
    rows = []
    for name in WORKLOADS:
        speeds = [one.speeds[name]["median"] for one in ours] + [
            max(one.speeds[name]["median"] for one in rivals)
        ]
        rows.append([name, *(f"{speed:.0f}" for speed in speeds), f"{speeds[1] / speeds[2]:.2f}"])
    header = [*(f"mkd, {one.format}" for one in ours), f"Faster peer, {RIVAL_FORMAT}", "Tuned mix over peer"]
    return table(["Tokens a second", *header], rows)


def speed() -> str:
    rows = [[f"{point.engine}, {point.format}", *map(spread, point.speeds.values())] for point in points()]
    return table(["Tokens a second", *WORKLOADS], rows)


def _kl_of(formats: tuple[str, ...]) -> str:
    chosen = [point for point in points() if point.engine != PEERS[1] and point.format in formats]
    header = [f"{point.engine}, {point.format}" for point in chosen]
    return table(["", *header], [["KL from float32, in nats", *(f"{one.kl['mean']:.3f}" for one in chosen)]])


def headline_kl() -> str:
    return _kl_of((OURS[data.BEST], OURS[data.DEFAULTS], RIVAL_FORMAT))


def peer_kl() -> str:
    return _kl_of(PEER_FORMATS)


def _in_words(engine: str) -> str:
    name, _, format = engine.partition(" ")
    return f"{name}, {OURS.get(format, format)}"


def varied_tokens() -> str:
    by_engine: dict[str, list[str]] = {}
    for row in measured("varied_tokens")["rows"]:
        by_engine.setdefault(_in_words(row["name"]), []).append(spread(row["decode_tok_s"]))
    header = ["Tokens a second", "Decode, 8 requests", "Decode, 32 requests"]
    return table(header, [[engine, *cells] for engine, cells in by_engine.items()])


def resident() -> str:
    words = {"mkd best": "mkd, tuned mix", "mkd defaults": "mkd, defaults"}
    peaks = measured("resident")["peak_bytes"]
    header = [words.get(name) or _in_words(name) for name in peaks]
    return table(["", *header], [["Peak resident GiB", *(f"{size / 2**30:.1f}" for size in peaks.values())]])
