"""Continuous batching over two pools. A step prefills about one chunk, then decodes one token for all.

Each piece of work is scheduled on the host, launched on the device, and recorded when its result is in.
Nothing reaches a request until it has been checked against that request.

Overlap changes only which result is recorded: the next decode step is launched first, and takes its input
tokens on the device. A request that turns out to have ended has had one spare row, which is dropped.

A request whose next tokens are known, because they are forced or replayed, gets a decode step of its own
that takes many of them. One request does so in each `step`, and the others go on a token at a time.

A step that launches a long handoff returns before it decodes, so that the first token need not wait for that.
The next step then only decodes.

A row may also carry drafts. The step chooses after each, and a draft stands while it is what was chosen.
"""

from collections import Counter
from collections.abc import Container, Mapping, Sequence

from mkd.errors import Fault
from mkd.scheduler.allocator import Lease
from mkd.scheduler.chunks import Chunks
from mkd.scheduler.drafting import Drafting
from mkd.scheduler.prefixes import Prefixes
from mkd.scheduler.remote_prefill import RemotePrefill
from mkd.scheduler.request import Request
from mkd.scheduler.sizes import FEWEST_KNOWN_TOKENS, Sizes
from mkd.scheduler.stages import Stages
from mkd.scheduler.state import RequestState
from mkd.scheduler.tiers import Tiering
from mkd.scheduler.work import (
    Device,
    Fetch,
    Import,
    InFlight,
    PageAccess,
    Prediction,
    PrefillResult,
    Row,
    RowSteering,
    Step,
    result_of_row,
)
from mkd.text.cursor import DeadEnd
from mkd.tiers.host import HostTier
from mkd.tiers.store import Store

_LONG_HANDOFF_PAGES = 16


