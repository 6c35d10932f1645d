"""Faults in recurrent state. Each leaves the victim's pages sound, so only its slot's stamp can tell."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from mkd.cache.table import OWN_SLOT, SNAPSHOT
from mkd.config import Phase
from mkd.engine.engine import Internals
from mkd.faults.ghosts import reuse, stamp_as_ghost
from mkd.scheduler.pool import SlotHolding
from mkd.scheduler.state import RequestState
from mkd.scheduler.work import Row, Step
from mkd.worker.worker import Worker


def obstacle(engine: Internals, victim: RequestState, kind: str) -> str | None:
    assert victim.holding
    if kind == "foreign_slot":
        return None if _holding(victim).allocator.free else "the pool has no free slot for the other party"
    if kind == "missed_step" and victim.computed + 1 >= victim.most_cached:
        return "no step would follow the one that is missed"
    has_room = kind == "stale_slot" or victim.holding.grow(victim.computed + 1)
    return None if has_room else "the pool has no free page for its next step"


def overwrite_snapshot(engine: Internals, row: Row) -> None:
    """Another request takes the snapshot that this prefill row starts from for its own slot, and goes on."""

    def in_place(lines: tuple[bytes, ...]) -> tuple[bytes, ...]:
        group = _group(engine, "prefill")
        return (
            *lines[:group],
            np.frombuffer(lines[group], np.uint32)[SNAPSHOT].tobytes(),
            *lines[group + 1 :],
        )

    ghost = row._replace(pages=in_place(row.pages), generations=in_place(row.generations))
    _step_on_the_slot_alone(engine.workers.prefill, ghost)


def _group(engine: Internals, phase: Phase = "decode") -> int:
    return next(at for at, group in enumerate(engine.scheduler.sizes.groups(phase)) if group.is_recurrent)


def _holding(victim: RequestState) -> SlotHolding:
    assert victim.holding and victim.holding.recurrent
    return victim.holding.recurrent


def _step_on_the_slot_alone(worker: Worker, row: Row) -> None:
    own = worker.caches[0]
    worker.launch(Step(worker.weights.setup.phase, (row._replace(is_steered=False),)))
    of_slots = own.stamps[-1]
    worker.undo_last_step()
    own.stamps = *own.stamps[:-1], of_slots


def _stale_slot(engine: Internals, victim: RequestState) -> None:
    """The slot is freed early and rewritten by its next owner, while the victim still maps it."""
    holding = _holding(victim)
    holding.allocator.release(holding.slots[OWN_SLOT])
    reuse(engine, _group(engine), holding.slots[OWN_SLOT].page)


def _foreign_slot(engine: Internals, victim: RequestState) -> None:
    """The victim gets the slot of a ghost of the same length, whose lease and stamp agree."""
    assert victim.holding
    holding, last = _holding(victim), engine.scheduler.sizes.pages_for(victim.computed) - 1
    ghost = SlotHolding(holding.allocator, first=holding.first)
    stamp_as_ghost(engine, _group(engine), ghost.slots, last, victim.computed)
    holding.release_from(0)
    victim.holding.groups[_group(engine)] = ghost


def _repeated_step(engine: Internals, victim: RequestState) -> None:
    """Its next token goes into the state now, as in a step that is dropped but not undone."""
    row = victim.decode_row(victim.computed, victim.tokens_at(victim.computed, 1))
    _step_on_the_slot_alone(engine.workers.decode, row)


def _missed_step(engine: Internals, victim: RequestState) -> None:
    """It decodes a token now, and what that did to its state is lost."""
    own, group = engine.workers.decode.caches[0], _group(engine)
    before = jax.tree.map(jnp.copy, own.cache.only(group))
    engine.scheduler.decode_alone(victim)
    own.cache = own.cache.with_group(group, before)


FAULTS: dict[str, Callable[[Internals, RequestState], None]] = {
    "stale_slot": _stale_slot,
    "foreign_slot": _foreign_slot,
    "repeated_step": _repeated_step,
    "missed_step": _missed_step,
}
