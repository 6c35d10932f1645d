"""Requests as the arrays that a step takes, padded to a few fixed sizes so that compilation is bounded.

Every array is new. Dispatch is asynchronous, so a reused buffer could change under a running step.
"""

from collections.abc import Sequence

import numpy as np

from mkd.cache.table import PageTable
from mkd.model.sampler import Sampler
from mkd.scheduler.holding import DIGEST, GENERATION, PAGE, Holding
from mkd.scheduler.request import Request


def buckets(smallest: int, largest: int) -> list[int]:
    """Powers of two times `smallest`, up to the first that holds `largest`."""
    return [smallest << power for power in range(((largest - 1) // smallest).bit_length() + 1)]


def bucket_for(size: int, sizes: Sequence[int]) -> int:
    return next(bucket for bucket in sizes if bucket >= size)


def page_table(holdings: Sequence[Holding | None], count: int, rows: int, width: int) -> PageTable:
    """A table in which each holding gains `count` tokens."""
    entries = np.zeros((3, rows, width), np.uint32)
    starts, counts = np.zeros((2, rows), np.int32)
    for row, holding in enumerate(holdings):
        assert holding
        entries[:, row, : holding.entries.shape[1]] = holding.entries
        starts[row], counts[row] = holding.length, count
    return PageTable(entries[PAGE].view(np.int32), entries[GENERATION], entries[DIGEST], starts, counts)  # type: ignore[arg-type]


def sampler(requests: Sequence[Request], rows: int) -> Sampler:
    settings = Sampler.greedy(rows)
    for row, request in enumerate(requests):
        settings.forced[row] = request.next_forced
        if request.settings.temperature:
            settings.temperature[row], settings.seed[row] = request.settings.temperature, request.seed_words
            settings.top_p[row], settings.top_k[row] = request.settings.top_p, request.settings.top_k
    return settings


def padded(values: Sequence[int] | np.ndarray, size: int, dtype: type = np.int32) -> np.ndarray:
    array: np.ndarray = np.zeros(size, dtype)
    array[: len(values)] = values
    return array
