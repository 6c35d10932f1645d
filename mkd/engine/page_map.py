"""The decode pool's page table beside the device's stamps, for people to look at."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mkd.base.display import html_table, table
from mkd.errors import Stamp
from mkd.scheduler.state import RequestState

_HEADER = ("request", "group", "entry", "page", "expected", "found", "")


@dataclass(frozen=True)
class MappedPage:
    """One entry of a request's row."""

    request_id: int
    entry: int  # its place in the request's row of the table
    page: int
    expected: Stamp  # from the request's lease and tokens
    found: Stamp | None  # on the device; None for a page outside the pool
    group: int  # its cache group, of which windows, `kv_recent` and recurrent state make several


class PageMap(tuple[MappedPage, ...]):
    """It prints as a table."""

    def __repr__(self) -> str:
        return table(_HEADER, self._cells())

    def _repr_html_(self) -> str:
        return html_table("Decode pages: generation / digest / length", _HEADER, self._cells())

    def _cells(self) -> list[list[str]]:
        return [
            [
                *map(str, (one.request_id, one.group, one.entry, one.page)),
                *("{} / {:08x} / {}".format(*stamp) if stamp else "" for stamp in (one.expected, one.found)),
                "ok" if one.expected == one.found else "MISMATCH",
            ]
            for one in self
        ]


def page_map(states: Iterable[RequestState], stamps: Sequence[np.ndarray], page_size: int) -> PageMap:
    mapped = []
    for state in states:
        assert state.holding
        digests = state.ledger.page_digests(state.computed, page_size)
        for group, held in enumerate(state.holding.groups):
            for entry in range(held.first, min(len(digests), held.end)):
                column, length = held.column(entry), min((entry + 1) * page_size, state.computed)
                page, expected = held.pages[column], Stamp(held.generations[column], digests[entry], length)
                found = Stamp(*stamps[group][page].tolist()) if page < len(stamps[group]) else None
                mapped.append(MappedPage(state.id, entry, page, expected, found, group))
    return PageMap(mapped)
