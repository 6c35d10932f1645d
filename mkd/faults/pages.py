"""Faults in the pages that the host and the pool hold between steps.

Where a model has several cache groups of pages, they strike the last: the narrowest window's, the recent
tokens' or a drafter's.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from mkd.engine.engine import Internals
from mkd.faults.ghosts import last_paged_group, regrant, reuse, stamp_as_ghost
from mkd.scheduler.pool import GroupHolding
from mkd.scheduler.state import RequestState
from mkd.scheduler.work import Row, Step


def obstacle(engine: Internals, victim: RequestState, kind: str) -> str | None:
    pool, damaged = engine.scheduler.stages.decode_pool, last_paged_group(engine)
    pages = _tail(engine, victim) + 1 - _holding(engine, victim).first
    if kind == "swapped_pages" and pages < 2:
        return "it has only one page"
    needed = [int(kind == "double_allocation")] * len(pool.groups)
    needed[damaged] = {"wrong_page": 1, "foreign_row": pages, "foreign_pages": pages}.get(kind, 0)
    return None if pool.has_free(needed) else "the pool has no free page for the other party"


def _holding(engine: Internals, victim: RequestState) -> GroupHolding:
    assert victim.holding
    return victim.holding.groups[last_paged_group(engine)]


def _tail(engine: Internals, victim: RequestState) -> int:
    """The entry of the last page with tokens. Decode has written to it, so no one shares it."""
    return engine.scheduler.sizes.pages_for(victim.computed) - 1


def _stale_page(engine: Internals, victim: RequestState) -> None:
    """The page is freed early and rewritten by its next owner, while the victim still maps it."""
    holding = _holding(engine, victim)
    lease = holding.leases[_tail(engine, victim)]
    holding.allocator.release(lease)
    reuse(engine, last_paged_group(engine), lease.page)


def _double_allocation(engine: Internals, victim: RequestState) -> None:
    """The page is granted again while held, and its second owner decodes into it."""
    holding, allocators = _holding(engine, victim), engine.scheduler.stages.decode_pool.allocators
    page = holding.leases[_tail(engine, victim)].page
    leases = [regrant(one, page) if one is holding.allocator else one.grant() for one in allocators]
    pages, generations = (
        tuple(np.uint32(word).tobytes() for word in words) for words in zip(*leases, strict=True)
    )
    engine.workers.decode.launch(Step("decode", (Row(pages, generations, b"", 0, (0,)),)))
    for allocator, lease in zip(allocators, leases, strict=True):
        allocator.release(lease)


def _map_ghost_pages(engine: Internals, victim: RequestState, first: int) -> None:
    """From `first` on, map a ghost's pages under its generations, as if the counters happened to be equal."""
    holding = _holding(engine, victim)
    leases = [holding.allocator.grant() for _ in range(first, _tail(engine, victim) + 1)]
    stamp_as_ghost(engine, last_paged_group(engine), leases, first, victim.computed)
    for entry, lease in enumerate(leases, start=first):
        holding.pages[entry], holding.generations[entry] = lease
        holding.allocator.release(holding.leases[entry])
        holding.leases[entry] = lease  # kept from reuse, or its next owner would give the fault away


def _foreign_pages(engine: Internals, victim: RequestState) -> None:
    """The victim swaps holdings with a ghost of the same length, whose leases and stamps all agree."""
    assert victim.holding
    holding, group = _holding(engine, victim), last_paged_group(engine)
    ghost = GroupHolding(holding.allocator, first=holding.first)
    ghost.grow(_tail(engine, victim) + 1)
    stamp_as_ghost(engine, group, list(ghost.leases.values()), ghost.first, victim.computed)
    holding.release_from(0)
    victim.holding.groups[group] = ghost


def _swapped_pages(engine: Internals, victim: RequestState) -> None:
    holding = _holding(engine, victim)
    first, tail = holding.first, _tail(engine, victim)
    for words in (holding.pages, holding.generations):
        words[first], words[tail] = words[tail], words[first]


def _length_off_by_one(engine: Internals, victim: RequestState) -> None:
    victim.computed -= 1


def _page_out_of_range(engine: Internals, victim: RequestState) -> None:
    holding = _holding(engine, victim)
    holding.pages[_tail(engine, victim)] = len(holding.allocator.holders)


def _edit_contents(edit: Callable[[jax.Array], jax.Array], engine: Internals, victim: RequestState) -> None:
    """Change the victim's last page in the model's own last group of pages, and leave its stamp as it is."""
    assert victim.holding
    held = engine.workers.decode.caches[0]
    cache = held.cache
    index = max(at for at, group in enumerate(cache.groups) if not group.is_recurrent)
    group, page = cache.only(index), victim.holding.groups[index].leases[_tail(engine, victim)].page
    for layer in group.layers:
        for name, pages in layer.items():
            edited = pages.orient(pages.encode(edit(pages.decode(pages.gather(jnp.int32(page))))))
            arrays = jax.tree.map(
                lambda old, new: jax.device_put(old.at[page].set(new), old.sharding), pages.arrays, edited
            )
            layer[name] = pages.replace(arrays=arrays)
    held.cache = cache.with_group(index, group)


FAULTS: dict[str, Callable[[Internals, RequestState], None]] = {
    "stale_page": _stale_page,
    "double_allocation": _double_allocation,
    "wrong_page": lambda engine, victim: _map_ghost_pages(engine, victim, _tail(engine, victim)),
    "swapped_pages": _swapped_pages,
    "foreign_row": lambda engine, victim: _map_ghost_pages(engine, victim, _holding(engine, victim).first),
    "length_off_by_one": _length_off_by_one,
    "page_out_of_range": _page_out_of_range,
    "nan_contents": functools.partial(_edit_contents, lambda values: values * jnp.nan),
    "foreign_pages": _foreign_pages,
    "bit_flip": functools.partial(_edit_contents, jnp.negative),  # each value's sign bit
}
