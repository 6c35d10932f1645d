"""Who holds which page of one cache group. The free list is also the prefix cache's eviction order."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

LAST_GENERATION = 2**32 - 1
_ROUNDS_SEARCHED = 4  # of the devices, at the head of the free list


class Lease(NamedTuple):
    """The right to a page. It lapses when the page is granted again, under the next generation."""

    page: int
    generation: int


class Allocator:
    """A page is free exactly when it has no holders, unless it has used up its generations."""

    def __init__(self, pages: int, devices: int = 1) -> None:
        """If the pages are divided among `devices`, in runs, each request's go round them where they can."""
        self._devices, self._shard_pages = devices, pages // devices
        self.generations = [0] * pages
        self.holders = [0] * pages
        self.free: OrderedDict[int, None] = OrderedDict.fromkeys(
            device * self._shard_pages + page
            for page in range(self._shard_pages)
            for device in range(devices)
        )
        self.retired = 0
        self.grants = 0
        self._pages_by_key: dict[bytes, int] = {}
        self._keys_by_page: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self.holders) - len(self.free) - self.retired

    def grant(self, after: Lease | None = None) -> Lease:
        """A page to write from its start, under a generation that it has never had."""
        page = self._page_after(after.page) if after and self._devices > 1 else next(iter(self.free))
        del self.free[page]
        if page in self._keys_by_page:
            self.forget([self._keys_by_page[page]])
        self.generations[page] += 1
        self.holders[page] = 1
        self.grants += 1
        return Lease(page, self.generations[page])

    def _page_after(self, last: int) -> int:
        """Rows that grow in step would otherwise each draw from one device. Unkeyed pages still go first."""
        wanted = (last // self._shard_pages + 1) % self._devices
        soonest = list(itertools.islice(self.free, _ROUNDS_SEARCHED * self._devices))
        may_evict = soonest[0] in self._keys_by_page
        there = (page for page in soonest if page // self._shard_pages == wanted)
        return next((page for page in there if may_evict or page not in self._keys_by_page), soonest[0])

    def release(self, lease: Lease) -> None:
        page = lease.page
        # After a fault a request may hold a lease that has been overtaken. Honouring it would free
        # the page under its new owner, and turn one fault into two.
        if lease.generation != self.generations[page] or not self.holders[page]:
            return
        self.holders[page] -= 1
        if self.holders[page]:
            return
        if lease.generation == LAST_GENERATION:  # wrapping round would make old leases valid again
            if page in self._keys_by_page:
                self.forget([self._keys_by_page[page]])
            self.retired += 1
            return
        self.free[page] = None
        self.free.move_to_end(page, last=page in self._keys_by_page)  # reuse what nobody can hit first

    def find(self, key: bytes) -> int | None:
        """The page that is published under this key."""
        return self._pages_by_key.get(key)

    def share(self, page: int) -> Lease:
        self.free.pop(page, None)
        self.holders[page] += 1
        return Lease(page, self.generations[page])

    def publish(self, key: bytes, lease: Lease) -> bool:
        """False if the key or the page is taken already, or the lease has lapsed."""
        is_current = lease.generation == self.generations[lease.page]
        if not is_current or key in self._pages_by_key or lease.page in self._keys_by_page:
            return False
        self._pages_by_key[key], self._keys_by_page[lease.page] = lease.page, key
        return True

    def forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if key in self._pages_by_key:
                del self._keys_by_page[self._pages_by_key.pop(key)]
