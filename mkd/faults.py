"""Break a running engine on purpose, to see what the page check makes of it.

Each injection does what a real bookkeeping bug would do. Where that takes a second party, a ghost stands
in for a request that came and went: it takes real leases and writes real KV and stamps.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mkd.base import validate
from mkd.engine import Engine
from mkd.errors import RequestError
from mkd.scheduler.allocator import Lease
from mkd.scheduler.holding import GENERATION, PAGE, Holding
from mkd.scheduler.request import Request
from mkd.worker import batch

__all__ = ["HANDOFF_KINDS", "KINDS", "UNDETECTED_KINDS", "inject"]


def inject(llm: Engine, request: Request, kind: str) -> None:
    """Make `request` the victim of a fault. If it cannot take effect, raise RequestError and change nothing.

    `KINDS` and `UNDETECTED_KINDS` apply to a decoding request, `HANDOFF_KINDS` to one not yet handed off.
    """
    validate.known_names("fault kind", [kind], [*KINDS, *HANDOFF_KINDS, *UNDETECTED_KINDS], RequestError)
    with llm._lock:
        llm.stats()  # recovers from an interrupt, if there was one
        if obstacle := _obstacle(llm, request, kind):
            raise RequestError(f"cannot inject {kind} into request {request.id}: {obstacle}")
        with llm._changing():
            if kind in HANDOFF_KINDS:
                request.intercept_handoff = lambda leases: _HANDOFF_INJECTIONS[kind](llm, leases)
            else:
                assert request.holding
                (_INJECTIONS | _UNDETECTED_INJECTIONS)[kind](llm, request.holding)


def _obstacle(llm: Engine, request: Request, kind: str) -> str | None:
    scheduler = llm._scheduler
    if not llm._is_live(request):
        return "it has ended"
    if kind in HANDOFF_KINDS:
        if request.id in scheduler.decoding:
            return "it has already been handed off"
        if request.settings.max_tokens == 1:
            return "it ends in prefill, with no handoff"
        return "another injection is waiting for its handoff" if request.intercept_handoff else None
    if request.id not in scheduler.decoding or not request.holding:
        return "it is not decoding yet; step first"
    pages = _tail(request.holding) + 1
    if kind == "swapped_pages" and pages < 2:
        return "it has only one page"
    if {"wrong_page": 1, "foreign_row": pages}.get(kind, 0) > len(scheduler.decode_allocator.free):
        return "the pool has no free page for the other party"
    return None


def _tail(victim: Holding) -> int:
    """The entry of the last page with tokens. Decode has written to it, so no one shares it."""
    return (victim.length - 1) // victim.page_size


def _stamp_as_ghost(llm: Engine, leases: Sequence[Lease], first_entry: int = 0, length: int = 1) -> None:
    """Import another sequence's pages, as its handoff would."""
    worker = llm._worker
    blank, _ = worker.export_pages(None, 0, 1)
    for entry, lease in enumerate(leases, start=first_entry):
        end = max(min((entry + 1) * worker.sizes.page_size, length), 1)
        handoff = blank.replace(
            digests=np.full(1, 0x6057 + entry, np.uint32), lengths=np.full(1, end, np.uint32)
        )
        worker.import_pages(handoff, [lease.page], [lease.generation])


def _regrant(llm: Engine, page: int) -> Lease:
    """What an allocator does after it has lost track of a page's holder."""
    pool = llm._scheduler.decode_allocator
    pool.free[page] = None
    pool.free.move_to_end(page, last=False)
    return pool.grant()


def _stale_page(llm: Engine, victim: Holding) -> None:
    """The page is freed early and rewritten by its next owner, while the victim still maps it."""
    lease = victim.leases[_tail(victim)]
    victim.allocator.release(lease)
    ghost = _regrant(llm, lease.page)
    _stamp_as_ghost(llm, [ghost])
    victim.allocator.release(ghost)


def _double_allocation(llm: Engine, victim: Holding) -> None:
    """The page is granted again while held, and its second owner decodes into it."""
    ghost = Holding(victim.allocator, victim.page_size, 1)
    ghost.add(_regrant(llm, victim.leases[_tail(victim)].page))
    table = batch.page_table([ghost], 1, 1, llm._worker.sizes.table_width)
    llm._worker.run("decode", table, np.zeros(1, np.int32))
    ghost.release()


def _map_ghost_pages(llm: Engine, victim: Holding, first: int) -> None:
    """From `first` on, map a ghost's pages under its generations, as if the counters happened to be equal."""
    leases = [victim.allocator.grant() for _ in range(first, _tail(victim) + 1)]
    _stamp_as_ghost(llm, leases, first, victim.length)
    for entry, lease in enumerate(leases, start=first):
        victim.entries[[PAGE, GENERATION], entry] = lease
        victim.allocator.release(victim.leases[entry])
        victim.leases[entry] = lease  # kept from reuse, or its next owner would give the fault away


def _swapped_pages(llm: Engine, victim: Holding) -> None:
    mapping, tail = victim.entries[PAGE : GENERATION + 1], _tail(victim)
    mapping[:, [0, tail]] = mapping[:, [tail, 0]]


def _length_off_by_one(llm: Engine, victim: Holding) -> None:
    victim.length -= 1


def _page_out_of_range(llm: Engine, victim: Holding) -> None:
    victim.entries[PAGE, _tail(victim)] = llm._worker.sizes.decode_pages


def _edit_contents(llm: Engine, victim: Holding, edit: Callable[[jax.Array], jax.Array]) -> None:
    """Change the victim's last page in every layer, and leave its stamp as it is."""
    page, cache = victim.leases[_tail(victim)].page, llm._worker.caches["decode"]
    for layer in cache.layers:
        for name, pool in layer.items():
            edited = pool.data.at[page].set(pool.encode(edit(pool.decode(pool.data[page]))))
            layer[name] = pool.replace(data=jax.device_put(edited, pool.data.sharding))


def _lost_handoff(llm: Engine, leases: Sequence[Lease]) -> bool:
    return False


def _late_handoff(llm: Engine, leases: Sequence[Lease]) -> bool:
    """The transfer is given up for lost and its last page reused. Then the data arrives after all."""
    ghost = _regrant(llm, leases[-1].page)
    _stamp_as_ghost(llm, [ghost])
    llm._scheduler.decode_allocator.release(ghost)
    return True


_INJECTIONS: dict[str, Callable[[Engine, Holding], None]] = {
    "stale_page": _stale_page,
    "double_allocation": _double_allocation,
    "wrong_page": lambda llm, victim: _map_ghost_pages(llm, victim, _tail(victim)),
    "swapped_pages": _swapped_pages,
    "foreign_row": lambda llm, victim: _map_ghost_pages(llm, victim, 0),
    "length_off_by_one": _length_off_by_one,
    "page_out_of_range": _page_out_of_range,
    "nan_contents": lambda llm, victim: _edit_contents(llm, victim, lambda values: values * jnp.nan),
}
_UNDETECTED_INJECTIONS: dict[str, Callable[[Engine, Holding], None]] = {
    "bit_flip": lambda llm, victim: _edit_contents(llm, victim, jnp.negative),  # each value's sign bit
}
# Each returns whether the data is then delivered.
_HANDOFF_INJECTIONS = {"lost_handoff": _lost_handoff, "late_handoff": _late_handoff}

KINDS = tuple(_INJECTIONS)
HANDOFF_KINDS = tuple(_HANDOFF_INJECTIONS)
UNDETECTED_KINDS = tuple(_UNDETECTED_INJECTIONS)
