"""A prompt's pages on their way back to the prefill pool, from host memory or from a store.

A request is admitted with its longest prefix over all tiers, and the pages that the pool lacks are then
filled, a bounded number in each step. If one is missing, late or damaged, the request goes back to the head
of the queue. The pages before that one have been published by then, so it starts again from there.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mkd.scheduler.idling import wait_while_idle
from mkd.scheduler.pool import Hits, first_miss
from mkd.scheduler.prefixes import CachedPage, Prefixes
from mkd.scheduler.saving import Saving
from mkd.scheduler.stages import Stages
from mkd.scheduler.state import RequestState
from mkd.scheduler.work import Hit, PageAccess, Row
from mkd.tiers.host import HostTier
from mkd.tiers.page import PageId, SavedPage, bound_to
from mkd.tiers.reader import Reader
from mkd.tiers.store import Store

_BYTES_A_STEP = 256 << 20  # which take about as long as a chunk of prefill
_BYTES_A_READ, _MOST_READS = 64 << 20, 4
_BYTES_A_COPY = 64 << 20  # on the device at once, on their way in

Tier = Literal["host", "store"]


class _Gap(NamedTuple):
    """A page of a request's hit that the pool lacked."""

    entry: int
    id: PageId


@dataclass
class _Search:
    """One request's dealings with the tiers, until its prefill begins."""

    reader: Reader | None
    gaps: list[_Gap] = field(default_factory=list)  # in order
    restored: dict[int, set[Tier]] = field(default_factory=dict)  # by entry


