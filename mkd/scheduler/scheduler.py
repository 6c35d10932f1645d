"""Continuous batching over two pools. A step prefills about one chunk, then decodes one token for all.

Each piece of work is planned on the host, launched on the device, and recorded when its result is in.
Overlap changes only which result is recorded: the next decode step is launched first, and takes its input
tokens on the device. A request that turns out to have ended has had one spare row, which is dropped.
"""

from mkd.scheduler import planning
from mkd.scheduler.plans import Device, Fetch, HandoffPlan, Plan, Sizes, StepPlan
from mkd.scheduler.recorder import Claim, Flight, Recorder
from mkd.scheduler.remote_prefill import RemotePrefill
from mkd.scheduler.request import Request
from mkd.scheduler.stages import Stages


class Scheduler:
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
    ) -> None:
        """Prefill is apart if it has devices of its own. With `fetch`, other processes do it."""
        self.device, self.sizes = device, sizes
        self.stages = Stages(sizes, prefix_cache)
        self.recorder = Recorder(
            self.stages, device.export, replay_faults=replay_faults, check_receipts=check_receipts
        )
        self._remote = RemotePrefill(self.stages, self.recorder, fetch) if fetch else None
        self._overlap, self._prefill_runs_beside = overlap, overlap and prefill_is_apart
        self._forget_flights()

    def restart(self) -> None:
        """Forget both pools and queue every unfinished request for replay. Any state may precede this."""
        self.device.reset()
        self.stages.queue_everything()
        self._forget_flights()

    def cancel(self, request: Request) -> None:
        request.end_early("cancelled")
        self.recorder.changed.pop(request.id, None)
        self.stages.evict(request)
        if self._remote:
            self._remote.abandon_lapsed()

    def step(self) -> list[Request]:
        """Returns the requests that gained a token or ended in it."""
        if self._remote:
            self._remote.send()
            for plan in self._remote.arrivals():
                self._handoffs.append(self._launch(plan))
            self._decode()
            self._remote.abandon_lapsed()
        else:
            self._prefill()
            self._decode()
        changed, self.recorder.changed = list(self.recorder.changed.values()), {}
        return changed

    def _forget_flights(self) -> None:
        self.ahead: Flight | None = None  # the decode step that was launched for the next `step`
        self._prefill_flight: Flight | None = None
        self._handoffs: list[Flight] = []
        self._is_turn_of_the_shortest = False
        if self._remote:
            self._remote.abandon_lapsed()

    def _launch(self, plan: Plan) -> Flight:
        ids = [plan.request_id] if isinstance(plan, HandoffPlan) else [row.request_id for row in plan.rows]
        return Flight(plan, self.device.launch(plan), [Claim.of(self.stages.live[id]) for id in ids])

    def _prefill(self) -> None:
        chunk, spent = self.sizes.prefill_chunk, 0
        while True:
            if flight := self._prefill_flight:
                if self._prefill_runs_beside and self.stages.decoding and not flight.pending.is_ready():
                    return
                self._prefill_flight = None
                self.recorder.record(flight)
            # Only now, or an export would queue behind a prefill step, and decode behind the export.
            self._hand_off()
            budget = self.sizes.prefill_budget if self.stages.decoding else None
            if spent >= (budget or chunk):
                return
            if not (plan := self._plan_prefill(min(chunk, budget - spent) if budget else chunk)):
                return
            self._prefill_flight = self._launch(plan)
            spent += sum(len(row.tokens) for row in plan.rows)

    def _plan_prefill(self, room: int) -> StepPlan | None:
        """While the oldest prompt needs several steps, every other step goes to the shortest."""
        was_their_turn, self._is_turn_of_the_shortest = self._is_turn_of_the_shortest, False
        if was_their_turn and (plan := planning.plan_prefill(self.stages, room, shortest_first=True)):
            return plan
        if plan := planning.plan_prefill(self.stages, room, shortest_first=False):
            oldest = plan.rows[0]
            prompt = self.stages.live[oldest.request_id].prompt_token_ids
            self._is_turn_of_the_shortest = oldest.start + len(oldest.tokens) < len(prompt)
        return plan

    def _hand_off(self) -> None:
        while request := planning.next_to_hand_off(self.stages):
            # Pages are shared only once their handoff is known to have been sound.
            if request.prefix_keys and any(
                flight.claims[0].request.prefix_keys[:1] == request.prefix_keys[:1]
                for flight in self._handoffs
            ):
                self._record_handoffs()
            if not (plan := planning.plan_handoff(self.stages, request)):
                return
            self._handoffs.append(self._launch(plan))

    def _record_handoffs(self) -> None:
        while self._handoffs:
            self.recorder.record(self._handoffs.pop(0))

    def _decode(self) -> None:
        flight, self.ahead = self.ahead, None
        if flight and not flight.rows_by_request():  # every row was spare
            self.recorder.record(flight)
            flight = None
        if not flight and (plan := planning.plan_decode(self.stages)):
            flight = self._launch(plan)
        if (
            flight
            and self._overlap
            and (plan := planning.plan_decode_ahead(self.stages, flight.rows_by_request()))
        ):
            self.ahead = self._launch(plan)
        self._record_handoffs()
        if flight:
            self.recorder.record(flight)
