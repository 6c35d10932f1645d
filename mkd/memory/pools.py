"""From a pool's pages to its bytes and back. The planner and the engine both size their pools with this."""

import bisect
import dataclasses
import sys
from dataclasses import dataclass

from mkd.base.arithmetic import ceil_div, round_up
from mkd.config import Phase
from mkd.scheduler.sizes import Sizes


def pages_held(sizes: Sizes, phase: Phase, tokens: int) -> int:
    """The most that a request of so many tokens holds in the widest cache group."""
    return min(sizes.pages_for(tokens), max(sizes.most_pages_held(phase)))


@dataclass(frozen=True)
class PoolBytes:
    """What one phase's pool would take on each device.

    A count of pages is that of the widest cache group. `Sizes` says what the others get beside it.
    """

    phase: Phase
    sizes: Sizes  # its own counts of pages are ignored
    token_bytes: tuple[int, ...]  # of each cache group
    slot_bytes: int = 0  # of one sequence's recurrent state

    def with_state(self, slot_bytes: int) -> "PoolBytes":
        """Snapshots get as much of a prefill pool as pages, or more where each conversation needs its own."""
        weighing_as_much = ceil_div(slot_bytes, sum(self.token_bytes) * self.sizes.page_size)
        pages = max(min(weighing_as_much, self.sizes.table_width), 1)
        sizes = dataclasses.replace(self.sizes, snapshot_pages=pages)
        return dataclasses.replace(self, sizes=sizes, slot_bytes=slot_bytes)

    @property
    def ways(self) -> int:
        """Devices among which the pages are divided. Each holds as many."""
        return self.sizes.token_ways if self.phase == "decode" else 1

    @property
    def request_pages(self) -> int:
        return pages_held(self.sizes, self.phase, self.sizes.max_context)

    @property
    def most_pages(self) -> int:
        """That are ever allocated. Only a decode pool whose every layer has a window has such a limit."""
        return self._group_pages(sys.maxsize)[0]

    @property
    def reserved_bytes(self) -> int:
        """What a decode pool sets aside for a full batch: recurrent state, and `kv_recent`'s copies."""
        groups = zip(self.sizes.decode_groups, self._group_pages(sys.maxsize), self._page_bytes, strict=True)
        return sum(pages * size for group, pages, size in groups if group.copy or group.is_recurrent)

    def of(self, pages: int) -> int:
        counts = [pages, *self._group_pages(pages)[1:]]
        return sum(count * size for count, size in zip(counts, self._page_bytes, strict=True))

    def pages_in(self, memory: int) -> int:
        """The most that fit."""
        widest_alone = memory // (self.token_bytes[0] * self.sizes.page_size)
        counts = range(self.ways, min(widest_alone, sys.maxsize - 1) + 1, self.ways)
        return bisect.bisect_right(counts, memory, key=self.of) * self.ways

    def for_batch(self, requests: int) -> "PoolBytes":
        return dataclasses.replace(self, sizes=dataclasses.replace(self.sizes, max_batch=requests))

    def requests_in(self, memory: int) -> int:
        """The most of `max_context` tokens that fit at once, if `max_batch` is that many."""

        def needed(requests: int) -> int:
            return self.for_batch(requests).of(round_up(requests * self.request_pages, self.ways))

        most = self.for_batch(1).pages_in(memory) // self.request_pages
        return bisect.bisect_right(range(1, most + 1), memory, key=needed)

    @property
    def _page_bytes(self) -> list[int]:
        return [
            self.slot_bytes if group.is_recurrent else size * self.sizes.page_size
            for group, size in zip(self.sizes.groups(self.phase), self.token_bytes, strict=True)
        ]

    def _group_pages(self, pages: int) -> list[int]:
        return dataclasses.replace(self.sizes, prefill_pages=pages, decode_pages=pages).group_pages(
            self.phase
        )