class Tiering:
    """The scheduler's side of host memory and the store. It has at least one of them."""

    def __init__(
        self,
        stages: Stages,
        prefixes: Prefixes,
        access: PageAccess,
        host: HostTier | None,
        store: Store | None,
    ) -> None:
        self._stages, self._prefixes, self._access = stages, prefixes, access
        self._host, self._store = host, store
        self._saving = Saving(access, host, store, stages.counts)
        self._searches = dict[RequestState, _Search]()
        self._bytes_left = 0

    def reset(self) -> None:
        self._searches.clear()
        self._saving.reset()

    def begin_step(self) -> None:
        stages, sizes = self._stages, self._stages.sizes
        budget = sizes.prefill_budget if stages.decoding else None
        self._bytes_left = _BYTES_A_STEP * (budget or sizes.prefill_chunk) // sizes.prefill_chunk
        for state, search in list(self._searches.items()):
            if state.request.finish_reason:
                del self._searches[state]
            elif search.reader and not state.holding:  # preempted, it must not keep others from reading
                search.reader.drop_pages()

    def wait_briefly(self) -> None:
        answers = filter(None, (reader.awaited for reader in self._readers()))
        wait_while_idle(answers)

    # On the way out.

    def before_prefill(self, rows: Sequence[Row]) -> None:
        sizes = self._stages.sizes
        for group in range(len(sizes.prefill_groups)):
            pages: list[int] = []
            for row in rows:
                holding = self._stages.live[row.request_id].holding
                assert holding
                entries = range(row.start // sizes.page_size, sizes.pages_for(row.start + len(row.tokens)))
                pages += holding.groups[group].written(entries)
            self._saving.before_writing(group, pages)

    def after_prefill(self, state: RequestState, made: Sequence[CachedPage], is_whole: bool) -> None:
        self._saving.note_made(made)
        if self._store and is_whole and state.prefix_keys:
            self._store.touch(self._ids(state.prefix_keys))

    def forget(self, keys: Sequence[bytes]) -> None:
        self._saving.forget(self._ids(keys))

    def forget_damaged(self, page_ids: Sequence[PageId]) -> None:
        self._saving.forget(page_ids)

    # On the way back.

    def hits(self, state: RequestState) -> Hits | None:
        """None until the store has said what it has."""
        if state not in self._searches:
            # After a fault no tier is trusted. The store's pages are written over.
            reader = Reader(self._store) if self._store and not state.request.faults else None
            self._searches[state] = _Search(reader)
        pool, keys, reader = self._stages.prefill_pool, state.reusable_keys, self._searches[state].reader
        page_ids = self._ids(keys)
        self._saving.hurry(one for one in page_ids if pool.allocators[one.group].find(one.key) is None)

        def is_kept(group: int, key: bytes) -> bool:
            return self._is_in_host(PageId(group, key)) or bool(reader and (group, key) in reader.offered)

        hits = pool.longest_prefix(keys, is_kept)
        if not reader or first_miss(hits) == len(keys):
            return hits
        return pool.longest_prefix(keys, is_kept) if reader.look_up(page_ids) else None

    def begin(self, state: RequestState) -> None:
        """It has just been admitted."""
        assert state.holding
        search, keys = self._searches[state], state.prefix_keys
        search.gaps = sorted(
            _Gap(entry, PageId(group, keys[entry]))
            for group, held in enumerate(state.holding.groups)
            for entry in held.unfilled
        )
        if search.reader:
            search.reader.drop_pages()
        if self._host:
            for gap in reversed(search.gaps):  # or the pages that it displaces could push them out
                self._host.touch(gap.id)

    def restore(self, state: RequestState) -> Hit | None:
        """Go on filling its pages. None until they are all there, and if it has gone back to the queue."""
        search = self._searches[state]
        while search.gaps:
            if self._bytes_left <= 0 or not self._collect(search):
                return None
            pages = self._next_pages(search)
            self._read_ahead(search)
            if not pages and search.reader and search.gaps[0].id in search.reader.offered:
                return None  # it is being read, or waits for its turn
            if not (pages and self._fill(state, pages)):
                self._stages.evict(state)
                return None
        del self._searches[state]
        return self._hit(state, search)

    def _collect(self, search: _Search) -> bool:
        """False while a read is under way."""
        if not (reader := search.reader) or not reader.is_reading:
            return True
        if reader.is_pending():
            return False
        before = reader.seconds_left
        self._stages.counts.damaged_pages += reader.collect()
        for other in self._searches.values():  # those that wait for a turn are waiting for the store too
            if other is not search and other.gaps and other.reader and not other.reader.is_reading:
                other.reader.seconds_left -= (before - reader.seconds_left) / _MOST_READS
        return True

    def _next_pages(self, search: _Search) -> dict[_Gap, SavedPage]:
        """Those at the head of its gaps that are at hand."""
        pages, size = {}, 0
        for gap in search.gaps:
            from_store = search.reader.take(gap.id) if search.reader else None
            if not (page := from_store or (self._host.take(gap.id) if self._host else None)):
                break
            pages[gap] = page
            search.restored.setdefault(gap.entry, set()).add("store" if from_store else "host")
            if (size := size + page.data.nbytes) >= min(_BYTES_A_COPY, self._bytes_left):
                break
        self._bytes_left -= size
        del search.gaps[: len(pages)]
        return pages

    def _read_ahead(self, search: _Search) -> None:
        reader = search.reader
        if not reader or reader.is_reading:
            return
        if reader.seconds_left > 0 and sum(other.is_reading for other in self._readers()) >= _MOST_READS:
            return
        wanted, size = [], 0
        for gap in search.gaps:
            if gap.id in reader.offered and not self._is_in_host(gap.id):
                wanted.append(gap.id)
                if (size := size + self._access.page_bytes[gap.id.group]) >= _BYTES_A_READ:
                    break
        if wanted:
            reader.start_reading(wanted)

    def _fill(self, state: RequestState, pages: dict[_Gap, SavedPage]) -> bool:
        """False if any arrives damaged."""
        assert state.holding
        landed: list[tuple[_Gap, CachedPage]] = []
        for group, held in enumerate(state.holding.groups):
            gaps = [gap for gap in pages if gap.id.group == group]
            leases = [held.leases[gap.entry] for gap in gaps]
            targets = [lease.page for lease in leases]
            self._saving.before_writing(group, targets)
            self._access.copy_in(group, [pages[gap] for gap in gaps], leases)
            checksums = self._access.checksums("prefill", group, targets)
            for gap, page, checksum in zip(gaps, targets, checksums, strict=True):
                landed.append((gap, CachedPage(gap.id, page, checksum)))
        sound = [(gap, one) for gap, one in landed if bound_to(gap.id, one.checksum()) == pages[gap].checksum]
        self._stages.counts.damaged_pages += len(landed) - len(sound)
        for gap, restored in sound:
            if self._prefixes.publish_restored(state, gap.entry, restored):
                self._saving.note_in_pool(restored)
        self._saving.settle()
        return len(sound) == len(landed)

    def _hit(self, state: RequestState, search: _Search) -> Hit:
        """An entry counts for the lowest tier that it needed. Those before a window count as its first."""
        assert state.holding
        size, first = self._stages.sizes.page_size, min(held.first for held in state.holding.groups)
        tiers = [search.restored.get(max(entry, first), ()) for entry in range(state.computed // size)]
        from_store = sum("store" in its for its in tiers)
        return Hit(state.computed, (sum(map(bool, tiers)) - from_store) * size, from_store * size)

    def _is_in_host(self, page_id: PageId) -> bool:
        return bool(self._host and page_id in self._host)

    def _readers(self) -> list[Reader]:
        return [search.reader for search in self._searches.values() if search.reader]

    def _ids(self, keys: Sequence[bytes]) -> list[PageId]:
        groups = list(enumerate(self._stages.sizes.prefill_groups))
        return [
            PageId(index, key)
            for entry, key in enumerate(keys)
            for index, group in groups
            if entry < group.end_entry
        ]
