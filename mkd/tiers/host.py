"""Pages in host memory. A page is here or in the prefill pool, so the two add up to one cache."""

from collections import OrderedDict

from mkd.tiers.page import PageId, SavedPage


class HostTier:
    """It drops the least recently used. Only the scheduler's thread calls it."""

    def __init__(self, limit: int) -> None:
        self.limit, self.nbytes = limit, 0
        self._pages: OrderedDict[PageId, SavedPage] = OrderedDict()

    def __contains__(self, page_id: PageId) -> bool:
        return page_id in self._pages

    def put(self, page_id: PageId, page: SavedPage) -> None:
        self.take(page_id)
        self._pages[page_id] = page
        self.nbytes += page.data.nbytes
        while self.nbytes > self.limit:
            self.take(next(iter(self._pages)))

    def take(self, page_id: PageId) -> SavedPage | None:
        page = self._pages.pop(page_id, None)
        if page:
            self.nbytes -= page.data.nbytes
        return page

    def touch(self, page_id: PageId) -> None:
        if page_id in self._pages:
            self._pages.move_to_end(page_id)

    def recount(self) -> None:
        """After an interrupt, which may have come between a change and its count."""
        self.nbytes = sum(page.data.nbytes for page in self._pages.values())
