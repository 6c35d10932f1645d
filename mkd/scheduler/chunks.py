"""Which prompts a prefill step takes, and how much of each. It admits requests, and launches nothing."""

from mkd.scheduler import snapshots
from mkd.scheduler.pool import Hits, first_miss
from mkd.scheduler.prefixes import Prefixes
from mkd.scheduler.stages import Stages
from mkd.scheduler.state import RequestState
from mkd.scheduler.tiers import Tiering
from mkd.scheduler.work import Hit, Row


class Chunks:
    """The scheduling of prefill in this process."""

    def __init__(self, stages: Stages, prefixes: Prefixes, tiers: Tiering | None) -> None:
        self._stages, self._prefixes, self._tiers = stages, prefixes, tiers
        self._is_turn_of_the_shortest = False

    def next_rows(self, room: int) -> tuple[Row, ...]:
        """While the oldest prompt needs several steps, every other step goes to the shortest."""
        was_their_turn, self._is_turn_of_the_shortest = self._is_turn_of_the_shortest, False
        if was_their_turn and (rows := self._rows(room, shortest_first=True)):
            return rows
        if rows := self._rows(room, shortest_first=False):
            oldest = rows[0]
            prompt_length = self._stages.live[oldest.request_id].prompt_length
            self._is_turn_of_the_shortest = oldest.start + len(oldest.tokens) < prompt_length
        return rows

    def _rows(self, room: int, shortest_first: bool) -> tuple[Row, ...]:
        """The next chunk of as many prompts as fit in a step of `room` tokens.

        A chunk is never cut short to fit beside others, so its borders do not depend on its neighbours.
        """
        stages, sizes = self._stages, self._stages.sizes

        def start_of(state: RequestState, hits: Hits | None = None) -> int:
            if state.holding:
                return state.computed
            return first_miss(hits or stages.prefill_hits(state)) * sizes.page_size

        def tokens_left(state: RequestState) -> int:
            return state.prompt_length - start_of(state)

        candidates = [*filter(tokens_left, stages.prefilling.values()), *stages.next_waiting()]
        if shortest_first:
            candidates.sort(key=tokens_left)
        chunks: dict[RequestState, int] = {}
        for state in candidates:
            hits = None
            if not state.holding and not (hits := self._hits_to_start_from(state)):
                continue
            if hits:
                state.snapshots_due = snapshots.plan(state, stages.prefill_pool, hits, sizes)
            start = start_of(state, hits)
            lengths = [*chunks.values(), state.chunk_end(start, room) - start]
            if sum(lengths) > room or len(lengths) > sizes.prefill_rows(max(lengths)):
                break
            if hits and not stages.admit(state, stages.prefill_pool, hits, state.prompt_length):
                break
            if self._has_its_prefix(state, hits):
                chunks[state] = lengths[-1]
        rows = tuple(
            state.prefill_row(length)
            for state, length in chunks.items()
            if state.holding  # or a later one has displaced it
        )
        while len(rows) > 1 and not sizes.is_worth_batching([len(row.tokens) for row in rows]):
            rows = rows[:-1]
        return rows

    def _hits_to_start_from(self, state: RequestState) -> Hits | None:
        """None while it is worth waiting for another request's pages, or for the store's answer."""
        in_pool = self._stages.prefill_hits(state)
        if state.request.finish_reason or self._stages.awaits_prefix(state, in_pool):
            return None
        hits = self._tiers.hits(state) if self._tiers else in_pool
        return None if hits and self._stages.awaits_snapshot(state, hits) else hits

    def _has_its_prefix(self, state: RequestState, new_hits: Hits | None) -> bool:
        """Whether its cached pages are in the pool, and sound. With `new_hits` it has just been admitted."""
        assert state.holding
        if not (new_hits or state.holding.is_being_filled):
            return True
        if new_hits and (damaged := self._prefixes.find_damage(state, state.holding, new_hits)):
            if self._tiers:
                self._tiers.forget_damaged(damaged)
            self._stages.evict(state)
            return False
        if self._tiers and new_hits:
            self._tiers.begin(state)
        if hit := self._tiers.restore(state) if self._tiers else Hit(state.computed):
            self._stages.count_hit(state, hit)
        return hit is not None
