"""A plan's rows as the arrays that a step takes, padded to a few fixed sizes so that compilation is bounded.

Every array is new. Dispatch is asynchronous, so a reused buffer could change under a running step.
"""

from collections.abc import Sequence

import numpy as np

from mkd.cache.table import PageTable
from mkd.model.sampler import Sampler
from mkd.scheduler.plans import Row


def page_table(rows: Sequence[Row], height: int, width: int) -> PageTable:
    pages, generations, digests = np.zeros((3, height, width), np.uint32)
    starts, counts = np.zeros((2, height), np.int32)
    for index, row in enumerate(rows):
        pages[index, : len(row.pages)] = row.pages
        generations[index, : len(row.generations)] = row.generations
        digests[index, : len(row.digests)] = row.digests
        starts[index], counts[index] = row.start, len(row.tokens)
    return PageTable(pages.view(np.int32), generations, digests, starts, counts)  # type: ignore[arg-type]


def tokens(rows: Sequence[Row], height: int, chunk: int) -> np.ndarray:
    inputs = np.zeros((height, chunk), np.int32)
    for index, row in enumerate(rows):
        inputs[index, : len(row.tokens)] = row.tokens
    return inputs


def sampler(rows: Sequence[Row], height: int) -> Sampler:
    arrays = Sampler.greedy(height)
    for index, row in enumerate(rows):
        arrays.forced[index] = row.forced
        if row.draw:
            arrays.temperature[index], arrays.seed[index] = row.draw.temperature, row.draw.seed
            arrays.top_p[index], arrays.top_k[index] = row.draw.top_p, row.draw.top_k
    return arrays


def padded(values: Sequence[int], size: int, dtype: type) -> np.ndarray:
    array: np.ndarray = np.zeros(size, dtype)
    array[: len(values)] = values
    return array
