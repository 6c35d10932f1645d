"""What passes between the scheduler and the devices. Work is immutable, and refers to no live request."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from mkd.cache.receipt import Receipt
from mkd.cache.table import PageTable
from mkd.config import Phase
from mkd.errors import Fault
from mkd.scheduler.allocator import Lease
from mkd.scheduler.settings import Draw
from mkd.tiers.page import SavedPage


class Row(NamedTuple):
    """One request's part in one step."""

    # The first three are uint32 words. NumPy would cost microseconds a row.
    pages: tuple[bytes, ...]  # for each cache group
    generations: tuple[bytes, ...]
    digests: bytes  # of the pages that hold cached tokens
    start: int  # tokens already cached
    tokens: tuple[int, ...]  # that the step adds; see `result_of_row`
    request_id: int = -1
    attempt: int = 0  # a result is dropped if its request has since ended or been preempted
    draw: Draw | None = None
    forced: tuple[int, ...] = ()  # the tokens to take after the first few that choose one
    wants_logits: bool = False
    is_steered: bool = False  # its choices wait for a `RowSteering`
    drafts: int = 0  # how many of its last tokens may not stand


class RowSteering(NamedTuple):
    """One row of a `BatchSteering`. None stands for zeros."""

    banned: Sequence[np.ndarray | None]  # for each choice that may stand
    biases: np.ndarray | None
    uses: np.ndarray | None
    penalties: np.ndarray


def result_of_row(row: int) -> int:
    """Stands for the last token that the previous decode step chooses in that row, or for a draft after it.

    It is negative, as no id is. The row's start counts only the first token that stands in that step, and the
    device adds the others.
    """
    return ~row


def page_table(rows: Sequence[Row], height: int, groups: int, width: int) -> PageTable:
    """New NumPy arrays, padded to this size."""

    def stacked(lines: list[bytes], *shape: int) -> np.ndarray:
        words = bytearray().join(line.ljust(4 * width, b"\0") for line in lines)
        return np.frombuffer(words.ljust(4 * math.prod(shape), b"\0"), np.uint32).reshape(shape)

    pages = stacked([line for row in rows for line in row.pages], height, groups, width).view(np.int32)
    generations = stacked([line for row in rows for line in row.generations], height, groups, width)
    digests = stacked([row.digests for row in rows], height, width)
    starts = padded([row.start for row in rows], height, np.int32)
    counts = padded([len(row.tokens) for row in rows], height, np.int32)
    return PageTable(pages, generations, digests, starts, counts)  # type: ignore[arg-type]


def padded(values: Sequence[int], size: int, dtype: type) -> np.ndarray:
    array: np.ndarray = np.zeros(size, dtype)
    array[: len(values)] = values
    return array


class Step(NamedTuple):
    """One forward pass."""

    phase: Phase
    rows: tuple[Row, ...]
    drafts: int = 0  # that a drafter on the device is to make for each row

    @property
    def is_of_known_tokens(self) -> bool:
        return self.phase == "decode" and any(len(row.tokens) > 1 and row.forced for row in self.rows[:1])

    @property
    def is_steered(self) -> bool:
        return any(row.is_steered for row in self.rows)


class Import(NamedTuple):
    """The handoff of a prompt's pages to the decode pool."""

    request_id: int
    attempt: int
    source: Row | Sequence[object]  # a row of the prefill pool that adds no tokens, or payloads
    # For each cache group, the decode pages to fill, by entry. The others are there already, or not needed.
    leases: tuple[Mapping[int, Lease], ...]


class Prediction(NamedTuple):
    """What a step chose for one row: in prefill one token, and in decode one after each that stood."""

    tokens: Sequence[int]
    logprobs: Sequence[float]
    receipt: Receipt
    logits: np.ndarray | None = None  # [tokens, vocab]
    drafts: Sequence[int] = ()  # of the tokens after these


Outcomes = Sequence[Prediction | Fault]  # of a step, one for each row; of an import, its faults


Work = TypeVar("Work", Step, Import)


class InFlight(NamedTuple, Generic[Work]):
    """Work that has been launched, and not yet recorded."""

    work: Work
    wait: Callable[[], Outcomes]
    is_ready: Callable[[], bool]
    # A step that is steered must be given an item for each row, before anything else is launched.
    steer: Callable[[Sequence[RowSteering | None]], None] | None = None


class Device(Protocol):
    """What the scheduler needs of the workers."""

    def launch(self, work: Work) -> InFlight[Work]:
        """Start the work, and do not wait for it."""
        ...

    def export(self, source: Row, first_entries: Sequence[int]) -> Sequence[object]:
        """Each cache group's pages from its entry on, as payloads for another process. It does not wait."""
        ...

    def reset(self) -> None:
        """Forget what both pools hold."""
        ...


class PageAccess(Protocol):
    """What the prefix cache needs of the workers. Each call starts its work, and what it returns waits."""

    @property
    def page_bytes(self) -> Sequence[int]: ...

    def checksums(self, phase: Phase, group: int, pages: Sequence[int]) -> Sequence[Callable[[], int]]: ...

    def copy_out(self, group: int, pages: Sequence[int]) -> Callable[[], Sequence[SavedPage]]:
        """From the prefill pool. Any thread may wait for the result."""
        ...

    def copy_in(self, group: int, pages: Sequence[SavedPage], leases: Sequence[Lease]) -> None: ...


class Hit(NamedTuple):
    """How many of a prompt's tokens were cached, and how many of those lay outside the pool."""

    tokens: int = 0
    from_host: int = 0
    from_store: int = 0


class PrefillRequest(NamedTuple):
    """What a request needs of a prefill process."""

    request_id: int
    attempt: int
    prompt: Sequence[int]
    prefix_keys: Sequence[bytes]
    cache_salt: str
    entries: Sequence[range]  # of the pages to send, for each cache group
    draw: Draw | None
    forced: Sequence[int]  # its first token, if that is known
    steering: Mapping[str, Any]  # the settings that steer that token
    banned: np.ndarray | None  # by its grammar, as in `RowSteering`
    wants_logits: bool
    affinity: str | None
    is_idle: bool
    is_abandoned: threading.Event


class PrefillResult(NamedTuple):
    """What a prefill process sends back."""

    prediction: Prediction  # of the first token
    hit: Hit
    payloads: Sequence[object]  # the pages, on a device


Fetch = Callable[[PrefillRequest], Future[PrefillResult | Fault]]
