"""The prefix cache's contents. A page gets a checksum when it is published, and is reused only if it passes.

A damaged page is forgotten, so the request that found it computes the prompt from there. Pages that come back
from a tier are checked where they land, which covers their whole way.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mkd.config import Phase
from mkd.errors import Fault
from mkd.scheduler.pool import Hits, Holding, Pool
from mkd.scheduler.stages import Stages
from mkd.scheduler.state import RequestState
from mkd.scheduler.work import PageAccess
from mkd.tiers.page import PageId


class CachedPage(NamedTuple):
    """A page of a pool, as it was when it became fit to share."""

    id: PageId
    page: int
    checksum: Callable[[], int]


class Prefixes:
    """With no `access`, pages are shared unchecked."""

    def __init__(
        self, stages: Stages, access: PageAccess | None, fail: Callable[[RequestState, Fault], None]
    ) -> None:
        """`fail` is for a request that has been reading a page which turns out to be damaged."""
        self._stages, self._access, self._fail = stages, access, fail
        self._checksums: dict[tuple[Phase, int, int], Callable[[], int]] = {}  # by cache group and page

    def publish(self, state: RequestState, start: int, end: int) -> list[CachedPage]:
        """Offer the prompt's pages filled between these tokens. Pages that decode wrote have no key."""
        assert state.holding
        keys, size, published = state.prefix_keys, self._stages.sizes.page_size, list[CachedPage]()
        phase = self._phase_of(state.holding.pool)
        for group, held in enumerate(state.holding.groups):
            entries = held.shareable(range(start // size, min(end // size, len(keys))))
            new = [entry for entry in entries if held.allocator.publish(keys[entry], held.leases[entry])]
            if new and self._access:
                pages = [held.leases[entry].page for entry in new]
                checksums = self._access.checksums(phase, group, pages)
                for entry, page, checksum in zip(new, pages, checksums, strict=True):
                    self._checksums[phase, group, page] = checksum
                    published.append(CachedPage(PageId(group, keys[entry]), page, checksum))
        return published

    def publish_restored(self, state: RequestState, entry: int, restored: CachedPage) -> bool:
        """A page that has come back to the prefill pool, with the checksum that it has passed."""
        assert state.holding
        held = state.holding.groups[restored.id.group]
        held.unfilled.remove(entry)
        self._checksums["prefill", restored.id.group, restored.page] = restored.checksum
        return held.allocator.publish(restored.id.key, held.leases[entry])

    def find_damage(self, state: RequestState, holding: Holding, hits: Hits) -> list[PageId]:
        """Of the pages that a new holding shares, those that have changed since they were published."""
        phase, damaged = self._phase_of(holding.pool), []
        for group, (held, found) in enumerate(zip(holding.groups, hits, strict=True)):
            entries = [entry for entry in found if entry < held.end and entry not in held.unfilled]
            if not (entries and self._access):
                continue
            pages = [held.leases[entry].page for entry in entries]
            checksums = self._access.checksums(phase, group, pages)
            for entry, page, checksum in zip(entries, pages, checksums, strict=True):
                if checksum() != self._checksums[phase, group, page]():
                    damaged.append(PageId(group, state.prefix_keys[entry]))
                    held.allocator.forget([state.prefix_keys[entry]])
                    self._fail_readers(holding, group, entry, but=state)
        self._stages.counts.damaged_pages += len(damaged)
        return damaged

    def forget(self, keys: Sequence[bytes]) -> None:
        self._stages.prefill_pool.forget(keys)
        self._stages.decode_pool.forget(keys)

    def _fail_readers(self, holding: Holding, group: int, entry: int, but: RequestState) -> None:
        lease = holding.groups[group].leases[entry]
        for other in self._stages.holders_in(holding.pool):
            if other is not but and other.holding and other.holding.groups[group].leases.get(entry) == lease:
                self._fail(other, Fault(other.id, "checksum", self._phase_of(holding.pool), lease.page))

    def _phase_of(self, pool: Pool) -> Phase:
        return "prefill" if pool is self._stages.prefill_pool else "decode"
