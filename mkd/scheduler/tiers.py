"""A prompt's pages on their way back to the prefill pool, from host memory or from a store.

A request is admitted with its longest prefix over all tiers, and the pages that the pool lacks are then
filled, a bounded number in each step. If one is missing, late or damaged, the request goes back to the head
of the queue. The pages before that one have been published by then, so it starts again from there.
"""

from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from mkd.scheduler.pool import Hits
from mkd.scheduler.prefixes import Prefixes, Published
from mkd.scheduler.saving import Saving
from mkd.scheduler.stages import Stages
from mkd.scheduler.state import RequestState
from mkd.scheduler.work import Hit, PageAccess, Row
from mkd.tiers.host import HostTier
from mkd.tiers.page import PageId, SavedPage, bound_to
from mkd.tiers.store import Call, Store

_BYTES_A_STEP = 256 << 20  # which take about as long as a chunk of prefill
_BYTES_A_READ, _MOST_READS = 64 << 20, 4
_BYTES_A_COPY = 64 << 20  # on the device at once, on their way in
# With nothing else to do a step waits for the store, but not for long: its caller may have more to submit.
_IDLE_WAIT_SECONDS = 0.005

Tier = Literal["host", "store"]


class _Gap(NamedTuple):
    """A page of a request's hit that the pool lacked."""

    entry: int
    id: PageId


@dataclass
class _Search:
    """One request's dealings with the tiers, until its prefill begins."""

    seconds_left: float  # that it may yet wait for the store
    stored: set[PageId] | None = None  # once the store has said
    call: Call[Any] | None = None
    gaps: list[_Gap] = field(default_factory=list)  # in order
    wanted: list[PageId] = field(default_factory=list)  # by that call, if it reads
    arrived: dict[PageId, SavedPage] = field(default_factory=dict)
    restored: dict[int, set[Tier]] = field(default_factory=dict)  # by entry


