"""One phase's pages on the host: an allocator for each cache group, and what each sequence holds of them."""

from array import array
from collections.abc import Callable, Iterable, Sequence

from mkd.base.arithmetic import ceil_div
from mkd.cache.table import OWN_SLOT
from mkd.phase.groups import CacheGroup
from mkd.scheduler.allocator import Allocator, Lease

# For each cache group, the entries of a prompt whose pages need not be computed, or which it does not hold.
Hits = list[range]
Elsewhere = Callable[[int, bytes], bool]  # whether a cache group's page of this key is kept outside the pool


def _nowhere(group: int, key: bytes) -> bool:
    return False


def first_miss(hits: Hits) -> int:
    return min(found.stop for found in hits)


class GroupHolding:
    """One sequence's pages in one cache group.

    Its row of the page table is built from the leases that it was granted. Nothing is read back from the
    allocator or the device, which is what makes the check more than a tautology.
    """

    def __init__(self, allocator: Allocator, shared: Sequence[int | None] = (), first: int = 0) -> None:
        """It starts with the `shared` pages, from entry `first` on. For None it gets a page to fill."""
        self.allocator, self.first = allocator, first
        self.leases: dict[int, Lease] = {}  # by entry
        # The same again, in the form that a table takes. Entries before the first are 0.
        self.pages, self.generations = array("I", [0] * first), array("I", [0] * first)
        # All are shared first, or a grant could take one of them.
        for lease in [None if page is None else allocator.share(page) for page in shared]:
            self._add(lease or allocator.grant())
        self.unfilled = {entry for entry, page in enumerate(shared, first) if page is None}

    @property
    def end(self) -> int:
        return len(self.pages)

    def column(self, entry: int) -> int:
        """The entry's place in its line of the table."""
        return entry

    def shareable(self, entries: range) -> range:
        """Of these entries, which are full, those that it holds and will not write again."""
        return range(max(entries.start, self.first), min(entries.stop, self.end))

    def written(self, entries: range) -> Sequence[int]:
        """The pages that a step writes, if it adds tokens to these entries."""
        return self.pages[entries.start : entries.stop]

    def grow(self, end: int) -> None:
        while self.end < end:
            self._add(self.allocator.grant(after=self.leases.get(self.end - 1)))

    def release_before(self, entry: int) -> None:
        while self.first < entry:
            self.allocator.release(self.leases.pop(self.first))
            self.pages[self.first] = self.generations[self.first] = 0
            self.first += 1

    def release_from(self, entry: int) -> None:
        # Last page first: a prefix's tail is of no use without its head, so the tail is evicted first.
        for last in reversed(range(max(entry, self.first), self.end)):
            self.allocator.release(self.leases.pop(last))
        del self.pages[entry:], self.generations[entry:]

    def _add(self, lease: Lease) -> None:
        self.leases[self.end] = lease
        self.pages.append(lease.page)
        self.generations.append(lease.generation)


class SlotHolding(GroupHolding):
    """One sequence's recurrent state. Its one entry is that of its last token, and moves on with that.

    The state lies in the sequence's own slot, or in a snapshot, which others may share. A step only reads a
    snapshot, and leaves what follows from it in the own slot.
    """

    def __init__(self, allocator: Allocator, shared: Sequence[int | None] = (), first: int = 0) -> None:
        self.allocator, self.first = allocator, first
        snapshots = [allocator.grant() if page is None else allocator.share(page) for page in shared]
        self.unfilled = {first} if None in shared else set()
        self._hold(allocator.grant(), *snapshots)

    @property
    def end(self) -> int:
        return self.first + 1

    @property
    def has_snapshot(self) -> bool:
        return len(self.slots) > 1

    def column(self, entry: int) -> int:
        return len(self.slots) - 1

    def shareable(self, entries: range) -> range:
        return super().shareable(entries) if self.has_snapshot else range(0)

    def written(self, entries: range) -> Sequence[int]:
        return [self.pages[OWN_SLOT]]

    def grow(self, end: int) -> None:
        """One slot holds any number of tokens."""

    def keep_snapshot(self) -> None:
        """Leave the state where it is for good, and go on in a new slot, if one is free."""
        self.drop_snapshot()
        if self.allocator.free:
            self._hold(self.allocator.grant(), self.slots[OWN_SLOT])

    def drop_snapshot(self) -> None:
        own, *snapshots = self.slots
        for lease in snapshots:
            self.allocator.release(lease)
        self._hold(own)

    def release_before(self, entry: int) -> None:
        if entry > self.first:
            self.first = entry
            self.drop_snapshot()

    def release_from(self, entry: int) -> None:
        for lease in self.slots:
            self.allocator.release(lease)
        self._hold()

    def _hold(self, *slots: Lease) -> None:
        """In the order of the table's line."""
        self.slots = slots
        self.leases = {self.first: slots[-1]} if slots else {}
        self.pages = array("I", [lease.page for lease in slots])
        self.generations = array("I", [lease.generation for lease in slots])


