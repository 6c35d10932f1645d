"""Faults on the way to the device and back. Each stands in for `launch`, once."""

import functools
from collections.abc import Callable, Sequence

from mkd.base import jax_settings
from mkd.engine.engine import Internals
from mkd.faults import slots
from mkd.faults.ghosts import last_paged_group, reuse
from mkd.scheduler.state import RequestState
from mkd.scheduler.work import Import, InFlight, Outcomes, Prediction, Row, Step

HANDOFF_KINDS = ("lost_handoff", "late_handoff")
SNAPSHOT_KINDS = ("overwritten_snapshot",)

Launch = Callable[[Step | Import], InFlight]


def _stale_input(engine: Internals, victim: RequestState, work: Step, launch: Launch) -> InFlight:
    """The victim's row is fed the latest earlier token that differs from the right one."""
    known, rows = victim.request.prompt_token_ids + victim.request.token_ids, list(work.rows)
    index = _index_of(victim, work)
    earlier_first = [*reversed(known[: victim.computed]), *known]
    stale = next(token for token in earlier_first if token != rows[index].tokens[0])
    rows[index] = rows[index]._replace(tokens=(stale, *rows[index].tokens[1:]))
    return launch(work._replace(rows=tuple(rows)))


def _crossed_outputs(engine: Internals, victim: RequestState, work: Step, launch: Launch) -> InFlight:
    """The victim is given the result of the row before it, or of a ghost's if it is alone."""
    launched, index = launch(work), _index_of(victim, work)

    def crossed() -> Outcomes:
        outcomes = list(launched.wait())
        own, other = outcomes[index], outcomes[index - 1]
        if isinstance(own, Prediction):
            if not isinstance(other, Prediction) or other.receipt == own.receipt:
                tokens = [
                    (token + 1) % engine.workers.decode.weights.setup.config.vocab for token in own.tokens
                ]
                other = own._replace(
                    tokens=tokens, receipt=own.receipt._replace(digest=own.receipt.digest ^ 1)
                )
            outcomes[index] = other._replace(logits=own.logits)
        return outcomes

    return launched._replace(wait=crossed)


def _lost_handoff(engine: Internals, victim: RequestState, work: Import, launch: Launch) -> InFlight:
    return launch(work._replace(leases=({},) * len(work.leases)))


@jax_settings.standalone
def _late_handoff(engine: Internals, victim: RequestState, work: Import, launch: Launch) -> InFlight:
    """The transfer is given up for lost and its last page reused. Then the data arrives after all."""
    group = last_paged_group(engine)
    if leases := work.leases[group]:  # a prefill process may have been asked for none before the injection
        reuse(engine, group, leases[max(leases)].page)
    return launch(work)


@jax_settings.standalone
def _overwritten_snapshot(engine: Internals, victim: RequestState, work: Step, launch: Launch) -> InFlight:
    slots.overwrite_snapshot(engine, work.rows[_index_of(victim, work)])
    return launch(work)


def _strikes(kind: str, victim: RequestState, work: Step | Import) -> bool:
    """Whether this work of the victim's is what the fault waits for."""
    if isinstance(work, Import):
        return kind in HANDOFF_KINDS
    if work.phase == "decode":
        return kind not in HANDOFF_KINDS + SNAPSHOT_KINDS
    held = victim.holding and victim.holding.recurrent
    return kind in SNAPSHOT_KINDS and bool(held and held.has_snapshot)


def _index_of(victim: RequestState, work: Step) -> int:
    return [row.request_id for row in work.rows].index(victim.id)


FAULTS: dict[str, Callable[..., InFlight]] = {
    "stale_input": _stale_input,
    "crossed_outputs": _crossed_outputs,
    "lost_handoff": _lost_handoff,
    "late_handoff": _late_handoff,
    "overwritten_snapshot": _overwritten_snapshot,
}


class Saboteur:
    """Stands between the scheduler and its device, and tampers with each victim's next step or handoff."""

    def __init__(self, engine: Internals) -> None:
        self.kinds: dict[int, str] = {}  # by request id
        self._engine, self._device = engine, engine.scheduler.device

    @classmethod
    def of(cls, engine: Internals) -> "Saboteur":
        if not isinstance(engine.scheduler.device, Saboteur):
            engine.scheduler.device = cls(engine)
        return engine.scheduler.device

    def add(self, victim: RequestState, kind: str) -> None:
        live = self._engine.scheduler.stages.live
        self.kinds = {id: waiting for id, waiting in self.kinds.items() if id in live} | {victim.id: kind}
        if kind in HANDOFF_KINDS:  # there must be a transfer to act on, even if the whole prompt is there
            victim.may_share_decode_pages = False

    def reset(self) -> None:
        self._device.reset()

    def export(self, source: Row, first_entries: Sequence[int]) -> Sequence[object]:
        return self._device.export(source, first_entries)

    def launch(self, work: Step | Import) -> InFlight:
        ids = [work.request_id] if isinstance(work, Import) else [row.request_id for row in work.rows]
        launch: Launch = self._device.launch
        for id in filter(self.kinds.__contains__, ids):
            victim = self._engine.scheduler.stages.live[id]
            if _strikes(self.kinds[id], victim, work):
                victim.may_share_decode_pages = True
                tamper = FAULTS[self.kinds.pop(victim.id)]
                launch = functools.partial(tamper, self._engine, victim, launch=launch)
        return launch(work)
