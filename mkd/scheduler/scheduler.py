"""Continuous batching over two pools. A step prefills about one chunk, then decodes one token for all.

A request waits, is prefilled, is handed off, and decodes. One request at a time is in the prefill pool,
and it stays there until the decode pool has room: that is the back-pressure. Preemption is replay: the
prompt is prefilled again and known tokens go back through decode, so their KV comes out the same.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from mkd.errors import Fault
from mkd.scheduler.allocator import Allocator
from mkd.scheduler.holding import Holding
from mkd.scheduler.request import Request


@dataclass(frozen=True)
class Sizes:
    page_size: int
    prefill_pages: int
    decode_pages: int
    max_context: int
    max_batch: int
    prefill_chunk: int

    @property
    def table_width(self) -> int:
        return -(-self.max_context // self.page_size)


class Prediction(NamedTuple):
    token: int
    logprob: float
    logits: np.ndarray | None = None


class Device(Protocol):
    """What the scheduler needs of the worker."""

    def prefill(self, request: Request, tokens: Sequence[int]) -> Prediction | Fault: ...

    def hand_off(self, request: Request, destination: Holding, first_entry: int) -> Fault | None: ...

    def decode(self, requests: Sequence[Request]) -> Sequence[Prediction | Fault]: ...


@dataclass
class Counts:
    prompt_tokens: int = 0
    generated_tokens: int = 0
    prefix_hit_tokens: int = 0
    preemptions: int = 0
    faults: int = 0


class Scheduler:
    def __init__(self, device: Device, sizes: Sizes, prefix_cache: bool, replay_faults: bool) -> None:
        self.device = device
        self.sizes = sizes
        self.prefix_cache = prefix_cache
        self.replay_faults = replay_faults
        self.counts = Counts()
        self.live: dict[int, Request] = {}
        self._ended: list[Request] = []
        self.restart()

    def restart(self) -> None:
        """Forget both pools and queue every unfinished request for replay. Any state may precede this."""
        self.prefill_allocator = Allocator(self.sizes.prefill_pages)
        self.decode_allocator = Allocator(self.sizes.decode_pages)
        self.prefilling: Request | None = None
        self.decoding: dict[int, Request] = {}  # oldest first
        for request in self.live.values():
            request.holding = None
            if not request.finish_reason:
                request.repair()
        self.live = {id: request for id, request in self.live.items() if not request.finish_reason}
        self.waiting = OrderedDict(self.live)

    def add(self, request: Request) -> None:
        self.live[request.id] = self.waiting[request.id] = request

    def running(self) -> list[Request]:
        return [*self.decoding.values(), *filter(None, [self.prefilling])]

    def cancel(self, request: Request) -> None:
        request.end_early("cancelled")
        self._evict(request)
        self._ended.clear()

    def step(self) -> list[Request]:
        """Returns the requests that ended in it."""
        self._ended.clear()
        self._prefill()
        self._decode()
        return list(self._ended)

    def _prefill(self) -> None:
        # A chunk is never cut short to fit the budget, so its borders do not depend on neighbours.
        budget = self.sizes.prefill_chunk
        while request := self.prefilling or (self._admit() if budget > 0 else None):
            tokens = request.prompt_token_ids[request.computed : request.computed + self.sizes.prefill_chunk]
            if not tokens:
                if not self._hand_off(request):
                    return
            elif budget > 0:
                budget -= len(tokens)
                self._prefill_chunk(request, tokens)
            else:
                return

    def _admit(self) -> Request | None:
        if not self.waiting or len(self.decoding) >= self.sizes.max_batch:
            return None
        _, request = self.waiting.popitem(last=False)
        prompt, page_size = request.prompt_token_ids, self.sizes.page_size
        if self.prefix_cache:
            request.compute_prefix_keys(page_size)
        # The last token is always computed, since its logits are needed.
        hits = self.prefill_allocator.lookup(request.prefix_keys[: (len(prompt) - 1) // page_size])
        request.holding = self._hold(self.prefill_allocator, hits, len(prompt), len(prompt))
        request.computed = len(hits) * page_size
        request.holding.note_prefilled(prompt[: request.computed])
        if not request.token_ids:
            request.cached_tokens = request.computed
        self.counts.prefix_hit_tokens += request.computed
        self.prefilling = request
        return request

    def _hold(self, pool: Allocator, hits: list[int], tokens: int, most_tokens: int) -> Holding:
        holding = Holding(pool, self.sizes.page_size, most_tokens)
        for page in hits:
            holding.add(pool.share(page))
        holding.grow(tokens)
        return holding

    def _prefill_chunk(self, request: Request, tokens: list[int]) -> None:
        outcome = self.device.prefill(request, tokens)
        if isinstance(outcome, Fault):
            return self._fail(request, outcome)
        assert request.holding
        request.holding.note_prefilled(tokens)
        self.counts.prompt_tokens += len(tokens)
        self._publish(request, request.computed)
        self._advance(request, len(tokens), outcome)

    def _publish(self, request: Request, since: int) -> None:
        """Offer the full prompt pages written since that token. Pages that decode wrote have no key."""
        holding = request.holding
        assert holding
        for entry in range(
            since // holding.page_size, min(holding.length // holding.page_size, len(request.prefix_keys))
        ):
            holding.allocator.publish(request.prefix_keys[entry], holding.leases[entry])

    def _hand_off(self, request: Request) -> bool:
        """False if the decode pool has no room yet."""
        pool, prompt = self.decode_allocator, request.prompt_token_ids
        # An injected fault needs a transfer to act on, even if the whole prompt is already there.
        hits = [] if request.intercept_handoff else pool.lookup(request.prefix_keys)
        needed = -(-request.known // self.sizes.page_size) - sum(pool.holders[page] > 0 for page in hits)
        # Leave a page for each request that will grow, or this one would be preempted straight away.
        growing = sum(bool(r.holding and r.holding.shortfall(r.most_cached)) for r in self.decoding.values())
        if needed + growing > len(pool.free):
            if not self.decoding:
                raise RuntimeError(
                    f"the decode pool is idle but has {len(pool.free)} free pages, not {needed}"
                )
            return False
        destination = self._hold(pool, hits, request.known, request.most_cached)
        fault = self.device.hand_off(request, destination, len(hits))
        assert request.holding
        request.holding.release()
        request.holding, self.prefilling = destination, None
        if fault:
            self._fail(request, fault)
        else:
            destination.note_prefilled(prompt)
            self._publish(request, 0)
            self.decoding[request.id] = request
        return True

    def _decode(self) -> None:
        for request in list(self.decoding.values()):
            self._make_room(request)
        if not (batch := list(self.decoding.values())):
            return
        for request, outcome in zip(batch, self.device.decode(batch), strict=True):
            if isinstance(outcome, Fault):
                self._fail(request, outcome)
            else:
                assert request.holding
                request.holding.note_decoded(request.next_input)
                self._advance(request, 1, outcome)

    def _make_room(self, request: Request) -> None:
        """The youngest give way, and their pages are free at once, so the oldest always finishes."""
        while request.holding and request.holding.shortfall(request.computed + 1):
            if self.decode_allocator.free:
                request.holding.grow(request.computed + 1)
            else:
                self.counts.preemptions += 1
                self._evict(next(reversed(self.decoding.values())))

    def _advance(self, request: Request, count: int, prediction: Prediction) -> None:
        request.computed += count
        if request.computed == request.known:  # otherwise the next token is known: prompt, or replay
            request.record(*prediction)
            self.counts.generated_tokens += 1
            if request.finish_reason:
                self._evict(request)

    def _fail(self, request: Request, fault: Fault) -> None:
        request.faults.append(fault)
        self.counts.faults += 1
        # The damage may have come from either pool, and a replay must not find it again.
        self.prefill_allocator.forget(request.prefix_keys)
        self.decode_allocator.forget(request.prefix_keys)
        if not self.replay_faults or len(request.faults) > 1:
            request.end_early("aborted")
        self._evict(request)

    def _evict(self, request: Request) -> None:
        """Take a request out of whichever stage it is in. Unless it has ended, it is the next admitted."""
        if request.holding:
            request.holding.release()
        request.holding = None
        if self.prefilling is request:
            self.prefilling = None
        self.decoding.pop(request.id, None)
        if request.finish_reason:
            self.waiting.pop(request.id, None)
            self._ended.append(self.live.pop(request.id))
        else:
            self.waiting[request.id] = request
            self.waiting.move_to_end(request.id, last=False)
