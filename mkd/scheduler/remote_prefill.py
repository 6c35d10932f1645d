"""Prefill by other processes. A request takes its decode pages first, so what arrives always has room."""

import secrets
import threading
from collections.abc import Iterator
from concurrent import futures
from typing import NamedTuple

from mkd.errors import Fault
from mkd.scheduler import planning
from mkd.scheduler.plans import Fetch, HandoffPlan, PrefillRequest, PrefillResult
from mkd.scheduler.recorder import Claim, Recorder
from mkd.scheduler.request import Request
from mkd.scheduler.stages import Stages

# With nothing to decode a step waits for an answer, but not for long: its caller may have more to submit.
_IDLE_WAIT_SECONDS = 0.005


class _Errand(NamedTuple):
    claim: Claim
    ask: PrefillRequest
    outcome: futures.Future[PrefillResult | Fault]


class RemotePrefill:
    def __init__(self, stages: Stages, recorder: Recorder, fetch: Fetch) -> None:
        self._stages, self._recorder, self._fetch = stages, recorder, fetch
        self._errands: list[_Errand] = []

    def send(self) -> None:
        """Request for the prompts of as many waiting requests as have room."""
        stages = self._stages
        for request in stages.next_waiting():
            hits = planning.decode_hits(stages, request)
            if request.may_share_decode_pages and stages.awaits_prefix(request, len(hits)):
                continue
            tokens = max(request.known, len(request.prompt_token_ids) + 1)
            if not stages.admit(request, stages.decode_allocator, hits, tokens):
                break
            ask = self._ask(request, len(hits))
            self._errands.append(_Errand(Claim.of(request), ask, self._fetch(ask)))

    def arrivals(self) -> Iterator[HandoffPlan]:
        """Record the answers that are in. Each plan must be launched before the next is taken."""
        if self._errands and not self._stages.decoding:
            outcomes = [errand.outcome for errand in self._errands]
            futures.wait(outcomes, _IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)
        for errand in [errand for errand in self._errands if errand.outcome.done() and errand.claim.holds]:
            self._errands.remove(errand)
            request, outcome = errand.claim.request, errand.outcome.result()
            if isinstance(outcome, Fault):
                self._recorder.fail(request, outcome)
                continue
            self._recorder.record_answer(errand.claim, outcome)
            if errand.claim.holds:
                yield planning.arrival(self._stages, request, errand.ask.entries.start, outcome.parts)

    def abandon_lapsed(self) -> None:
        for errand in [errand for errand in self._errands if not errand.claim.holds]:
            errand.ask.is_abandoned.set()
            self._errands.remove(errand)

    def _ask(self, request: Request, first_entry: int) -> PrefillRequest:
        end = self._stages.sizes.pages_for(len(request.prompt_token_ids))
        # A salt of its own hides a prompt from that process's prefix cache.
        may_hit = self._stages.prefix_cache and not request.faults
        return PrefillRequest(
            request_id=request.id,
            prompt=request.prompt_token_ids,
            prefix_keys=request.prefix_keys,
            cache_salt=request.settings.cache_salt if may_hit else secrets.token_hex(),
            entries=range(end if request.settings.max_tokens == 1 else first_entry, end),
            draw=request.draw,
            forced=request.forced_after(len(request.prompt_token_ids)),
            wants_logits=request.wants_logits,
            is_abandoned=threading.Event(),
        )
