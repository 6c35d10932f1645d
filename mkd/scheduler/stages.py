"""Where each unfinished request is, which pages it holds, and who gives way when room is short.

A request waits, is prefilled, is handed off, and decodes. It keeps its prefill pages until the decode pool
has room: that is the back-pressure. Preemption is replay: the prompt is prefilled again and known tokens go
back through decode, so their KV comes out the same.
"""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from mkd.scheduler.allocator import Allocator
from mkd.scheduler.holding import Holding
from mkd.scheduler.plans import Sizes
from mkd.scheduler.queue import Queue
from mkd.scheduler.request import Request


@dataclass
class Counts:
    """The fields are those of `Stats`."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    decode_tokens: int = 0
    prefix_hit_tokens: int = 0
    preemptions: int = 0
    faults: int = 0


class Stages:
    def __init__(self, sizes: Sizes, prefix_cache: bool) -> None:
        self.sizes, self.prefix_cache = sizes, prefix_cache
        self.counts = Counts()
        self.live: dict[int, Request] = {}
        self.queue_everything()

    def queue_everything(self) -> None:
        """Start both pools empty. Only `live` is trusted, and only the tokens of its requests."""
        self.prefill_allocator = Allocator(self.sizes.prefill_pages)
        self.decode_allocator = Allocator(self.sizes.decode_pages, self.sizes.token_ways)
        self.waiting = Queue()
        self.prefilling: dict[int, Request] = {}  # oldest first, as is the next
        self.decoding: dict[int, Request] = {}
        for request in self.live.values():
            request.holding = None
            request.evictions += 1
            if not request.finish_reason:
                request.repair()
            if not request.finish_reason:
                self.waiting.add(request)
        self.live = {id: request for id, request in self.live.items() if not request.finish_reason}

    def add(self, request: Request) -> None:
        if self.prefix_cache:
            request.compute_prefix_keys(self.sizes.page_size)
        if request.group is None:
            request.group = object()
        request.submitted_at = time.perf_counter()
        self.live[request.id] = request
        self.waiting.add(request)

    @property
    def running(self) -> list[Request]:
        """Oldest first."""
        return [*self.decoding.values(), *self.prefilling.values()]

    def holders_in(self, allocator: Allocator) -> list[Request]:
        return [one for one in self.running if one.holding and one.holding.allocator is allocator]

    def next_waiting(self) -> list[Request]:
        """In turn, those that could start now."""
        if not self.waiting:
            return []
        running = Counter(request.group for request in self.running)
        free_places = self.sizes.max_batch - running.total()
        return self.waiting.next_in_turn(free_places or int(max(running.values()) > 1), running)

    def admit(self, request: Request, allocator: Allocator, hits: list[int], tokens: int) -> bool:
        """Start a waiting request's prefill, if it can have a place and pages for so many tokens."""
        if len(self.running) >= self.sizes.max_batch and not self._displace(request, self.running):
            return False
        if not (holding := self.reserve(request, allocator, hits, tokens)):
            return False
        request.holding, request.computed = holding, len(hits) * self.sizes.page_size
        self.waiting.discard(request)
        self.prefilling[request.id] = request
        return True

    def reserve(self, request: Request, allocator: Allocator, hits: list[int], tokens: int) -> Holding | None:
        """Pages for so many tokens, starting with `hits`. None if the pool has no room yet."""
        while True:
            holders = self.holders_in(allocator)
            needed = self.sizes.pages_for(tokens) - sum(allocator.holders[page] > 0 for page in hits)
            if allocator is self.decode_allocator:
                # Leave a page for each request that will grow, or this one would be preempted straight away.
                needed += sum(self.lacks_pages(other, other.most_cached) for other in holders)
            if needed <= len(allocator.free):
                break
            if not holders:
                raise RuntimeError(f"a pool is idle but has {len(allocator.free)} free pages, not {needed}")
            if not self._displace(request, holders):
                return None
        holding = Holding(allocator)
        for page in hits:
            holding.add(allocator.share(page))
        holding.grow(self.sizes.pages_for(tokens))
        return holding

    def lacks_pages(self, request: Request, tokens: int) -> bool:
        return request.holding is not None and len(request.holding.leases) < self.sizes.pages_for(tokens)

    def awaits_prefix(self, request: Request, entry: int) -> bool:
        """Another request is about to fill the page that this one would compute first."""
        key = request.prefix_keys[entry : entry + 1]
        return bool(key) and any(
            other.prefix_keys[entry : entry + 1] == key
            and other.computed < (entry + 1) * self.sizes.page_size
            for other in self.prefilling.values()
        )

    def preempt_one_of(self, requests: Sequence[Request]) -> None:
        """The youngest of the largest group. Its pages are free at once, so the oldest always finishes."""
        members = Counter(request.group for request in requests)
        self.counts.preemptions += 1
        self.evict(max(reversed(requests), key=lambda request: members[request.group]))

    def evict(self, request: Request) -> None:
        """Take a request out of whichever stage it is in. Unless it has ended, it heads the queue.

        Its pages are free even if a step that writes them is in flight: whatever writes them next takes the
        cache that this step returns, and so comes after it.
        """
        if request.holding:
            request.holding.release()
        request.holding = None
        request.evictions += 1
        self.prefilling.pop(request.id, None)
        self.decoding.pop(request.id, None)
        self.waiting.discard(request)
        if request.finish_reason:
            del self.live[request.id]
        else:
            self.waiting.add(request, first=True)

    def _displace(self, request: Request, others: Sequence[Request]) -> bool:
        """Preempt one of `others`, if that leaves the groups more even than they are."""
        members = Counter(other.group for other in others)
        if max(members.values()) <= members[request.group] + 1:
            return False
        self.preempt_one_of(others)
        return True
