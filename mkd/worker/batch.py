"""A plan's rows as the arrays that a step takes, padded to a few fixed sizes so that compilation is bounded.

Every array is new. Dispatch is asynchronous, so a reused buffer could change under a running step.
"""

from collections.abc import Sequence

import numpy as np

from mkd.cache.table import PageTable
from mkd.model.sampler import Sampler
from mkd.scheduler.plans import Row
from mkd.worker import crossing


def words(rows: Sequence[Row], table: PageTable, chunk: int) -> np.ndarray:
    """All that a step is sent, with as many rows as `table` has."""
    height = len(table.starts)
    inputs = crossing.upload(table, sampler(rows, height), tokens(rows, height, chunk))
    return crossing.with_flags(inputs, padded([row.wants_logits for row in rows], height, np.uint32))


def page_table(rows: Sequence[Row], height: int, width: int) -> PageTable:
    def stacked(lines: list[memoryview]) -> np.ndarray:
        words = bytearray().join(line.tobytes().ljust(4 * width, b"\0") for line in lines)
        return np.frombuffer(words.ljust(4 * width * height, b"\0"), np.uint32).reshape(height, width)

    pages = stacked([row.pages for row in rows])
    generations = stacked([row.generations for row in rows])
    digests = stacked([row.digests for row in rows])
    starts = padded([row.start for row in rows], height, np.int32)
    counts = padded([len(row.tokens) for row in rows], height, np.int32)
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
