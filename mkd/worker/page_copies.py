"""Whole pages as the prefix cache needs them: their checksums, and copies to and from host memory."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from mkd.base import jax_settings
from mkd.config import Phase
from mkd.scheduler.allocator import Lease
from mkd.scheduler.sizes import Sizes
from mkd.scheduler.work import padded
from mkd.tiers.page import SavedPage
from mkd.worker.device_cache import DeviceCache
from mkd.worker.workers import Workers

# Every call is padded to so many pages, so that each is compiled once. A slot of state is large enough alone.
_BATCH_PAGES = {"cpu": 4, "accelerator": 16}


class PageCopies:
    """The prefix cache's `PageAccess`."""

    def __init__(self, workers: Workers, sizes: Sizes) -> None:
        self._workers, self._sizes, self._meter = workers, sizes, workers.meter
        platform = workers.prefill.weights.setup.platform
        self._batch_pages = _BATCH_PAGES["cpu" if platform == "cpu" else "accelerator"]

    @functools.cached_property
    @jax_settings.standalone
    def page_bytes(self) -> list[int]:
        """Of the prefill pool, for each cache group."""
        groups = range(len(self._sizes.prefill_groups))
        return [sum(map(_bytes_of, self._cache("prefill", group).page_shapes(group))) for group in groups]

    @jax_settings.standalone
    def checksums(self, phase: Phase, group: int, pages: Sequence[int]) -> list[Callable[[], int]]:
        cache, checksums = self._cache(phase, group), list[Callable[[], int]]()
        for count, ids in self._batches(phase, group, pages):
            on_device = self._meter.noting_compilations(functools.partial(cache.checksums, group, ids))
            on_device.copy_to_host_async()
            checksums += [functools.partial(_word, on_device, index) for index in range(count)]
        return checksums

    @jax_settings.standalone
    def copy_out(self, group: int, pages: Sequence[int]) -> Callable[[], list[SavedPage]]:
        cache = self._cache("prefill", group)
        batches = [
            (count, *self._meter.noting_compilations(functools.partial(cache.copy_out, group, ids)))
            for count, ids in self._batches("prefill", group, pages)
        ]
        return functools.partial(_saved_pages, batches)

    @jax_settings.standalone
    def copy_in(self, group: int, pages: Sequence[SavedPage], leases: Sequence[Lease]) -> None:
        size = self._batch_size("prefill", group)
        for first in range(0, len(pages), size):
            batch = slice(first, first + size)
            self._copy_batch_in(group, pages[batch], leases[batch])

    @jax_settings.standalone
    def warm_up(self, with_copies: bool) -> None:
        pools: dict[Phase, int] = {"prefill": self._sizes.prefill_pages, "decode": self._sizes.decode_pages}
        for phase in filter(pools.get, pools):
            for group in range(len(self._sizes.groups(phase))):
                self.checksums(phase, group, [0])
        if with_copies:
            for group in range(len(self._sizes.prefill_groups)):
                self.copy_out(group, [0])()
                self._copy_batch_in(group, [], [])

    def _copy_batch_in(self, group: int, pages: Sequence[SavedPage], leases: Sequence[Lease]) -> None:
        cache, arrays, start = self._cache("prefill", group), [], 0
        size = self._batch_size("prefill", group)
        for shape in cache.page_shapes(group):
            by_page = np.zeros((size, _bytes_of(shape)), np.uint8)
            for row, page in zip(by_page, pages, strict=False):
                row[:] = page.data[start : start + len(row)]
            arrays.append(by_page.view(shape.dtype).reshape(size, *shape.shape))
            start += _bytes_of(shape)
        stamps = np.zeros((size, 2), np.uint32)
        for stamp, page in zip(stamps, pages, strict=False):
            stamp[:] = page.digest, page.length
        self._meter.noting_compilations(lambda: cache.copy_in(group, arrays, stamps, leases))

    def _batch_size(self, phase: Phase, group: int) -> int:
        return 1 if self._sizes.groups(phase)[group].is_recurrent else self._batch_pages

    def _batches(self, phase: Phase, group: int, pages: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
        size = self._batch_size(phase, group)
        for first in range(0, len(pages), size):
            batch = pages[first : first + size]
            yield len(batch), padded(batch, size, np.int32)

    def _cache(self, phase: Phase, group: int) -> DeviceCache:
        return (self._workers.prefill if phase == "prefill" else self._workers.decode).cache_of(group)


def _bytes_of(shape: jax.ShapeDtypeStruct) -> int:
    return math.prod(shape.shape) * shape.dtype.itemsize


@jax_settings.reading
def _word(words: jax.Array, index: int) -> int:
    return int(np.asarray(words)[index])


@jax_settings.reading
def _saved_pages(batches: list[tuple[int, list[jax.Array], jax.Array]]) -> list[SavedPage]:
    """Each page gets memory of its own, so that dropping it frees that."""
    pages = []
    while batches:
        count, *on_device = batches.pop(0)
        arrays, stamps = jax.device_get(on_device)
        by_page = [np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8) for array in arrays]
        for index, stamp in enumerate(stamps[:count].tolist()):
            pages.append(SavedPage(np.concatenate([rows[index] for rows in by_page]), *stamp))
    return pages
