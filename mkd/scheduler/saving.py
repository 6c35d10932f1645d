"""Pages on their way out of the prefill pool: to a store as they are made, and to host memory as they leave.

A page that has been granted again keeps its contents until a step writes it, and is copied only just before.
So a long prompt displaces a chunk's worth at a time, and another thread copies while that step runs.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future

from mkd.base.threads import Lane
from mkd.scheduler.prefixes import CachedPage
from mkd.scheduler.stages import Counts
from mkd.scheduler.work import PageAccess
from mkd.tiers.host import HostTier
from mkd.tiers.page import PageId, SavedPage, bound_to
from mkd.tiers.store import Store

_Copy = Future[list[SavedPage | None]]  # None for a page that was damaged in the pool
_HURRIED_AT_ONCE = 32


class Saving:
    """What the prefill pool holds that the tiers may yet want, and the copies that are under way."""

    def __init__(
        self, access: PageAccess, host: HostTier | None, store: Store | None, counts: Counts
    ) -> None:
        self._access, self._host, self._store, self._counts = access, host, store, counts
        self._copier = Lane("mkd-copy")
        self.reset()

    def reset(self) -> None:
        """The pool has been lost."""
        self._by_id: dict[PageId, CachedPage] = {}
        self._by_page: dict[tuple[int, int], CachedPage] = {}  # by cache group and page
        self._to_host: list[tuple[list[CachedPage], _Copy]] = []
        self._to_store: list[_Copy] = []
        if self._host:
            self._host.recount()

    def note_made(self, pages: Sequence[CachedPage]) -> None:
        self.settle()  # so that no more than a step's copies lie on the device
        for page in pages:
            self.note_in_pool(page)
        if self._store:
            for same_group in _by_group(pages):
                self._to_store.append(self._copy(same_group, [page.checksum for page in same_group]))
                self._store.write([page.id for page in same_group], self._to_store[-1])

    def note_in_pool(self, page: CachedPage) -> None:
        if self._host:
            self.forget([page.id])
            self._by_id[page.id] = self._by_page[page.id.group, page.page] = page

    def before_writing(self, group: int, pages: Iterable[int]) -> None:
        self._start_leaving([found for page in pages if (found := self._by_page.get((group, page)))])

    def hurry(self, page_ids: Iterable[PageId]) -> None:
        """These are not in the pool's index. Any that it still holds are moved to host memory now."""
        for same_group in _by_group([found for one in page_ids if (found := self._by_id.get(one))]):
            for first in range(0, len(same_group), _HURRIED_AT_ONCE):
                self._start_leaving(same_group[first : first + _HURRIED_AT_ONCE])
                self.settle()

    def settle(self) -> None:
        """Wait for the device, and never for the store."""
        while self._to_store:
            self._to_store.pop().result()
        while self._host and self._to_host:
            pages, copy = self._to_host.pop(0)
            for published, saved in zip(pages, copy.result(), strict=True):
                if saved:
                    self._host.put(published.id, saved)
                else:
                    self._counts.damaged_pages += 1

    def forget(self, page_ids: Iterable[PageId]) -> None:
        if not self._host:
            return
        if self._to_host:
            self.settle()
        for page_id in page_ids:
            self._host.take(page_id)
            self._drop(page_id)

    def _start_leaving(self, pages: list[CachedPage]) -> None:
        if pages:
            for page in pages:
                self._drop(page.id)
            now = self._access.checksums("prefill", pages[0].id.group, [page.page for page in pages])
            self._to_host.append((pages, self._copy(pages, now)))

    def _drop(self, page_id: PageId) -> None:
        if page := self._by_id.pop(page_id, None):
            del self._by_page[page_id.group, page.page]

    def _copy(self, pages: Sequence[CachedPage], checksums: Sequence[Callable[[], int]]) -> _Copy:
        copied = self._access.copy_out(pages[0].id.group, [page.page for page in pages])

        def with_checksums() -> list[SavedPage | None]:
            return [
                saved._replace(checksum=bound_to(page.id, now())) if now() == page.checksum() else None
                for page, saved, now in zip(pages, copied(), checksums, strict=True)
            ]

        return self._copier.run(with_checksums)


def _by_group(pages: Iterable[CachedPage]) -> list[list[CachedPage]]:
    in_order = sorted(pages, key=lambda page: page.id.group)
    return [list(same) for _, same in itertools.groupby(in_order, key=lambda page: page.id.group)]
