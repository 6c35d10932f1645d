"""Pages that outlive a process. Other threads do all its waiting, and whatever goes wrong is a miss."""

import hashlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

from mkd.base.threads import Lane
from mkd.tiers.page import PageId, SavedPage, from_record, record_size, to_record

_log = logging.getLogger("mkd.store")

REST_SECONDS = 5.0  # after a failure, before reads or writes are tried again
MOST_UNWRITTEN_BYTES = 512 << 20  # later pages are left out of a store that has fallen so far behind
_MOST_TOUCHES_WAITING = 1024
_SECONDS_BETWEEN_WARNINGS = 60


class Records(Protocol):
    """A folder or a server. Any call may raise, or never return."""

    place: str  # for messages

    def touch(self, names: Sequence[str]) -> list[bool]: ...
    def read(self, name: str, most: int) -> bytes | None: ...
    def write(self, name: str, record: bytes) -> None: ...


class Store:
    """`look_up`, `read` and `flush` wait. The scheduler leaves the first two to a `Reader`."""

    def __init__(self, records: Records, namespace: bytes, page_bytes: Sequence[int], timeout: float) -> None:
        """`namespace` stands for all that decides a page's contents, but for its salt and tokens."""
        self.records, self.timeout = records, timeout
        self.failures = self.unwritten_pages = 0
        self._namespace, self._page_bytes = namespace, page_bytes
        self._writer = Lane("mkd-store-write")
        self._lock = threading.Lock()  # for the counts
        self._waiting_bytes = 0
        self._again_at = {"read": 0.0, "write": 0.0}
        self._quiet_until = 0.0
        self._late: Future | None = None

    @property
    def may_read(self) -> bool:
        """Not while a read is stuck, or threads would pile up behind it."""
        is_stuck = self._late and not self._late.done()
        return not is_stuck and time.monotonic() >= self._again_at["read"]

    def look_up(self, page_ids: Sequence[PageId]) -> set[PageId]:
        are_there = self.records.touch(list(map(self._name, page_ids)))
        return set(itertools.compress(page_ids, are_there))

    def read(self, page_ids: Sequence[PageId]) -> dict[PageId, SavedPage | None]:
        """None stands for a damaged page. It stops at that, or at a missing one, since the rest need it."""
        found: dict[PageId, SavedPage | None] = {}
        for page_id in page_ids:
            name, size = self._name(page_id), self._page_bytes[page_id.group]
            if (record := self.records.read(name, record_size(size) + 1)) is None:
                break
            found[page_id] = from_record(name, record, size)
            if not found[page_id]:
                break
        return found

    def note_failed_read(self, answer: Future) -> None:
        """It raised, or has taken longer than its request may wait."""
        error = answer.exception() if answer.done() else None
        self._late = answer
        self._rest("read", str(error or f"it took over {self.timeout:g} s (kv_store_timeout)"))

    def write(self, page_ids: Sequence[PageId], pages: Future[list[SavedPage | None]]) -> None:
        size = sum(self._page_bytes[page_id.group] for page_id in page_ids)
        with self._lock:
            if self._waiting_bytes and self._waiting_bytes + size > MOST_UNWRITTEN_BYTES:
                self.unwritten_pages += len(page_ids)
                return
            self._waiting_bytes += size

        def write_all() -> None:
            written = 0

            def write_each() -> None:
                nonlocal written
                for name, page in zip(map(self._name, page_ids), pages.result(), strict=True):
                    if page:
                        self.records.write(name, to_record(name, page))
                        written += 1

            self._try_writing(write_each)
            with self._lock:
                self._waiting_bytes -= size
                self.unwritten_pages += len(page_ids) - written

        self._writer.run(write_all)

    def touch(self, page_ids: Sequence[PageId]) -> None:
        """Once they are written. A prefix's tail is of no use without its head, so the head is newest."""
        if self._writer.backlog < _MOST_TOUCHES_WAITING:
            names = map(self._name, page_ids)
            self._writer.run(lambda: self._try_writing(lambda: self.records.touch(list(names))))

    def flush(self) -> None:
        self._writer.run(lambda: None).result()

    def _try_writing(self, write: Callable[[], object]) -> None:
        if time.monotonic() >= self._again_at["write"]:
            try:
                write()
            except Exception as error:  # of the disk, the lock or the client
                self._rest("write", str(error))

    def _rest(self, action: str, reason: str) -> None:
        now = time.monotonic()
        self._again_at[action] = now + REST_SECONDS
        with self._lock:
            self.failures += 1
            if now < self._quiet_until:
                return
            self._quiet_until = now + _SECONDS_BETWEEN_WARNINGS
        _log.warning(
            "cannot %s kv_store at %s, so prompts will miss it: %s", action, self.records.place, reason
        )

    def _name(self, page_id: PageId) -> str:
        return hashlib.sha256(self._namespace + page_id.key + str(page_id.group).encode()).hexdigest()
