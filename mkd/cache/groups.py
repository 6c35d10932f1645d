"""Layers that keep the same kind of state form a group, with pages, stamps and a table of its own.

A group says which of a sequence's pages are still needed. The allocator, the check, the handoff and the
prefix cache all ask it that, and none asks which kind of group it is.
"""

import sys
from typing import Any, NamedTuple

from mkd.base.arithmetic import ceil_div
from mkd.config import ModelConfig


class CacheGroup(NamedTuple):
    """The layers that keep every token, or those that keep a sliding window of one size."""

    layers: tuple[int, ...]
    window: int | None = None  # how many tokens a query sees, its own included

    def first_entry(self, cached: Any, page_size: int) -> Any:
        """The first page that the next token needs, after so many: an integer, or an array of them.

        The last cached token's page is always needed, since the next digest goes on from its stamp.
        """
        if self.window is None:
            return 0
        first_token = cached - max(self.window - 1, 1)
        return first_token * (first_token > 0) // page_size

    def most_pages(self, chunk: int, page_size: int) -> int:
        """That one sequence needs at once, if a step adds at most `chunk` tokens to it."""
        if self.window is None:
            return sys.maxsize
        return ceil_div(max(self.window - 1, 1) + chunk - 1, page_size) + 1


def cache_groups(config: ModelConfig) -> tuple[CacheGroup, ...]:
    """The widest first."""
    windows = [layer.window for layer in config.layer_configs]
    return tuple(
        CacheGroup(tuple(index for index, its in enumerate(windows) if its == window), window)
        for window in sorted(set(windows), key=lambda window: -(window or sys.maxsize))
    )
