"""When requests arrive, and how long they are: drawn at random, or read from a trace."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from mkd.base import validate
from mkd.errors import RequestError
from mkd.text.rows import read_all

_FIELDS = ("time", "prompt", "prompt_tokens", "output_tokens")
_LONGEST = 2**24
_LATEST_SECONDS = 1e10


class Arrival(NamedTuple):
    """One request of a load test, and when it is due."""

    time: float  # seconds after the first
    prompt: str | list[int]
    output_tokens: int


def poisson(
    rate: float, count: int, prompt_tokens: int, output_tokens: int, vocab: int, seed: int
) -> list[Arrival]:
    """A seed gives the same requests at every rate, with their gaps stretched to average 1 / rate."""
    rng = np.random.default_rng(seed)
    gaps = rng.exponential(size=count)
    times = (np.cumsum(gaps) - gaps[0]) / gaps.mean() / rate
    prompts = rng.integers(vocab, size=(count, prompt_tokens)).tolist()
    return [
        Arrival(time, prompt, output_tokens) for time, prompt in zip(times.tolist(), prompts, strict=True)
    ]


class TraceRow(NamedTuple):
    """One line of a trace, whose prompt may be given only by its length."""

    time: float
    prompt: str | list[int] | int  # or its length
    output_tokens: int


def read_trace(path: Path) -> list[TraceRow]:
    """JSONL. A row has `time`, `output_tokens`, and `prompt` or `prompt_tokens`."""
    return sorted(read_all(path, _trace_row), key=lambda row: row.time)


def from_trace(rows: list[TraceRow], vocab: int, seed: int) -> list[Arrival]:
    rng = np.random.default_rng(seed)
    arrivals = []
    for time, prompt, output_tokens in rows:
        if isinstance(prompt, int):
            prompt = rng.integers(vocab, size=prompt).tolist()
        arrivals.append(Arrival(time - rows[0].time, prompt, output_tokens))
    return arrivals


def _trace_row(given: dict) -> TraceRow:
    validate.known_names("field", given, _FIELDS, RequestError)
    if ("prompt" in given) == ("prompt_tokens" in given):
        raise RequestError("a row needs exactly one of prompt and prompt_tokens")
    prompt = given.get("prompt")
    if "prompt_tokens" in given:
        prompt = validate.integer("prompt_tokens", given["prompt_tokens"], 1, _LONGEST, RequestError)
    elif not (isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) == {int})):
        raise RequestError("prompt must be text or token ids")
    return TraceRow(
        validate.number("time", given.get("time"), 0, _LATEST_SECONDS, RequestError),
        prompt,
        validate.integer("output_tokens", given.get("output_tokens"), 1, _LONGEST, RequestError),
    )
