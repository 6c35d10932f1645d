"""Layers that keep the same kind of state form a group, with pages, stamps and a table of its own.

A group says which of a sequence's pages are still needed. The allocator, the check, the handoff and the
prefix cache all ask it that, and none asks which kind of group it is.

With `kv_recent`, the same layers have further groups, which hold wide copies of some pages. Which copy of a
page a query reads depends on the query's position alone.

Recurrent layers form a group whose pages are called slots. A slot holds the state after a whole sequence, so
it counts as the entry of that sequence's last token, and no earlier entry is needed.
"""

import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from mkd.base.arithmetic import ceil_div
from mkd.config import ModelConfig, Precision
from mkd.errors import OptionError
from mkd.formats import KvFormat
from mkd.formats.kv import BF16_KV, FloatKv

Copy = Literal["", "first", "recent"]  # the pages in their own format, or which of them a wide copy holds


class CacheGroup(NamedTuple):
    """The layers that keep every token, a sliding window of one size or recurrent state, or a wide copy."""

    layers: tuple[int, ...]
    window: int | None = None  # how many tokens a query sees, its own included
    copy: Copy = ""
    recent: int = 0  # the layers' `kv_recent`, whichever copy this is
    has_wide_first_page: bool = False  # likewise
    is_recurrent: bool = False

    def first_entry(self, cached: Any, page_size: int) -> Any:
        """The first page that the next token needs, after so many: an integer, or an array of them."""
        if (reach := self._reach(page_size)) is None:
            return 0
        first = (cached - reach) * (cached > reach) // page_size
        return (first > 0) * 1 if self.copy == "first" else first

    @property
    def end_entry(self) -> int:
        """It holds no page from this one on."""
        return 1 if self.copy == "first" else sys.maxsize

    def held(self, entries: range) -> range:
        if self.is_recurrent:
            return entries[-1:] or entries
        return range(min(entries.start, self.end_entry), min(entries.stop, self.end_entry))

    def needed(self, cached: int, tokens: int, page_size: int) -> range:
        """The entries that a step needs, if it takes a sequence from `cached` to so many tokens."""
        return self.held(range(self.first_entry(cached, page_size), ceil_div(tokens, page_size)))

    def most_pages(self, chunk: int, page_size: int) -> int:
        """That one sequence needs at once, if a step adds at most `chunk` tokens to it."""
        if self.is_recurrent:
            return 1
        if (reach := self._reach(page_size)) is None:
            return self.end_entry
        return min(ceil_div(reach + chunk - 1, page_size) + 1, self.end_entry)

    def most_read(self, page_size: int) -> int:
        """Pages that one query reads, of a wide copy."""
        return 1 if self.copy == "first" else ceil_div(self.recent, page_size)

    def spans(self, positions: Array, page_size: int) -> Array | None:
        """As `Rows.spans`: the pages that queries at these positions read from this copy and no other."""
        if not self.recent:
            return None
        end = positions // page_size + 1
        recent = jnp.maximum(end - ceil_div(self.recent, page_size), 0)
        narrow = jnp.minimum(recent, int(self.has_wide_first_page))
        bounds = {"first": (jnp.zeros_like(end), narrow), "": (narrow, recent), "recent": (recent, end)}
        return jnp.stack(bounds[self.copy], axis=-1)

    def _reach(self, page_size: int) -> int | None:
        """How many cached tokens back the next one needs pages.

        The last one's is always needed, since the next digest goes on from its stamp.
        """
        if self.is_recurrent:
            return 1
        reaches = [] if self.window is None else [self.window - 1]
        if self.copy == "recent":
            reaches.append((self.most_read(page_size) - 1) * page_size)
        return max(min(reaches), 1) if reaches else None


def cache_groups(config: ModelConfig, precision: Precision) -> tuple[CacheGroup, ...]:
    """The widest window first, then any wide copies, and any recurrent state last."""
    recent = precision.kv_recent if _gains_from_a_wide_copy(config, precision) else 0
    # Balancing suits ordinary keys. The first few are unlike the rest, and most queries lean on them.
    has_wide_first_page = bool(recent) and config.has_key_balance
    copies: list[Copy] = [""]
    if has_wide_first_page:
        copies.append("first")
    if recent:
        copies.append("recent")
    windows = {index: layer.window for index, layer in enumerate(config.layer_configs) if layer.cached}
    paged = tuple(
        CacheGroup(
            tuple(index for index, its in windows.items() if its == window),
            window,
            copy,
            recent,
            has_wide_first_page,
        )
        for copy in copies
        for window in sorted(set(windows.values()), key=lambda window: -(window or sys.maxsize))
    )
    if not config.recurrent_layers:
        return paged
    return *paged, CacheGroup(config.recurrent_layers, is_recurrent=True)


def _gains_from_a_wide_copy(config: ModelConfig, precision: Precision) -> bool:
    """A drafter changes no output, and a cache of plain floats is wide already."""
    return not config.drafter and any(
        not isinstance(precision.cached_format(layer, name), FloatKv)
        for layer in range(config.layers)
        for name in config.cached(layer)
        if is_attended(name)
    )


def is_attended(name: str) -> bool:
    """Index keys only choose tokens, and have no wide copy."""
    return name != "index_keys"


def copy_name(copy: Copy, name: str) -> str:
    """The key of a layer's pages, such as "recent keys"."""
    return f"{copy} {name}" if copy else name


def split_name(key: str) -> tuple[str, str]:
    """The reverse."""
    copy, _, name = key.rpartition(" ")
    return copy, name


def formats_held(config: ModelConfig, precision: Precision, layer: int, copy: Copy) -> dict[str, KvFormat]:
    """Of one copy of a layer's pages, by their names in `LayerConfig.cached` or `LayerConfig.state`."""
    if state := config.layer_configs[layer].state:
        return {name: precision.state_format(layer, name) for name in state}
    formats = {name: precision.cached_format(layer, name) for name in config.cached(layer)}
    if not copy:
        return formats
    return {
        name: format if isinstance(format, FloatKv) else BF16_KV
        for name, format in formats.items()
        if is_attended(name)
    }


def source_of(group: CacheGroup, sources: Sequence[CacheGroup]) -> int:
    """Which of prefill's groups fills one of decode's: the same copy if there is one, or else the pages."""
    by_copy = {
        one.copy: index
        for index, one in enumerate(sources)
        if (one.window, one.is_recurrent) == (group.window, group.is_recurrent)
    }
    index = by_copy[group.copy if group.copy in by_copy else ""]
    if 0 < sources[index].recent < group.recent:
        raise OptionError(
            f"decode's kv_recent is {group.recent}, but prefill keeps only {sources[index].recent} tokens "
            "wide to hand over; give prefill as many, or none"
        )
    return index
