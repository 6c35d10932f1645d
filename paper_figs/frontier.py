"""Speed against KL, for mkd's recipes and both peers' formats: the figures, and the tables made from them."""

from typing import NamedTuple

import numpy as np

from paper_figs import data
from paper_figs.data import Table, measured, spread

PEERS = ("llama.cpp", "ik_llama.cpp")
PEER_FORMATS = ("Q8_0", "Q5_K_M", "Q4_K_M", "Q4_0")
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
    """One engine in one format: its KL and its speeds."""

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
    mean = np.mean(windows["kl"])
    reach = 1.96 * np.linalg.norm(windows["kl_error"]) / len(windows["kl"])
    return {"mean": mean, "low": mean - reach, "high": mean + reach}


def headline() -> Table:
    by_format = {point.format: point for point in points() if point.engine == "mkd"}
    ours = by_format[OURS[data.DEFAULTS]], by_format[OURS[data.BEST]]
    rivals = [point for point in points() if point.format == RIVAL_FORMAT]
    header = [*(f"mkd, {one.format}" for one in ours), f"Faster peer, {RIVAL_FORMAT}", "Tuned mix over peer"]
    yield "Tokens a second", *header
    for name in WORKLOADS:
        defaults, tuned = (one.speeds[name]["median"] for one in ours)
        rival = max(one.speeds[name]["median"] for one in rivals)
        yield name, f"{defaults:.0f}", f"{tuned:.0f}", f"{rival:.0f}", f"{tuned / rival:.2f}"


def speed() -> Table:
    yield "Tokens a second", *WORKLOADS
    for point in points():
        yield f"{point.engine}, {point.format}", *map(spread, point.speeds.values())


def _kl_of(formats: tuple[str, ...]) -> Table:
    chosen = [point for point in points() if point.engine != PEERS[1] and point.format in formats]
    yield "", *(f"{point.engine}, {point.format}" for point in chosen)
    yield "KL from float32, in nats", *(f"{point.kl['mean']:.3f}" for point in chosen)


def headline_kl() -> Table:
    return _kl_of((OURS[data.BEST], OURS[data.DEFAULTS], RIVAL_FORMAT))


def peer_kl() -> Table:
    return _kl_of(PEER_FORMATS)


def _in_words(engine: str) -> str:
    name, _, format = engine.partition(" ")
    return f"{name}, {OURS.get(format, format)}"


def varied_tokens() -> Table:
    by_engine: dict[str, list[str]] = {}
    for row in measured("varied_tokens")["rows"]:
        by_engine.setdefault(_in_words(row["name"]), []).append(spread(row["decode_tok_s"]))
    yield "Tokens a second", "Decode, 8 requests", "Decode, 32 requests"
    for engine, cells in by_engine.items():
        yield engine, *cells


def resident() -> Table:
    words = {"mkd best": "mkd, tuned mix", "mkd defaults": "mkd, defaults"}
    peaks = measured("resident")["peak_bytes"]
    yield "", *(words.get(name) or _in_words(name) for name in peaks)
    yield "Peak resident GiB", *(f"{size / 2**30:.1f}" for size in peaks.values())