class Pool:
    """Every list here has an item for each cache group."""

    def __init__(
        self, groups: Sequence[CacheGroup], pages: Sequence[int], page_size: int, chunk: int, devices: int = 1
    ) -> None:
        """A step adds at most `chunk` tokens to a sequence. The pages may be divided among `devices`."""
        self.groups, self.page_size = groups, page_size
        self.allocators = [
            Allocator(count, 1 if group.is_recurrent else devices)
            for count, group in zip(pages, groups, strict=True)
        ]
        self.recurrent_group = next((at for at, group in enumerate(groups) if group.is_recurrent), None)
        self.most_pages = [group.most_pages(chunk, page_size) for group in groups]

    @property
    def in_use(self) -> int:
        return sum(allocator.in_use for allocator in self.allocators)

    def has_free(self, pages: Iterable[int]) -> bool:
        return all(count <= len(one.free) for count, one in zip(pages, self.allocators, strict=True))

    def longest_prefix(self, keys: Sequence[bytes], elsewhere: Elsewhere = _nowhere) -> Hits:
        """The longest from which every group can go on. A window needs only that prefix's last pages."""
        end = len(keys)
        while True:
            # Snapshots are few, and each try below would go back only one page.
            while end and (at := self.recurrent_group) and not self._is_kept(at, keys[end - 1], elsewhere):
                end -= 1
            hits = self.pages_of(keys[:end], end * self.page_size, elsewhere)
            if first_miss(hits) == end:
                return hits
            end = first_miss(hits)

    def pages_of(self, keys: Sequence[bytes], cached: int, elsewhere: Elsewhere = _nowhere) -> Hits:
        """Of the pages that a sequence of so many tokens needs, those that are kept, up to the first gap."""
        hits = []
        for index, group in enumerate(self.groups):
            first = end = group.first_entry(cached, self.page_size)
            while end < len(keys) and (end >= group.end_entry or self._is_kept(index, keys[end], elsewhere)):
                end += 1
            hits.append(range(first, end))
        return hits

    def pages_to_start(self, keys: Sequence[bytes], hits: Hits, tokens: int) -> list[int]:
        """The free pages that a new `Holding` takes. A hit that nobody holds is one of them."""
        needed = []
        for index, (group, allocator) in enumerate(zip(self.groups, self.allocators, strict=True)):
            pages = self.shared_pages(keys, hits, index)
            held = sum(page is not None and allocator.holders[page] > 0 for page in pages)
            wanted = group.held(range(hits[index].start, ceil_div(tokens, self.page_size)))
            count = 1 + len(pages) if group.is_recurrent else min(len(wanted), self.most_pages[index])
            needed.append(count - held)
        return needed

    def shared_pages(self, keys: Sequence[bytes], hits: Hits, group: int) -> list[int | None]:
        """One group's hits. None is for a page that is kept outside the pool."""
        return [self.allocators[group].find(keys[entry]) for entry in self.groups[group].held(hits[group])]

    def forget(self, keys: Sequence[bytes]) -> None:
        for allocator in self.allocators:
            allocator.forget(keys)

    def _is_kept(self, group: int, key: bytes, elsewhere: Elsewhere) -> bool:
        return self.allocators[group].find(key) is not None or elsewhere(group, key)


class Holding:
    """One sequence's pages in one pool."""

    def __init__(self, pool: Pool, keys: Sequence[bytes], hits: Hits) -> None:
        self.pool = pool
        self.groups: list[GroupHolding] = []
        for index, (group, allocator) in enumerate(zip(pool.groups, pool.allocators, strict=True)):
            kind = SlotHolding if group.is_recurrent else GroupHolding
            self.groups.append(kind(allocator, pool.shared_pages(keys, hits, index), hits[index].start))

    @property
    def recurrent(self) -> SlotHolding | None:
        return next((held for held in self.groups if isinstance(held, SlotHolding)), None)

    @property
    def is_being_filled(self) -> bool:
        """Some of its hits have yet to come back into the pool."""
        return any(held.unfilled for held in self.groups)

    def table_lines(self) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        """A `Row`'s pages and generations."""
        pages = tuple(held.pages.tobytes() for held in self.groups)
        return pages, tuple(held.generations.tobytes() for held in self.groups)

    def missing(self, tokens: int) -> list[int]:
        """The pages that it lacks for so many tokens. A window takes the later ones only as it slides."""
        end = ceil_div(tokens, self.pool.page_size)
        return [
            max(min(end, held.first + most, group.end_entry) - held.end, 0)
            for held, group, most in zip(self.groups, self.pool.groups, self.pool.most_pages, strict=True)
        ]

    def grow(self, tokens: int) -> bool:
        """False, with nothing changed, if the pool has too few pages."""
        missing = self.missing(tokens)
        if not any(missing):
            return True
        if not self.pool.has_free(missing):
            return False
        for held, count in zip(self.groups, missing, strict=True):
            held.grow(held.end + count)
        return True

    def slide(self, cached: int) -> None:
        """Free the pages that no token after so many will read."""
        for held, group in zip(self.groups, self.pool.groups, strict=True):
            held.release_before(group.first_entry(cached, self.pool.page_size))

    def release(self) -> None:
        for held in self.groups:
            held.release_from(0)
