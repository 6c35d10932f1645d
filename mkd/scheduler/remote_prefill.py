"""Prefill by other processes. A request takes its decode pages first, so what arrives always has room."""

import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent import futures

from mkd.errors import Fault
from mkd.scheduler.idling import wait_while_idle
from mkd.scheduler.pool import Hits
from mkd.scheduler.prefixes import Prefixes
from mkd.scheduler.stages import Stages
from mkd.scheduler.state import RequestState
from mkd.scheduler.work import Fetch, PrefillRequest, PrefillResult, RowSteering


class RemotePrefill:
    """The prompts that other processes have been asked for."""

    def __init__(
        self,
        stages: Stages,
        prefixes: Prefixes,
        fetch: Fetch,
        steering: Callable[[RequestState], RowSteering | None],
    ) -> None:
        """`steering` is for a request's first token, and aborts it if there can be none."""
        self._stages, self._prefixes, self._fetch, self._steering = stages, prefixes, fetch, steering
        self._sent: dict[futures.Future[PrefillResult | Fault], PrefillRequest] = {}

    def send(self) -> None:
        """Ask for the prompts of as many waiting requests as have room."""
        stages = self._stages
        for state in stages.next_waiting():
            hits = stages.decode_hits(state)
            if state.may_share_decode_pages and stages.awaits_prefix(state, hits):
                continue
            if not stages.admit(state, stages.decode_pool, hits, max(state.known, state.prompt_length + 1)):
                break
            assert state.holding
            if self._prefixes.find_damage(state, state.holding, hits):
                stages.evict(state)
                break
            is_steered = state.request.steering and not state.tokens_at(state.prompt_length, 1)
            steering = self._steering(state) if is_steered else None
            if not state.request.finish_reason:
                sent = self._request_for(state, hits, steering)
                self._sent[self._fetch(sent)] = sent

    def arrivals(self) -> Iterator[tuple[PrefillRequest, PrefillResult | Fault]]:
        if self._sent and not self._stages.decoding:
            wait_while_idle(self._sent)
        for outcome in [outcome for outcome in self._sent if outcome.done()]:
            yield self._sent.pop(outcome), outcome.result()

    def abandon_unwanted(self) -> None:
        for outcome, sent in list(self._sent.items()):
            if not self._stages.owner(sent):
                sent.is_abandoned.set()
                del self._sent[outcome]

    def _request_for(self, state: RequestState, hits: Hits, steering: RowSteering | None) -> PrefillRequest:
        request, end = state.request, self._stages.sizes.pages_for(state.prompt_length)
        # A salt of its own hides a prompt from that process's prefix cache.
        may_hit = self._stages.prefix_cache and not request.faults
        return PrefillRequest(
            request_id=state.id,
            attempt=state.attempt,
            prompt=request.prompt_token_ids,
            prefix_keys=state.prefix_keys,
            cache_salt=request.settings.cache_salt if may_hit else secrets.token_hex(),
            entries=[
                group.held(range(end if request.settings.max_tokens == 1 else found.stop, end))
                for group, found in zip(self._stages.decode_pool.groups, hits, strict=True)
            ],
            draw=request.draw,
            forced=state.tokens_at(state.prompt_length, 1),
            steering=request.steering.settings if request.steering and steering else {},
            banned=steering.banned[0] if steering else None,
            wants_logits=request.wants_logits,
            affinity=request.affinity,
            is_idle=request.is_idle,
            is_abandoned=threading.Event(),
        )
