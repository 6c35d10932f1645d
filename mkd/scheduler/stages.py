"""Where each unfinished request is, which pages it holds, and who gives way when room is short.

A request waits, is prefilled, is handed off, and decodes. It keeps its prefill pages until the decode pool
has room: that is the back-pressure. Preemption is replay: the prompt is prefilled again and known tokens go
back through decode, so their KV comes out the same.
"""

import heapq
import itertools
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from mkd.config import Phase
from mkd.scheduler import snapshots
from mkd.scheduler.pool import Hits, Holding, Pool, first_miss
from mkd.scheduler.request import Request
from mkd.scheduler.sizes import Sizes
from mkd.scheduler.state import RequestState
from mkd.scheduler.work import Hit, Import, PrefillRequest, Row


@dataclass
class Counts:
    """The fields are those of `Stats`."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    decode_tokens: int = 0
    decode_steps: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    prefix_hit_tokens: int = 0
    host_hit_tokens: int = 0
    store_hit_tokens: int = 0
    damaged_pages: int = 0
    idle_prefill_tokens: int = 0
    preemptions: int = 0
    faults: int = 0


class Queue:
    """The requests that wait, in an order that shares the engine evenly among groups."""

    def __init__(self) -> None:
        self._groups: OrderedDict[Hashable, OrderedDict[int, RequestState]] = OrderedDict()  # oldest first
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, state: RequestState, *, first: bool = False) -> None:
        members = self._groups.setdefault(state.group, OrderedDict())
        members[state.id] = state
        self._length += 1
        if first:
            members.move_to_end(state.id, last=False)
            self._groups.move_to_end(state.group, last=False)

    def discard(self, state: RequestState) -> None:
        members = self._groups.get(state.group)
        if members and members.pop(state.id, None):
            self._length -= 1
            if not members:
                del self._groups[state.group]

    def next_in_turn(self, count: int, running: Mapping[Hashable, int]) -> list[RequestState]:
        """Each turn goes to the group that would have the fewest requests running, and then to the oldest."""

        def turns(age: int, group: Hashable) -> Iterator[tuple[int, int, RequestState]]:
            for before, state in enumerate(self._groups[group].values(), start=running.get(group, 0)):
                yield before, age, state

        # Among this many groups, `count` have nothing running, so no later group can have a turn.
        groups = itertools.islice(self._groups, count + len(running))
        merged = heapq.merge(*itertools.starmap(turns, enumerate(groups)))
        return [state for _, _, state in itertools.islice(merged, count)]


class Stages:
    """The queue, the running requests and the two pools."""

    def __init__(self, sizes: Sizes, prefix_cache: bool) -> None:
        self.sizes, self.prefix_cache = sizes, prefix_cache
        self.counts = Counts()
        self.live: dict[int, RequestState] = {}
        self.queue_everything()

    def queue_everything(self) -> None:
        """Start both pools empty. Only `live` is trusted, and only the tokens of its requests."""
        self.prefill_pool = self._empty_pool("prefill", devices=1)
        self.decode_pool = self._empty_pool("decode", self.sizes.token_ways)
        self.waiting, self.waiting_idle = Queue(), Queue()
        self.prefilling: dict[int, RequestState] = {}  # oldest first, as is the next
        self.decoding: dict[int, RequestState] = {}
        for state in self.live.values():
            state.holding = None
            state.attempt += 1
            if not state.request.finish_reason:
                state.request.repair()
            if not state.request.finish_reason:
                self._queue_of(state).add(state)
        self.live = {id: state for id, state in self.live.items() if not state.request.finish_reason}

    def add(self, request: Request) -> None:
        request.submitted_at = time.perf_counter()
        lookahead = int(self.sizes.drafts_on_device)
        self.live[request.id] = state = RequestState(
            request, self.sizes.page_size, self.prefix_cache, lookahead
        )
        self._queue_of(state).add(state)
        if not request.is_idle and (idle := self.running_idle):
            self.evict(idle)

    def state_of(self, request: Request) -> RequestState | None:
        """None if it has ended, or is another engine's."""
        state = self.live.get(request.id)
        return state if state and state.request is request else None

    def owner(self, work: Row | Import | PrefillRequest) -> RequestState | None:
        """None if the request has ended or been preempted since the work was launched."""
        state = self.live.get(work.request_id)
        return state if state and state.attempt == work.attempt else None

    @property
    def running(self) -> list[RequestState]:
        """Oldest first."""
        return [*self.decoding.values(), *self.prefilling.values()]

    @property
    def running_idle(self) -> RequestState | None:
        """Such a request runs alone."""
        oldest = next(iter(self.prefilling.values()), None)
        return oldest if oldest and oldest.request.is_idle else None

    @property
    def has_only_idle_work(self) -> bool:
        return len(self.live) == len(self.waiting_idle) + bool(self.running_idle) > 0

    def holders_in(self, pool: Pool) -> list[RequestState]:
        return [one for one in self.running if one.holding and one.holding.pool is pool]

    def next_waiting(self) -> list[RequestState]:
        """In turn, those that could start now."""
        if not self.waiting:
            return self.waiting_idle.next_in_turn(1, {}) if self.waiting_idle and not self.running else []
        running = Counter(state.group for state in self.running)
        free_places = self.sizes.max_batch - running.total()
        return self.waiting.next_in_turn(free_places or int(max(running.values()) > 1), running)

    def prefill_hits(self, state: RequestState) -> Hits:
        return self.prefill_pool.longest_prefix(state.reusable_keys)

    def count_hit(self, state: RequestState, hit: Hit) -> None:
        state.hit = hit
        if not state.request.token_ids:  # a replay finds its own pages
            state.request.cached_tokens = hit.tokens
        if not state.request.is_idle:
            self.counts.prefix_hit_tokens += hit.tokens
            self.counts.host_hit_tokens += hit.from_host
            self.counts.store_hit_tokens += hit.from_store

    def count_prefilled(self, state: RequestState, tokens: int) -> None:
        if state.request.is_idle:
            self.counts.idle_prefill_tokens += tokens
        else:
            self.counts.prompt_tokens += tokens

    def decode_hits(self, state: RequestState) -> Hits:
        keys = state.prefix_keys if state.may_share_decode_pages else []
        return self.decode_pool.pages_of(keys, state.prompt_length)

    def admit(self, state: RequestState, pool: Pool, hits: Hits, tokens: int) -> bool:
        """Start a waiting request's prefill, if it can have a place and pages for so many tokens."""
        if len(self.running) >= self.sizes.max_batch and not self._displace(state, self.running):
            return False
        if not (holding := self.reserve(state, pool, hits, tokens)):
            return False
        state.holding, state.computed = holding, first_miss(hits) * self.sizes.page_size
        self._queue_of(state).discard(state)
        self.prefilling[state.id] = state
        return True

    def reserve(self, state: RequestState, pool: Pool, hits: Hits, tokens: int) -> Holding | None:
        """Pages for so many tokens, starting with `hits`. None if the pool has no room yet."""
        while True:
            holders = self.holders_in(pool)
            needed = pool.pages_to_start(state.prefix_keys, hits, tokens)
            if pool is self.decode_pool:
                # Leave a page for each request that will grow, or this one would be preempted straight away.
                for other in holders:
                    assert other.holding
                    missing = other.holding.missing(other.most_cached)
                    needed = [count + min(more, 1) for count, more in zip(needed, missing, strict=True)]
            elif pool.recurrent_group:  # and a slot to go on in, for each that will leave a snapshot
                needed[pool.recurrent_group] += sum(bool(one.snapshots_due) for one in (state, *holders))
            if pool.has_free(needed):
                break
            if not holders:
                raise RuntimeError(f"a pool is idle but does not have {needed} free pages")
            if not self._displace(state, holders):
                return None
        holding = Holding(pool, state.prefix_keys, hits)
        holding.grow(tokens)
        return holding

    def make_room(self, state: RequestState, tokens: int) -> None:
        """Preempt requests until this one has pages for so many tokens, or has itself been preempted."""
        while state.holding and not state.holding.grow(tokens):
            self.preempt_one_of(self.holders_in(state.holding.pool))

    def awaits_prefix(self, state: RequestState, hits: Hits) -> bool:
        """Another request is about to fill the page that this one would compute first."""
        entry = first_miss(hits)
        key = state.prefix_keys[entry : entry + 1]
        return bool(key) and any(
            other.prefix_keys[entry : entry + 1] == key
            and other.holding
            and (other.computed < (entry + 1) * self.sizes.page_size or other.holding.is_being_filled)
            for other in self.prefilling.values()
        )

    def awaits_snapshot(self, state: RequestState, hits: Hits) -> bool:
        """Another request is computing more of this prompt than `hits`, and will leave a snapshot of that."""
        if self.prefill_pool.recurrent_group is None:
            return False
        return snapshots.ask_of_others(state, hits, self.holders_in(self.prefill_pool), self.sizes.page_size)

    def preempt_one_of(self, states: Sequence[RequestState]) -> None:
        """The youngest of the largest group. Its pages are free at once, so the oldest always finishes."""
        members = Counter(state.group for state in states)
        self.counts.preemptions += 1
        self.evict(max(reversed(states), key=lambda state: members[state.group]))

    def evict(self, state: RequestState) -> None:
        """Take a request out of whichever stage it is in. Unless it has ended, it heads the queue.

        Its pages are free even if a step that writes them is in flight: whatever writes them next takes the
        cache that this step returns, and so comes after it.
        """
        if state.holding:
            state.holding.release()
        state.holding = None
        state.attempt += 1
        self.prefilling.pop(state.id, None)
        self.decoding.pop(state.id, None)
        self._queue_of(state).discard(state)
        if state.request.finish_reason:
            del self.live[state.id]
        else:
            self._queue_of(state).add(state, first=True)

    def _queue_of(self, state: RequestState) -> Queue:
        return self.waiting_idle if state.request.is_idle else self.waiting

    def _empty_pool(self, phase: Phase, devices: int) -> Pool:
        sizes = self.sizes
        return Pool(
            sizes.groups(phase), sizes.group_pages(phase), sizes.page_size, sizes.most_added(phase), devices
        )

    def _displace(self, state: RequestState, others: Sequence[RequestState]) -> bool:
        """Preempt one of `others`, if that leaves the groups more even than they are."""
        members = Counter(other.group for other in others)
        if max(members.values()) <= members[state.group] + 1:
            return False
        self.preempt_one_of(others)
        return True
