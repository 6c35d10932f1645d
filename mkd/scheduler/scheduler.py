"""Continuous batching over two pools. A step prefills about one chunk, then decodes one token for all.

Each piece of work is planned on the host, launched on the device, and recorded when its result is in.

A request waits, is prefilled, is handed off, and decodes. One request at a time is in the prefill pool,
and it stays there until the decode pool has room: that is the back-pressure. Preemption is replay: the
prompt is prefilled again and known tokens go back through decode, so their KV comes out the same.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mkd.cache.table import FAULT_KINDS, RECEIPT
from mkd.errors import Fault, Stamp
from mkd.scheduler.allocator import Allocator
from mkd.scheduler.holding import Holding
from mkd.scheduler.plans import Device, HandoffPlan, Outcomes, Plan, Prediction, Row, Sizes, StepPlan
from mkd.scheduler.request import Request


@dataclass
class Counts:
    prompt_tokens: int = 0
    generated_tokens: int = 0
    prefix_hit_tokens: int = 0
    preemptions: int = 0
    faults: int = 0


class Scheduler:
    def __init__(
        self, device: Device, sizes: Sizes, *, prefix_cache: bool, replay_faults: bool, check_receipts: bool
    ) -> None:
        self.device = device
        self.sizes = sizes
        self.prefix_cache = prefix_cache
        self.replay_faults = replay_faults
        self.check_receipts = check_receipts
        self.counts = Counts()
        self.live: dict[int, Request] = {}
        self._changed: dict[int, Request] = {}  # gained a token or ended, and not yet returned by `step`
        self._queue_everything()

    def restart(self) -> None:
        """Forget both pools and queue every unfinished request for replay. Any state may precede this."""
        self.device.reset()
        self._queue_everything()

    def _queue_everything(self) -> None:
        self.prefill_allocator = Allocator(self.sizes.prefill_pages)
        self.decode_allocator = Allocator(self.sizes.decode_pages)
        self.prefilling: Request | None = None
        self.decoding: dict[int, Request] = {}  # oldest first
        self._destination: Holding | None = None  # of the handoff that is under way
        for request in self.live.values():
            request.holding = None
            if not request.finish_reason:
                request.repair()
        self.live = {id: request for id, request in self.live.items() if not request.finish_reason}
        self.waiting = OrderedDict(self.live)

    def add(self, request: Request) -> None:
        self.live[request.id] = self.waiting[request.id] = request

    def cancel(self, request: Request) -> None:
        request.end_early("cancelled")
        self._changed.pop(request.id, None)
        self._evict(request)

    def step(self) -> list[Request]:
        """Returns the requests that gained a token or ended in it."""
        # A chunk is never cut short to fit the budget, so its borders do not depend on neighbours.
        budget = self.sizes.prefill_chunk
        while plan := self.plan_prefill(may_compute=budget > 0):
            self.record(plan, self.device.launch(plan)())
            if isinstance(plan, StepPlan):
                budget -= sum(len(row.tokens) for row in plan.rows)
        if plan := self.plan_decode():
            self.record(plan, self.device.launch(plan)())
        changed, self._changed = list(self._changed.values()), {}
        return changed

    # Planning: host work alone.

    def plan_prefill(self, may_compute: bool) -> Plan | None:
        """The next chunk of a prompt, or its handoff once it is whole."""
        if may_compute and not self.prefilling:
            self.prefilling = self._admit()
        if not (request := self.prefilling):
            return None
        tokens = request.prompt_token_ids[request.computed : request.computed + self.sizes.prefill_chunk]
        if not tokens:
            return self._plan_handoff(request)
        return StepPlan("prefill", (row_for(request, tokens, self.sizes.page_size),)) if may_compute else None

    def plan_decode(self) -> StepPlan | None:
        for request in list(self.decoding.values()):
            self._make_room(request)
        page_size = self.sizes.page_size
        rows = tuple(row_for(request, [request.next_input], page_size) for request in self.decoding.values())
        return StepPlan("decode", rows) if rows else None

    def _admit(self) -> Request | None:
        if not self.waiting or len(self.decoding) >= self.sizes.max_batch:
            return None
        _, request = self.waiting.popitem(last=False)
        prompt, page_size = request.prompt_token_ids, self.sizes.page_size
        if self.prefix_cache:
            request.compute_prefix_keys(page_size)
        # The last token is always computed, since its logits are needed.
        hits = self.prefill_allocator.lookup(request.prefix_keys[: (len(prompt) - 1) // page_size])
        request.holding = self._hold(self.prefill_allocator, hits, len(prompt))
        request.computed = len(hits) * page_size
        if not request.token_ids:
            request.cached_tokens = request.computed
        self.counts.prefix_hit_tokens += request.computed
        return request

    def _hold(self, allocator: Allocator, hits: list[int], tokens: int) -> Holding:
        holding = Holding(allocator)
        for page in hits:
            holding.add(allocator.share(page))
        holding.grow(self.sizes.pages_for(tokens))
        return holding

    def _plan_handoff(self, request: Request) -> HandoffPlan | None:
        """None if the decode pool has no room yet."""
        allocator = self.decode_allocator
        hits = allocator.lookup(request.prefix_keys) if request.may_share_decode_pages else []
        needed = self.sizes.pages_for(request.known) - sum(allocator.holders[page] > 0 for page in hits)
        # Leave a page for each request that will grow, or this one would be preempted straight away.
        growing = sum(self._lacks_pages(other, other.most_cached) for other in self.decoding.values())
        if needed + growing > len(allocator.free):
            if not self.decoding:
                raise RuntimeError(
                    f"the decode pool is idle but has {len(allocator.free)} free pages, not {needed}"
                )
            return None
        self._destination = self._hold(allocator, hits, request.known)
        leases = self._destination.leases[len(hits) : self.sizes.pages_for(len(request.prompt_token_ids))]
        return HandoffPlan(row_for(request, (), self.sizes.page_size), len(hits), tuple(leases))

    def _lacks_pages(self, request: Request, tokens: int) -> bool:
        return request.holding is not None and len(request.holding.leases) < self.sizes.pages_for(tokens)

    def _make_room(self, request: Request) -> None:
        """The youngest give way, and their pages are free at once, so the oldest always finishes."""
        while request.holding and self._lacks_pages(request, request.computed + 1):
            if self.decode_allocator.free:
                request.holding.add(self.decode_allocator.grant())
            else:
                self.counts.preemptions += 1
                self._evict(next(reversed(self.decoding.values())))

    # Recording: nothing reaches a request until it has been checked against that request.

    def record(self, plan: Plan, outcomes: Outcomes) -> None:
        if isinstance(plan, HandoffPlan):
            self._record_handoff(self.live[plan.source.request_id], outcomes)
            return
        for row, outcome in zip(plan.rows, outcomes, strict=True):
            request = self.live[row.request_id]
            if isinstance(outcome, Fault):
                self._fail(request, outcome)
            elif fault := self._wrong_receipt(request, len(row.tokens), outcome, plan.phase):
                self._fail(request, fault)
            else:
                if plan.phase == "prefill":
                    self.counts.prompt_tokens += len(row.tokens)
                    self._publish(request, request.computed, request.computed + len(row.tokens))
                self._advance(request, len(row.tokens), outcome)

    def _wrong_receipt(
        self, request: Request, count: int, prediction: Prediction, stage: str
    ) -> Fault | None:
        if not self.check_receipts:
            return None
        assert request.holding
        length = request.computed + count
        lease = request.holding.leases[min(self.sizes.pages_for(length), len(request.holding.leases)) - 1]
        expected = request.ledger.receipt(length, lease, prediction.token, prediction.logprob)
        if prediction.receipt == expected:
            return None
        stamps = [Stamp(one.generation, one.digest, one.length) for one in (expected, prediction.receipt)]
        return Fault(
            request.id, FAULT_KINDS[RECEIPT], stage, lease.page, *(stamps if stamps[0] != stamps[1] else ())
        )

    def _record_handoff(self, request: Request, faults: Outcomes) -> None:
        assert request.holding
        request.holding.release()
        request.holding, self._destination, self.prefilling = self._destination, None, None
        if faults and isinstance(faults[0], Fault):
            self._fail(request, faults[0])
        else:
            self._publish(request, 0, request.computed)
            self.decoding[request.id] = request

    def _publish(self, request: Request, start: int, end: int) -> None:
        """Offer the prompt's pages filled between these tokens. Pages that decode wrote have no key."""
        holding, page_size = request.holding, self.sizes.page_size
        assert holding
        for entry in range(start // page_size, min(end // page_size, len(request.prefix_keys))):
            holding.allocator.publish(request.prefix_keys[entry], holding.leases[entry])

    def _advance(self, request: Request, count: int, prediction: Prediction) -> None:
        request.computed += count
        if request.computed == request.known:  # otherwise the next token is known: prompt, or replay
            self._changed[request.id] = request
            request.record(prediction.token, prediction.logprob, prediction.logits)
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
            self._changed[request.id] = request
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
            del self.live[request.id]
        else:
            self.waiting[request.id] = request
            self.waiting.move_to_end(request.id, last=False)


def row_for(request: Request, tokens: Sequence[int], page_size: int) -> Row:
    assert request.holding
    return Row(
        request_id=request.id,
        pages=_frozen(request.holding.pages),
        generations=_frozen(request.holding.generations),
        digests=_frozen(request.ledger.page_digests(request.computed, page_size)),
        start=request.computed,
        tokens=tuple(tokens),
        draw=request.draw,
        forced=request.next_forced,
        wants_logits=request.observe is not None,
    )


def _frozen(words: array) -> np.ndarray:
    return np.frombuffer(words.tobytes(), np.uint32)
