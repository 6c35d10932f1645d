"""One request's reads from a store. They happen on other threads, within one allowance of time."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from mkd.base.threads import in_a_thread
from mkd.tiers.page import PageId, SavedPage
from mkd.tiers.store import Store


class _Call:
    """Its time stops at the answer, however late the scheduler looks."""

    def __init__(self, ask: Callable[[], Any]) -> None:
        self._began = time.monotonic()
        self._ended: float | None = None
        self.answer = in_a_thread(lambda: self._timed(ask), "mkd-store-read", daemon=True)

    @property
    def seconds(self) -> float:
        return (self._ended or time.monotonic()) - self._began

    def _timed(self, ask: Callable[[], Any]) -> Any:
        try:
            return ask()
        finally:
            self._ended = time.monotonic()


class Reader:
    """No method waits. Once anything has gone wrong, it offers no page but those that have arrived."""

    def __init__(self, store: Store) -> None:
        self.seconds_left = store.timeout
        self.offered: set[PageId] = set()  # by the store, and not yet taken
        self._store = store
        self._call: _Call | None = None
        self._has_looked_up = False
        self._asked: Sequence[PageId] = ()
        self._arrived: dict[PageId, SavedPage] = {}

    @property
    def awaited(self) -> Future | None:
        return self._call.answer if self._call else None

    @property
    def is_reading(self) -> bool:
        """It holds memory for pages, or soon will."""
        return bool(self._asked or self._arrived)

    def look_up(self, page_ids: Sequence[PageId]) -> bool:
        """Call it until it is true. `offered` is then known."""
        if not self._has_looked_up:
            if not self._call and self._may_ask():
                self._call = _Call(lambda: self._store.look_up(page_ids))
            if self.is_pending():
                return False
            self._has_looked_up, self.offered = True, self._answer() or set()
        return True

    def start_reading(self, page_ids: Sequence[PageId]) -> None:
        if self._may_ask():
            self._asked, self._call = page_ids, _Call(lambda: self._store.read(page_ids))
        else:
            self.offered = set()

    def is_pending(self) -> bool:
        call = self._call
        return bool(call and not call.answer.done() and call.seconds < self.seconds_left)

    def collect(self) -> int:
        """Take in a read that is no longer pending. Returns how many of its pages were damaged."""
        if not self._asked:
            return 0
        found = self._answer() or {}
        self._arrived = {page_id: page for page_id, page in found.items() if page}
        if len(self._arrived) < len(self._asked):
            self.offered = set()
        self._asked = ()
        return len(found) - len(self._arrived)

    def take(self, page_id: PageId) -> SavedPage | None:
        if page := self._arrived.pop(page_id, None):
            self.offered.discard(page_id)  # so that it is not asked for again if it fails a later check
        return page

    def drop_pages(self) -> None:
        """Its request has gone back to the queue, and will ask for them again."""
        if self.is_reading:
            self._call, self._asked, self._arrived = None, (), {}

    def _may_ask(self) -> bool:
        return self.seconds_left > 0 and self._store.may_read

    def _answer(self) -> Any:
        """None if there was no call, or it failed or is late."""
        if not (call := self._call):
            return None
        self._call = None
        self.seconds_left -= call.seconds
        if call.answer.done() and not call.answer.exception():
            return call.answer.result()
        self._store.note_failed_read(call.answer)
        return None