class Scheduler:
    """The host's loop: `step`, then what it schedules, then what it records."""

    def __init__(
        self,
        device: Device,
        sizes: Sizes,
        *,
        prefix_cache: bool,
        replay_faults: bool,
        check_receipts: bool,
        overlap: bool,
        prefill_is_apart: bool = False,
        fetch: Fetch | None = None,
        drafting: Drafting | None = None,
        pages: PageAccess | None = None,
        host: HostTier | None = None,
        store: Store | None = None,
    ) -> None:
        """Prefill is apart if it has devices of its own. With `fetch`, other processes do it.

        With `pages`, the prefix cache's contents are checked, and it may have the tiers `host` and `store`.
        """
        self.device, self.sizes = device, sizes
        self.stages = Stages(sizes, prefix_cache)
        self._drafting = drafting or Drafting(sizes)
        self._prefixes = Prefixes(self.stages, pages, self._fail)
        self._tiers = (
            Tiering(self.stages, self._prefixes, pages, host, store) if pages and (host or store) else None
        )
        self._remote = RemotePrefill(self.stages, self._prefixes, fetch, self._steering) if fetch else None
        self._replay_faults, self._check_receipts = replay_faults, check_receipts
        self._overlap, self._prefill_runs_beside = overlap, overlap and prefill_is_apart
        self._changed: dict[int, Request] = {}  # gained a token or ended, and not yet returned by a step
        self.ahead: InFlight[Step] | None = None  # the decode step that was launched for the next `step`
        self._is_decode_due = False  # the last `step` stopped short of it
        self._forget_work_in_flight()

    def step(self) -> list[Request]:
        """Returns the requests that gained a token or ended in it."""
        is_second_half, self._is_decode_due = self._is_decode_due, False
        if not is_second_half:
            if self._remote:
                self._prefill_elsewhere(self._remote)
            else:
                self._prefill()
            self._is_decode_due = bool(self._changed) and any(map(_is_long, self._imports))
        if not self._is_decode_due:
            self._decode()
        if self._remote:
            self._remote.abandon_unwanted()
        changed, self._changed = list(self._changed.values()), {}
        return changed

    def cancel(self, state: RequestState) -> None:
        state.request.end_early("cancelled")
        self._changed.pop(state.id, None)
        self._evict(state)
        if self._remote:
            self._remote.abandon_unwanted()

    def restart(self) -> None:
        """Forget both pools and queue every unfinished request for replay. Any state may precede this."""
        self.device.reset()
        if self._drafting.drafter:
            self._drafting.drafter.reset()
        self.stages.queue_everything()
        if self._tiers:
            self._tiers.reset()
        self._forget_work_in_flight()

    def finish_step_ahead(self) -> None:
        """Record the decode step that was launched for the next `step`, which then returns its requests."""
        launched, self.ahead = self.ahead, None
        if launched:
            self._record(launched)

    def decode_alone(self, state: RequestState) -> None:
        """One token of a request that has the pages for it, when no step is in flight."""
        row = state.decode_row(state.computed, state.tokens_at(state.computed, 1))
        self._record(self._steer(self.device.launch(Step("decode", (row,)))))

    def _forget_work_in_flight(self) -> None:
        self.ahead = None
        self._prefill_in_flight: InFlight[Step] | None = None
        self._imports: list[InFlight[Import]] = []
        self._chunks = Chunks(self.stages, self._prefixes, self._tiers)
        self._is_decode_due = False
        if self._remote:
            self._remote.abandon_unwanted()

    # The loop.

    def _prefill(self) -> None:
        chunk, spent = self.sizes.prefill_chunk, 0
        if self.stages.has_only_idle_work:  # a request that arrives must wait for the step under way
            chunk = min(chunk, self.sizes.prefill_widths[0])
        if self._tiers:
            self._tiers.begin_step()
        while True:
            if launched := self._prefill_in_flight:
                if self._prefill_runs_beside and self.stages.decoding and not launched.is_ready():
                    return
                self._prefill_in_flight = None
                self._record(launched)
            # Only now, or an export would queue behind a prefill step, and decode behind the export.
            self._hand_off()
            budget = self.sizes.prefill_budget if self.stages.decoding else None
            if spent >= (budget or chunk):
                return
            if not (rows := self._chunks.next_rows(min(chunk, budget - spent) if budget else chunk)):
                if self._tiers and not (spent or self.stages.decoding):
                    self._tiers.wait_briefly()
                return
            if self._tiers:
                self._tiers.before_prefill(rows)
            self._prefill_in_flight = self._steer(self.device.launch(Step("prefill", rows)))
            spent += sum(len(row.tokens) for row in rows)

    def _hand_off(self) -> None:
        """Move whole prompts to the decode pool, while it has room."""
        stages = self.stages
        while state := self._next_to_hand_off():
            # Pages are shared only once their import is known to have been sound.
            importing = filter(None, (stages.owner(launched.work) for launched in self._imports))
            if state.prefix_keys and any(one.prefix_keys[:1] == state.prefix_keys[:1] for one in importing):
                self._record_imports()
            hits = stages.decode_hits(state)
            if not (destination := stages.reserve(state, stages.decode_pool, hits, state.known)):
                return
            if self._prefixes.find_damage(state, destination, hits):
                destination.release()
                continue
            source = state.row(state.computed)
            assert state.holding
            state.holding.release()  # the export is launched before anything else can write these pages
            state.holding = destination
            self._start_decoding(state, source, [found.stop for found in hits])

    def _prefill_elsewhere(self, remote: RemotePrefill) -> None:
        remote.send()
        for sent, result in remote.arrivals():
            if not (state := self.stages.owner(sent)):
                continue
            if isinstance(result, Fault):
                self._fail(state, result)
                continue
            self._record_remote(state, result)
            if self.stages.owner(sent):
                self._start_decoding(state, result.payloads, [entries.start for entries in sent.entries])

    def _start_decoding(
        self, state: RequestState, source: Row | Sequence[object], first_entries: Sequence[int]
    ) -> None:
        """It has its decode pages. The import that fills them runs before any step that reads them."""
        assert state.holding
        self.stages.decoding[state.id] = self.stages.prefilling.pop(state.id)
        end = self.sizes.pages_for(state.prompt_length)
        leases = tuple(
            {entry: held.leases[entry] for entry in range(first, min(end, held.end))}
            for held, first in zip(state.holding.groups, first_entries, strict=True)
        )
        self._imports.append(self.device.launch(Import(state.id, state.attempt, source, leases)))

    def _decode(self) -> None:
        current, self.ahead = self.ahead, None
        if current and not self._rows_in(current):  # every row was spare
            self._record(current)
            current = None
        known = self._schedule_known_tokens(self._rows_in(current) if current else ())
        if not current and (step := self._schedule_decode(known)):
            current = self._steer(self.device.launch(step))
        launched = [current] if current else []
        if known and self.stages.owner(known):  # or making room for the others has preempted it
            launched.append(self.device.launch(Step("decode", (known,))))
        if current and self._overlap and (step := self._schedule_decode_after(current, known)):
            self.ahead = self.device.launch(step)
        self._record_imports()
        for one in launched:
            self._record(one)
        if self.ahead:  # its layers have been running, and only its choices needed these tokens
            self._steer(self.ahead)

    def _steer(self, launched: InFlight[Step]) -> InFlight[Step]:
        def of_row(row: Row) -> RowSteering | None:
            state = self.stages.owner(row) if row.is_steered else None
            return self._steering(state, row.drafts) if state else None

        if launched.work.is_steered:
            assert launched.steer
            launched.steer(list(map(of_row, launched.work.rows)))
        return launched

    def _steering(self, state: RequestState, drafts: int = 0) -> RowSteering | None:
        """For a row with so many drafts. A request whose grammar cannot go on is aborted."""
        try:
            return state.steering(drafts)
        except DeadEnd as reason:  # a replay would end there too
            self._abort(state, Fault(state.id, "grammar", "sampling", detail=str(reason)))
            return None

    # Scheduling, which grants pages and launches nothing.

    def _next_to_hand_off(self) -> RequestState | None:
        """Of the whole prompts in the prefill pool, the oldest of the group with the fewest decoding."""
        whole = [state for state in self.stages.prefilling.values() if state.computed == state.prompt_length]
        if not whole:
            return None
        decoding = Counter(state.group for state in self.stages.decoding.values())
        return min(whole, key=lambda state: decoding[state.group])

    def _next_to_catch_up(self) -> RequestState | None:
        """The oldest with enough known tokens for a step of its own."""
        if self.sizes.decode_chunk == 1:
            return None
        decoding = self.stages.decoding.values()
        return next((one for one in decoding if one.known_inputs(one.computed) >= FEWEST_KNOWN_TOKENS), None)

    def _schedule_known_tokens(self, in_flight: Container[RequestState]) -> Row | None:
        """None when pages are short, and the request then goes on a token at a time."""
        if not (state := self._next_to_catch_up()) or state in in_flight:
            return None
        count = min(state.known_inputs(state.computed), self.sizes.decode_chunk)
        if self.sizes.prefill_budget and len(self.stages.decoding) > 1:
            count = min(count, self.sizes.prefill_budget)
        assert state.holding
        if count == 1 or not state.holding.grow(state.computed + count):
            return None
        return state.decode_row(state.computed, state.tokens_at(state.computed, count))

    def _schedule_decode(self, known: Row | None) -> Step | None:
        """A row for each other decoding request, when no step is in flight."""
        for state in list(self.stages.decoding.values()):
            self.stages.make_room(state, state.computed + 1)
        states = [
            state for state in self.stages.decoding.values() if not (known and known.request_id == state.id)
        ]
        drafts = self._drafting.for_step(states)
        to_make = self._drafting.to_make({state: state.computed for state in states})
        rows = []
        for state in states:
            draft = drafts.get(state, ())
            if not state.make_room_for_drafts(state.computed + 1, len(draft), to_make):
                draft = ()  # no request is preempted for a guess
            rows.append(state.decode_row(state.computed, state.tokens_at(state.computed, 1), draft))
        return Step("decode", tuple(rows), to_make) if rows else None

    def _schedule_decode_after(self, current: InFlight[Step], known: Row | None) -> Step | None:
        """None if pages are short: the step in flight may yet free some, so nobody need be preempted."""
        in_flight, catching_up = self._rows_in(current), self._next_to_catch_up()
        if self._awaits_drafts(current.work, in_flight):
            return None
        starts = {state: state.computed + (state in in_flight) for state in self.stages.decoding.values()}
        starts = {state: start for state, start in starts.items() if start < state.most_cached}
        if catching_up and (known or catching_up in in_flight):  # it needs its last result to go on
            del starts[catching_up]
        counts = self._drafting.unseen_counts(starts) if current.work.drafts else {}
        to_make, rows = self._drafting.to_make(starts), []
        for state, start in starts.items():
            tokens, draft, most_before = state.tokens_at(start, 1), list[int](), start
            if start >= state.known:
                tokens = (result_of_row(in_flight[state]),)
                draft = [*tokens] * counts.get(state, 0)
                most_before += current.work.rows[in_flight[state]].drafts
            if not state.make_room_for_drafts(most_before + 1, len(draft), to_make):
                return None
            rows.append(state.decode_row(start, tokens, draft))
        return Step("decode", tuple(rows), to_make) if rows else None

    def _awaits_drafts(self, step: Step, in_flight: Mapping[RequestState, int]) -> bool:
        """Drafts from the host need the tokens before them, and only the host learns how many stood."""
        if not self._drafting.drafter:
            return False
        return any(row.drafts for row in step.rows) or self._drafting.is_worth_waiting_for(list(in_flight))

    def _rows_in(self, step: InFlight[Step]) -> dict[RequestState, int]:
        """Of the requests that still want their results."""
        owners = map(self.stages.owner, step.work.rows)
        return {state: index for index, state in enumerate(owners) if state}

    # Recording, which waits for the device.

    def _record(self, launched: InFlight[Step]) -> None:
        step, counts = launched.work, self.stages.counts
        if step.phase == "decode" and any(map(self.stages.owner, step.rows)):
            counts.decode_steps += 1
        for row, outcome in zip(step.rows, launched.wait(), strict=True):
            if not (state := self.stages.owner(row)):
                continue
            if isinstance(outcome, Fault):
                self._fail(state, outcome)
                continue
            length = state.computed + len(row.tokens if step.phase == "prefill" else outcome.tokens)
            if not self._accepts(state, outcome, length, state.lease_of(length - 1), step.phase):
                continue
            if step.phase == "prefill":
                self.stages.count_prefilled(state, len(row.tokens))
                state.note_prefilled(length)
                made = self._prefixes.publish(state, state.computed, length)
                if self._tiers:
                    self._tiers.after_prefill(state, made, is_whole=length == state.prompt_length)
            else:
                counts.decode_tokens += len(outcome.tokens)
            recorded = self._advance(state, length, outcome)
            if row.drafts:
                counts.drafted_tokens += row.drafts
                counts.accepted_tokens += recorded - 1
            if state.holding:
                state.holding.slide(length)
            if step.phase == "prefill":  # a window takes its next pages before a new request can
                self.stages.make_room(state, state.prompt_length)

    def _record_imports(self) -> None:
        while self._imports:
            launched = self._imports.pop(0)
            faults = launched.wait()
            if not (state := self.stages.owner(launched.work)):
                continue
            if faults and isinstance(faults[0], Fault):
                self._fail(state, faults[0])
            else:
                self._prefixes.publish(state, 0, state.prompt_length)

    def _record_remote(self, state: RequestState, result: PrefillResult) -> None:
        """A prefill process's pages are its own affair, but the rest of its receipt must agree."""
        prediction = result.prediction
        lease = Lease(prediction.receipt.page, prediction.receipt.generation)
        if self._accepts(state, prediction, state.prompt_length, lease, "prefill"):
            self.stages.count_hit(state, result.hit)
            self.stages.count_prefilled(state, state.prompt_length - result.hit.tokens)
            self._advance(state, state.prompt_length, prediction)

    def _accepts(
        self, state: RequestState, prediction: Prediction, length: int, lease: Lease, stage: str
    ) -> bool:
        if self._check_receipts and (fault := state.receipt_fault(prediction, length, lease, stage)):
            self._fail(state, fault)
            return False
        return True

    def _advance(self, state: RequestState, length: int, prediction: Prediction) -> int:
        """Returns how many tokens the request gained."""
        request, state.computed = state.request, length
        new = length + 1 - state.known  # the others were known: the prompt's, or replayed
        before = len(request.token_ids)
        if new > 0:
            if export := request.export:
                payloads = self.device.export(state.row(length), export.first_entries)
                export.result = PrefillResult(prediction, state.hit, payloads)
            self._changed[request.id] = request
        for index in range(-new, 0):
            logits = None if prediction.logits is None else prediction.logits[index]
            request.record(prediction.tokens[index], prediction.logprobs[index], logits)
            self.stages.counts.generated_tokens += not request.is_idle
            if request.finish_reason:
                self._evict(state)
                break
        if new >= 0:
            self._drafting.learn(state, request.token_ids[before:], prediction.drafts)
        return len(request.token_ids) - before

    def _fail(self, state: RequestState, fault: Fault) -> None:
        self.stages.counts.faults += 1
        # The damage may have come from either pool, and a replay must not find it again.
        self._prefixes.forget(state.prefix_keys)
        if self._tiers:
            self._tiers.forget(state.prefix_keys)
        if self._replay_faults and not state.request.faults:
            state.request.faults.append(fault)
            self.stages.evict(state)
        else:
            self._abort(state, fault)

    def _abort(self, state: RequestState, fault: Fault) -> None:
        state.request.faults.append(fault)
        self._changed[state.id] = state.request
        state.request.end_early("aborted")
        self._evict(state)

    def _evict(self, state: RequestState) -> None:
        """It has ended."""
        self.stages.evict(state)
        if self._drafting.drafter and not state.request.is_idle:
            self._drafting.drafter.note_ended(state.request)


def _is_long(launched: InFlight[Import]) -> bool:
    return max(map(len, launched.work.leases)) > _LONG_HANDOFF_PAGES
