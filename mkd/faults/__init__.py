"""Break a running engine on purpose, to see what the page check makes of it.

Each injection does what a real bookkeeping bug would do. Where that takes a second party, a ghost stands
in for a request that came and went.
"""

from mkd.base import jax_settings, validate
from mkd.engine.engine import Engine, Internals
from mkd.errors import RequestError
from mkd.faults import in_flight, pages, slots
from mkd.faults.in_flight import HANDOFF_KINDS, SNAPSHOT_KINDS, Saboteur
from mkd.scheduler.request import Request
from mkd.scheduler.state import RequestState

__all__ = ["HANDOFF_KINDS", "KINDS", "SNAPSHOT_KINDS", "STATE_KINDS", "UNDETECTED_KINDS", "inject"]

UNDETECTED_KINDS = ("bit_flip",)
STATE_KINDS = tuple(slots.FAULTS)
KINDS = tuple(
    kind
    for kind in (*pages.FAULTS, *in_flight.FAULTS)
    if kind not in HANDOFF_KINDS + SNAPSHOT_KINDS + UNDETECTED_KINDS
)


def inject(llm: Engine, request: Request, kind: str) -> None:
    """Make `request` the victim of a fault. If it cannot take effect, raise RequestError and damage nothing.

    `KINDS`, `STATE_KINDS` and `UNDETECTED_KINDS` apply to a decoding request, `HANDOFF_KINDS` to one not yet
    handed off, and `SNAPSHOT_KINDS` to one whose prefill has yet to go on from a snapshot.
    """
    kinds = [*KINDS, *HANDOFF_KINDS, *STATE_KINDS, *SNAPSHOT_KINDS, *UNDETECTED_KINDS]
    validate.known_names("fault kind", [kind], kinds, RequestError)
    if not isinstance(request, Request):
        raise RequestError(f"{request!r} was not submitted to this engine")

    @jax_settings.standalone
    def strike(engine: Internals) -> str | None:
        if obstacle := _obstacle(engine, request, kind):
            return obstacle
        victim = engine.scheduler.stages.live[request.id]
        if kind in in_flight.FAULTS:
            Saboteur.of(engine).add(victim, kind)
        else:
            (pages.FAULTS | slots.FAULTS)[kind](engine, victim)
        return "it has ended" if request.finish_reason else None

    if obstacle := llm.with_internals(strike):
        raise RequestError(f"cannot inject {kind} into request {request.id}: {obstacle}")


def _obstacle(engine: Internals, request: Request, kind: str) -> str | None:
    stages, device = engine.scheduler.stages, engine.scheduler.device
    if request.finish_reason:
        return "it has ended"
    if not (victim := stages.state_of(request)):
        return "it was not submitted to this engine"
    if kind in STATE_KINDS + SNAPSHOT_KINDS and stages.decode_pool.recurrent_group is None:
        return "the model has no recurrent state"
    if kind in in_flight.FAULTS and isinstance(device, Saboteur) and request.id in device.kinds:
        return "another injection is waiting for its next step or handoff"
    if kind in SNAPSHOT_KINDS:
        return (
            None if _will_read_a_snapshot(engine, victim) else "its prefill here will read no more snapshots"
        )
    if kind in HANDOFF_KINDS:
        if request.id in stages.decoding:
            return "it has already been handed off"
        return "it ends in prefill, with no handoff" if request.settings.max_tokens == 1 else None
    if request.id not in stages.decoding:
        return "it is not decoding yet; step first"
    if kind == "stale_input" and len({*request.prompt_token_ids, *request.token_ids}) < 2:
        return "all its tokens are the same"
    return (slots if kind in STATE_KINDS else pages).obstacle(engine, victim, kind)


def _will_read_a_snapshot(engine: Internals, victim: RequestState) -> bool:
    """Every prompt of more than a page leaves one before its last page, unless it finds one there."""
    sizes = engine.scheduler.sizes
    last = len(victim.reusable_keys) * sizes.page_size
    return bool(sizes.prefill_pages and last) and (not victim.holding or victim.computed <= last)
