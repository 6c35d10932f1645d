"""When requests arrive, and how long they are: drawn at random, or read from a trace."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mkd.base import validate
from mkd.base.arithmetic import ceil_div
from mkd.errors import OptionError, RequestError
from mkd.memory.trace import BLOCK_TOKENS, LONGEST, Traced, is_mooncake, traced
from mkd.text.rows import read_all

_FIELDS = ("time", "prompt", "prompt_tokens", "output_tokens")
# A block of fewer random tokens would too often equal another by chance.
SCALES = (1, 2, 4, 8, 16, 32, 64, 128)
_LATEST_SECONDS = 1e10


class Arrival(NamedTuple):
    """One request of a load test, and when it is due."""

    time: float  # seconds after the first
    prompt: str | list[int] | np.ndarray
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


def read_trace(path: Path) -> list[TraceRow | Traced]:
    """JSONL in Mooncake's format, or with `time`, `output_tokens`, and `prompt` or `prompt_tokens`."""
    rows = read_all(path, lambda given: traced(given) if is_mooncake(given) else _trace_row(given))
    return sorted(rows, key=lambda row: row.time)


def check_scale(rows: Sequence[TraceRow | Traced], scale: int) -> None:
    if scale not in SCALES:
        raise OptionError(f"--scale must be one of {', '.join(map(str, SCALES))}, not {scale}")
    if scale > 1 and any(isinstance(row, TraceRow) and not isinstance(row.prompt, int) for row in rows):
        raise OptionError("--scale cannot shorten prompts that the trace spells out")


def from_trace(
    rows: Sequence[TraceRow | Traced], vocab: int, seed: int, scale: int = 1, speed: float = 1
) -> list[Arrival]:
    """Lengths are divided by `scale`, blocks' too, and times by `speed`. Equal blocks get equal tokens."""
    rng, arrivals = np.random.default_rng(seed), []
    blocks = defaultdict[int, np.ndarray](
        lambda: rng.integers(vocab, size=BLOCK_TOKENS // scale, dtype=np.uint32)
    )
    for row in rows:
        prompt: str | list[int] | np.ndarray
        if isinstance(row, Traced):
            prompt = np.concatenate([blocks[id] for id in row.blocks])[: ceil_div(row.prompt_tokens, scale)]
        elif isinstance(row.prompt, int):
            prompt = rng.integers(vocab, size=ceil_div(row.prompt, scale)).tolist()
        else:
            prompt = row.prompt
        arrivals.append(
            Arrival((row.time - rows[0].time) / speed, prompt, ceil_div(row.output_tokens, scale))
        )
    return arrivals


def _trace_row(given: dict) -> TraceRow:
    validate.known_names("field", given, _FIELDS, RequestError)
    if ("prompt" in given) == ("prompt_tokens" in given):
        raise RequestError("a row needs exactly one of prompt and prompt_tokens")
    prompt = given.get("prompt")
    if "prompt_tokens" in given:
        prompt = validate.integer("prompt_tokens", given["prompt_tokens"], 1, LONGEST, RequestError)
    elif not (isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) == {int})):
        raise RequestError("prompt must be text or token ids")
    return TraceRow(
        validate.number("time", given.get("time"), 0, _LATEST_SECONDS, RequestError),
        prompt,
        validate.integer("output_tokens", given.get("output_tokens"), 1, LONGEST, RequestError),
    )
