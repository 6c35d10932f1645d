"""Traces in Mooncake's format, which name each block of a prompt, and what a cache would find in them."""

import bisect
import functools
import os
from array import array
from collections import OrderedDict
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
        self.prefixes: list[list[int]] = []  # for each request, the number of each of its whole blocks
        for index, request in enumerate(requests):
            prefixes = [-1]
            for block in request.blocks[: request.prompt_tokens // BLOCK_TOKENS]:
                prefixes.append(numbers.setdefault((prefixes[-1], block), len(numbers)))
            self.prefixes.append(prefixes[1:])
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


class SnapshotHits(TraceHits):
    """The same for a model with recurrent layers, where a hit must also end at a snapshot of their state.

    Snapshots are taken where `mkd.scheduler.snapshots` takes them. That depends on what was hit, so each size
    of cache needs a pass of its own.
    """

    def __init__(self, requests: Sequence[Traced], tokens_a_snapshot: int, interval: int) -> None:
        """A cache keeps one for every `tokens_a_snapshot`, and a prompt leaves one every `interval`."""
        super().__init__(requests)
        self._tokens_a_snapshot, self._interval = tokens_a_snapshot, ceil_div(interval, BLOCK_TOKENS)
        self._replayed = functools.cache(self._replay)
        _, snapshots = self._replay(self.distinct_tokens * tokens_a_snapshot)
        self.distinct_tokens = max(self.distinct_tokens, snapshots * tokens_a_snapshot)

    def by_request(self, cache_tokens: int) -> np.ndarray:
        return self._replayed(min(cache_tokens, self.distinct_tokens))[0]

    def _replay(self, cache_tokens: int) -> tuple[np.ndarray, int]:
        """Each request's hit, and how many snapshots are left at the end."""
        kept: OrderedDict[int, None] = OrderedDict()
        hits = []
        with_pages = super().by_request(cache_tokens) // BLOCK_TOKENS
        for prefixes, seen_before in zip(self.prefixes, with_pages.tolist(), strict=True):
            start = next((end for end in range(seen_before, 0, -1) if prefixes[end - 1] in kept), 0)
            hits.append(start * BLOCK_TOKENS)
            for end in sorted(
                {*range(start, len(prefixes), self._interval), seen_before, len(prefixes)} - {0}
            ):
                kept[prefixes[end - 1]] = None
                kept.move_to_end(prefixes[end - 1])
            while len(kept) > cache_tokens // self._tokens_a_snapshot:
                kept.popitem(last=False)
        return np.array(hits), len(kept)
