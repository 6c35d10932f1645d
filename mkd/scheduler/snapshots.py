"""Where a prompt's recurrent state is kept for the prefix cache.

A snapshot weighs as much as thousands of tokens' pages, and can be taken only where a chunk ends. So there
are few: before a prompt's last page, at intervals, and where it parts from another prompt.
"""

import bisect
from collections.abc import Iterable

from mkd.base.arithmetic import round_up
from mkd.scheduler.pool import Hits, Pool, first_miss
from mkd.scheduler.sizes import Sizes
from mkd.scheduler.state import RequestState


def plan(state: RequestState, pool: Pool, hits: Hits, sizes: Sizes) -> set[int]:
    """The lengths at which to take them, for a prompt that starts from `hits`."""
    if pool.recurrent_group is None:
        return set()
    keys, start = state.reusable_keys, first_miss(hits)
    seen_before = pool.pages_of(keys, 0)[0].stop  # its pages are there, so another prompt went this far
    interval = round_up(sizes.snapshot_pages, sizes.pages_for(sizes.prefill_chunk))
    ends = len(keys), seen_before, *range(start + interval, len(keys), interval)
    return {end * sizes.page_size for end in ends if end > start}


def ask_of_others(state: RequestState, hits: Hits, others: Iterable[RequestState], page_size: int) -> bool:
    """If one of them has yet to finish a longer prefix of this prompt, have it leave a snapshot there."""
    for other in others:
        common = _pages_in_common(state, other)
        if common > first_miss(hits) and common * page_size > other.computed:
            other.snapshots_due.add(common * page_size)
            return True
    return False


def _pages_in_common(first: RequestState, second: RequestState) -> int:
    """Keys are chained, so two prompts' keys never agree again once they differ."""
    ours, theirs = first.reusable_keys, second.reusable_keys
    return bisect.bisect(range(min(len(ours), len(theirs))), False, key=lambda at: ours[at] != theirs[at])
