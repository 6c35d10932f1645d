"""The second party to a fault: a request that came and went, with real leases, contents and stamps."""

from collections.abc import Sequence

import numpy as np

from mkd.cache.payload import Part
from mkd.engine.engine import Internals
from mkd.scheduler.allocator import Allocator, Lease
from mkd.scheduler.ledger import Digests


def last_paged_group(engine: Internals) -> int:
    return max(at for at, group in enumerate(engine.scheduler.sizes.decode_groups) if not group.is_recurrent)


def stamp_as_ghost(
    engine: Internals, group: int, leases: Sequence[Lease], first_entry: int = 0, length: int = 1
) -> None:
    """Import pages of another sequence of `length` tokens, as its handoff would."""
    workers, page_size = engine.workers, engine.scheduler.sizes.page_size
    tokens = [workers.decode.weights.setup.config.vocab] * length  # which no real request can have
    ghost = Digests()
    ghost.extend(tokens, "prefill")
    digests = ghost.by_page(length, page_size)
    part, held = Part(group, range(1)), workers.decode.cache_of(group)
    blank, _, _ = held.deserialise(held.blank_payload(part), part)
    for entry, lease in enumerate(leases, start=first_entry):
        end = min((entry + 1) * page_size, length)
        handoff = blank.replace(
            digests=np.full(1, digests[entry], np.uint32), lengths=np.full(1, end, np.uint32)
        )
        held.import_pages(handoff, group, [lease])


def regrant(allocator: Allocator, page: int) -> Lease:
    """What an allocator does after it has lost track of a page's holder."""
    allocator.free[page] = None
    allocator.free.move_to_end(page, last=False)
    return allocator.grant()


def reuse(engine: Internals, group: int, page: int) -> None:
    allocator = engine.scheduler.stages.decode_pool.allocators[group]
    ghost = regrant(allocator, page)
    stamp_as_ghost(engine, group, [ghost])
    allocator.release(ghost)
