"""Traces in Mooncake's format, which name each block of a prompt, and what a cache would find in them."""

import bisect
import os
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mkd.base import validate
from mkd.base.arithmetic import ceil_div
from mkd.errors import OptionError, RequestError
from mkd.text.rows import cell_value, column_name, read_all

BLOCK_TOKENS = 512
LONGEST = 2**24
_FIELDS = ("timestamp", "input_length", "output_length", "hash_ids")
_LATEST_MILLISECONDS = 1e13


class Traced(NamedTuple):
    """One request. Two prompts are equal for as long as their blocks' ids are."""

    time: float  # seconds
    prompt_tokens: int
    output_tokens: int
    blocks: list[int]  # the last may be short


def is_mooncake(given: Mapping[str, Any]) -> bool:
    return any(column_name(name) in _FIELDS for name in given)


def traced(given: Mapping[str, Any]) -> Traced:
    """From a row of a file. Any other fields are labels, and change nothing."""
    fields = {column_name(name): cell_value(value) for name, value in given.items()}
    if missing := [name for name in _FIELDS if fields.get(name) is None]:
        raise RequestError(f"a row in Mooncake's format needs {', '.join(missing)}")
    prompt = validate.integer("input_length", fields["input_length"], 1, LONGEST, RequestError)
    blocks, count = fields["hash_ids"], ceil_div(prompt, BLOCK_TOKENS)
    if not (isinstance(blocks, list) and set(map(type, blocks)) <= {int}):
        raise RequestError("hash_ids must be a list of integers")
    if len(blocks) != count:
        raise RequestError(
            f"{prompt} tokens need {count} hash_ids, one for each {BLOCK_TOKENS}, and there are {len(blocks)}"
        )
    return Traced(
        validate.number("timestamp", fields["timestamp"], 0, _LATEST_MILLISECONDS, RequestError) / 1000,
        prompt,
        max(validate.integer("output_length", fields["output_length"], 0, LONGEST, RequestError), 1),
        blocks,
    )


def read_trace(path: str | os.PathLike[str]) -> list[Traced]:
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"trace must be a file's path, not {type(path).__name__}")
    return sorted(read_all(Path(path), traced), key=lambda request: request.time)


class TraceHits:
    """What every size of cache would find, if requests came one at a time and it kept whole blocks.

    It drops the least recently used, and of one prompt the last block first. Such a cache holds whatever a
    smaller one does, so one pass finds the smallest cache that would have had each block.
    """

    def __init__(self, requests: Sequence[Traced]) -> None:
        self.prompt_tokens = np.array([request.prompt_tokens for request in requests])
        numbers: dict[tuple[int, int], int] = {}  # of each prefix, by the one before it and its last id
        last_use: dict[int, int] = {}
        uses, clock = array("q"), 0  # each block's last, in order
        found = []  # for each block that was seen before: its request, and the smallest cache that has it
        for index, request in enumerate(requests):
            prefixes = [-1]
            for block in request.blocks[: request.prompt_tokens // BLOCK_TOKENS]:
                prefixes.append(numbers.setdefault((prefixes[-1], block), len(numbers)))
            places = [bisect.bisect_left(uses, last_use[one]) for one in prefixes[1:] if one in last_use]
            found += [(index, (len(uses) - place) * BLOCK_TOKENS) for place in places]
            for place in places:  # which descend
                del uses[place]
            for prefix in reversed(prefixes[1:]):
                last_use[prefix] = clock = clock + 1
                uses.append(clock)
        self._requests, self._needed = np.array(found, np.int64).reshape(-1, 2).T
        self.distinct_tokens = max(len(numbers), 1) * BLOCK_TOKENS  # a cache of so many drops nothing

    def by_request(self, cache_tokens: int) -> np.ndarray:
        found = self._requests[self._needed <= cache_tokens]
        return np.bincount(found, minlength=len(self.prompt_tokens)) * BLOCK_TOKENS

    def rate(self, cache_tokens: int) -> float:
        """Of all prompt tokens."""
        return float(self.by_request(cache_tokens).sum() / self.prompt_tokens.sum())