class Tiers:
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
            elif search.gaps and not state.holding:  # it was preempted, and must not keep others from reading
                search.gaps, search.call, search.arrived = [], None, {}

    def wait_briefly(self) -> None:
        calls = [search.call.answer for search in self._searches.values() if search.call]
        futures.wait(calls, _IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)

    # On the way out.

    def before_prefill(self, rows: Sequence[Row]) -> None:
        sizes = self._stages.sizes
        for group in range(len(sizes.cache_groups)):
            pages: list[int] = []
            for row in rows:
                entries = slice(row.start // sizes.page_size, sizes.pages_for(row.start + len(row.tokens)))
                pages += memoryview(row.pages[group]).cast("I")[entries]
            self._saving.before_writing(group, pages)

    def after_prefill(self, state: RequestState, made: Sequence[Published], is_whole: bool) -> None:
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
        pool, keys, host = self._stages.prefill_pool, state.reusable_keys, self._host
        search = self._searches.setdefault(state, _Search(self._store.timeout if self._store else 0))
        self._saving.hurry(one for one in self._ids(keys) if pool.allocators[one.group].find(one.key) is None)

        def is_kept(group: int, key: bytes) -> bool:
            return (group, key) in (search.stored or ()) or bool(host and PageId(group, key) in host)

        hits = pool.longest_prefix(keys, is_kept)
        # After a fault nothing is trusted, and the store is written over.
        if search.stored is not None or hits[0].stop == len(keys) or state.request.faults:
            return hits
        if not search.call and self._store and self._store.may_read:
            search.call = self._store.look_up(self._ids(keys))
        if search.call and self._is_pending(search):
            return None
        search.stored = self._answer(search) or set()
        return pool.longest_prefix(keys, is_kept)

    def begin(self, state: RequestState) -> None:
        """It has just been admitted."""
        assert state.holding
        search, keys = self._searches[state], state.prefix_keys
        search.call, search.arrived = None, {}
        search.gaps = sorted(
            _Gap(entry, PageId(group, keys[entry]))
            for group, held in enumerate(state.holding.groups)
            for entry in held.unfilled
        )
        if self._host:
            for gap in reversed(search.gaps):  # or the pages that it displaces could push them out
                self._host.touch(gap.id)

    def restore(self, state: RequestState) -> Hit | None:
        """Go on filling its pages. None until they are all there, and if it has gone back to the queue."""
        search = self._searches[state]
        while search.gaps:
            if not self._take_arrivals(search) or self._bytes_left <= 0:
                return None
            pages = self._next_pages(search)
            if pages and self._fill(state, search, pages):
                continue
            if not pages and search.stored and search.gaps[0].id in search.stored:
                if self._start_reading(search):
                    continue
                if search.stored:  # it waits for its turn
                    return None
            self._stages.evict(state)
            return None
        del self._searches[state]
        return self._hit(state, search)

    def _next_pages(self, search: _Search) -> dict[_Gap, SavedPage]:
        """Those at the head of its gaps that are at hand."""
        pages, size = {}, 0
        for gap in search.gaps:
            from_host = self._host.take(gap.id) if self._host else None
            if not (page := from_host or search.arrived.pop(gap.id, None)):
                break
            pages[gap] = page
            if not from_host and search.stored:
                search.stored.discard(gap.id)  # so that it is not asked for again if it proves damaged
            search.restored.setdefault(gap.entry, set()).add("host" if from_host else "store")
            if (size := size + page.data.nbytes) >= min(_BYTES_A_COPY, self._bytes_left):
                break
        self._bytes_left -= size
        del search.gaps[: len(pages)]
        return pages

    def _fill(self, state: RequestState, search: _Search, pages: dict[_Gap, SavedPage]) -> bool:
        """False if any arrives damaged."""
        assert state.holding
        if not search.arrived:
            self._start_reading(search)  # the next ones, while these are copied
        landed: list[tuple[_Gap, Published]] = []
        for group, held in enumerate(state.holding.groups):
            gaps = [gap for gap in pages if gap.id.group == group]
            leases = [held.leases[gap.entry] for gap in gaps]
            targets = [lease.page for lease in leases]
            self._saving.before_writing(group, targets)
            self._access.copy_in(group, [pages[gap] for gap in gaps], leases)
            for gap, page, checksum in zip(
                gaps, targets, self._access.checksums("prefill", group, targets), strict=True
            ):
                landed.append((gap, Published(gap.id, page, checksum)))
        sound = [(gap, one) for gap, one in landed if bound_to(gap.id, one.checksum()) == pages[gap].checksum]
        self._stages.counts.damaged_pages += len(landed) - len(sound)
        for gap, restored in sound:
            if self._prefixes.publish_restored(state, gap.entry, restored):
                self._saving.note_in_pool(restored)
        self._saving.settle()
        return len(sound) == len(landed)

    def _start_reading(self, search: _Search) -> bool:
        if search.call or not (self._store and search.stored):
            return bool(search.call)
        if not self._store.may_read:
            search.stored = set()
            return False
        readers = [one for one in self._searches.values() if one.gaps and (one.call or one.arrived)]
        wanted, size = [], 0
        for gap in search.gaps if len(readers) < _MOST_READS else ():
            if gap.id in search.stored and not (self._host and gap.id in self._host) and size < _BYTES_A_READ:
                wanted.append(gap.id)
                size += self._access.page_bytes[gap.id.group]
        if wanted:
            search.call, search.wanted = self._store.read(wanted), wanted
        return bool(wanted)

    def _take_arrivals(self, search: _Search) -> bool:
        """False while a read is under way."""
        if not search.call:
            return True
        if self._is_pending(search):
            return False
        found = self._answer(search) or {}
        search.arrived = {page_id: page for page_id, page in found.items() if page}
        self._stages.counts.damaged_pages += len(found) - len(search.arrived)
        if len(search.arrived) < len(search.wanted):
            search.stored = set()
        return True

    def _is_pending(self, search: _Search) -> bool:
        assert search.call
        return not search.call.answer.done() and search.call.seconds < search.seconds_left

    def _answer(self, search: _Search) -> Any:
        """Of a call that is no longer pending. None if it failed or is late."""
        call, search.call = search.call, None
        if not (call and self._store):
            return None
        search.seconds_left -= call.seconds
        if call.answer.done() and not call.answer.exception():
            return call.answer.result()
        self._store.note_failure_of(call)
        return None

    def _hit(self, state: RequestState, search: _Search) -> Hit:
        """An entry counts for the lowest tier that it needed. Those before a window count as its first."""
        assert state.holding
        size, first = self._stages.sizes.page_size, min(held.first for held in state.holding.groups)
        tiers = [search.restored.get(max(entry, first), ()) for entry in range(state.computed // size)]
        from_store = sum("store" in its for its in tiers)
        return Hit(state.computed, (sum(map(bool, tiers)) - from_store) * size, from_store * size)

    def _ids(self, keys: Sequence[bytes]) -> list[PageId]:
        return [PageId(group, key) for key in keys for group in range(len(self._stages.sizes.cache_groups))]
