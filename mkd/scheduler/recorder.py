"""What the device returned, applied to requests. Nothing reaches one until it has been checked against it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mkd.cache.table import FAULT_KINDS, RECEIPT
from mkd.errors import Fault, Stamp
from mkd.scheduler.allocator import Lease
from mkd.scheduler.planning import row_for
from mkd.scheduler.plans import HandoffPlan, Pending, Plan, Prediction, PrefillResult, Row
from mkd.scheduler.request import Request
from mkd.scheduler.stages import Stages
from mkd.text.cursor import DeadEnd


class Claim(NamedTuple):
    """A request's right to a result. It lapses if the request ends or is preempted meanwhile."""

    request: Request
    evictions: int
    wants_logits: bool  # when the work was planned. It is the request's own word, and not its row's.

    @classmethod
    def of(cls, request: Request) -> "Claim":
        return cls(request, request.evictions, request.wants_logits)

    @property
    def holds(self) -> bool:
        return self.request.evictions == self.evictions


class Flight(NamedTuple):
    """A plan that has been launched, and not yet recorded."""

    plan: Plan
    pending: Pending
    claims: list[Claim]  # one for each row

    def rows_by_request(self) -> dict[int, int]:
        return {claim.request.id: row for row, claim in enumerate(self.claims) if claim.holds}


class Recorder:
    def __init__(
        self,
        stages: Stages,
        export: Callable[[Row, int], Sequence[object]],
        *,
        replay_faults: bool,
        check_receipts: bool,
    ) -> None:
        self.changed: dict[int, Request] = {}  # gained a token or ended, and not yet returned by a step
        self._stages, self._export = stages, export
        self._replay_faults, self._check_receipts = replay_faults, check_receipts

    def record(self, flight: Flight) -> None:
        """Waits for the device."""
        plan, outcomes, counts = flight.plan, flight.pending.wait(), self._stages.counts
        if isinstance(plan, HandoffPlan):
            (claim,) = flight.claims
            if claim.holds and outcomes and isinstance(outcomes[0], Fault):
                self.fail(claim.request, outcomes[0])
            elif claim.holds:
                self._publish(claim.request, 0, len(claim.request.prompt_token_ids))
            return
        for row, claim, outcome in zip(plan.rows, flight.claims, outcomes, strict=True):
            if not claim.holds:
                continue
            request, count = claim.request, len(row.tokens)
            counts.decode_tokens += plan.phase == "decode"
            if isinstance(outcome, Fault):
                self.fail(request, outcome)
            elif self._accepts(claim, count, outcome, self._last_lease(request, count), plan.phase):
                if plan.phase == "prefill":
                    counts.prompt_tokens += count
                    self._publish(request, request.computed, request.computed + count)
                self._advance(request, count, outcome)

    def record_answer(self, claim: Claim, answer: PrefillResult) -> None:
        """From a prefill process. Its pages are its own affair, but the rest of its receipt must agree."""
        request = claim.request
        prompt, receipt = len(request.prompt_token_ids), answer.prediction.receipt
        count, lease = prompt - request.computed, Lease(receipt.page, receipt.generation)
        if self._accepts(claim, count, answer.prediction, lease, "prefill"):
            request.note_cached(answer.cached_tokens)
            self._stages.counts.prefix_hit_tokens += answer.cached_tokens
            self._stages.counts.prompt_tokens += prompt - answer.cached_tokens
            self._advance(request, count, answer.prediction)

    def fail(self, request: Request, fault: Fault) -> None:
        request.faults.append(fault)
        self._stages.counts.faults += 1
        # The damage may have come from either pool, and a replay must not find it again.
        self._stages.prefill_allocator.forget(request.prefix_keys)
        self._stages.decode_allocator.forget(request.prefix_keys)
        if not self._replay_faults or len(request.faults) > 1:
            self.changed[request.id] = request
            request.end_early("aborted")
        self._stages.evict(request)

    def _last_lease(self, request: Request, count: int) -> Lease:
        assert request.holding
        leases = request.holding.leases
        return leases[min(self._stages.sizes.pages_for(request.computed + count), len(leases)) - 1]

    def _accepts(self, claim: Claim, count: int, prediction: Prediction, lease: Lease, stage: str) -> bool:
        """A request that is given the wrong receipt fails, and so does one that lacks its logits."""
        if not self._check_receipts:
            return True
        request = claim.request
        if claim.wants_logits and prediction.logits is None:
            self.fail(
                request, Fault(request.id, FAULT_KINDS[RECEIPT], stage, detail="it was given no logits")
            )
            return False
        expected = request.ledger.receipt(
            request.computed + count, lease, prediction.token, prediction.logprob, prediction.logits
        )
        if prediction.receipt == expected:
            return True
        stamps = [Stamp(one.generation, one.digest, one.length) for one in (expected, prediction.receipt)]
        wanted, found = stamps if stamps[0] != stamps[1] else (None, None)
        self.fail(request, Fault(request.id, FAULT_KINDS[RECEIPT], stage, lease.page, wanted, found))
        return False

    def _publish(self, request: Request, start: int, end: int) -> None:
        """Offer the prompt's pages filled between these tokens. Pages that decode wrote have no key."""
        holding, page_size = request.holding, self._stages.sizes.page_size
        assert holding
        for entry in range(start // page_size, min(end // page_size, len(request.prefix_keys))):
            holding.allocator.publish(request.prefix_keys[entry], holding.leases[entry])

    def _advance(self, request: Request, count: int, prediction: Prediction) -> None:
        request.computed += count
        if request.computed < request.known:  # the next token is known: prompt, or replay
            return
        if export := request.export:
            parts = self._export(row_for(request, (), self._stages.sizes.page_size), export.first_entry)
            export.result = PrefillResult(prediction, request.cached_tokens, parts)
        self.changed[request.id] = request
        try:
            request.record(prediction.token, prediction.logprob, prediction.logits)
            self._stages.counts.generated_tokens += 1
        except DeadEnd as reason:  # a replay would end there too
            request.faults.append(Fault(request.id, "grammar", "sampling", detail=str(reason)))
            request.end_early("aborted")
        if request.finish_reason:
            self._stages.evict(request)
