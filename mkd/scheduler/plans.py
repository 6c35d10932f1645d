"""What passes between the scheduler and the device. A plan is immutable, and refers to no live request."""

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from mkd.base.arithmetic import bucket_for, buckets, ceil_div
from mkd.cache.receipt import Receipt
from mkd.config import Phase
from mkd.errors import Fault
from mkd.scheduler.allocator import Lease
from mkd.scheduler.settings import Settings

LARGEST_BATCH = 4096
_SHORTEST_CHUNK, _MOST_PREFILL_ROWS = 16, 16


@dataclass(frozen=True)
class Sizes:
    page_size: int
    prefill_pages: int
    decode_pages: int
    max_context: int
    max_batch: int
    prefill_chunk: int
    max_queue: int
    prefill_budget: int | None = None
    has_few_shapes: bool = False  # steps are padded further, so that there are fewer to compile
    token_ways: int = 1  # devices among which the decode pool's pages are divided

    @property
    def table_width(self) -> int:
        return self.pages_for(self.max_context)

    @property
    def longest_request(self) -> int:
        """The most tokens that one request can have, prompt and output together."""
        return min(self.max_context, self.decode_pages * self.page_size)

    def pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_size)

    @property
    def prefill_widths(self) -> list[int]:
        """The lengths to which the rows of a prefill step are padded."""
        widths = buckets(_SHORTEST_CHUNK, self.prefill_chunk)
        return sorted({max(widths[-1] // 8, _SHORTEST_CHUNK), widths[-1]}) if self.has_few_shapes else widths

    @property
    def decode_heights(self) -> list[int]:
        """The numbers of rows to which a decode step is padded."""
        heights = buckets(1, self.max_batch)
        # Rows of padding read no KV and no expert, so up to 32 they should cost a GPU little.
        is_kept = (
            height in (2, heights[-1]) or height >= 32 or not self.has_few_shapes for height in heights
        )
        return list(itertools.compress(heights, is_kept))

    def step_shapes(self, phase: Phase) -> list[tuple[int, int]]:
        """The rows, and tokens a row, of every step that the phase can run."""
        if phase == "decode":
            return [(height, 1) for height in self.decode_heights]
        return sorted(
            {(rows, width) for width in self.prefill_widths for rows in (1, self.prefill_rows(width))}
        )

    def prefill_rows(self, longest: int) -> int:
        """How many prompts a prefill step holds, if the longest adds so many tokens."""
        fitting = self.prefill_chunk // bucket_for(longest, self.prefill_widths)
        return max(min(fitting, self.max_batch, _MOST_PREFILL_ROWS), 1)

    def is_worth_batching(self, lengths: Sequence[int]) -> bool:
        """Several prompts are padded to a full step. Under half full, it is slower than a step for each."""
        apart = [bucket_for(length, self.prefill_widths) for length in lengths]
        return 2 * sum(apart) >= max(apart) * self.prefill_rows(max(lengths))


class Draw(NamedTuple):
    """How a row's token is drawn at random."""

    temperature: float
    top_p: float
    top_k: int
    seed: tuple[int, int]  # two words

    @classmethod
    def of(cls, settings: Settings, seed: int) -> "Draw | None":
        """None for greedy."""
        if settings.is_greedy:
            return None
        return cls(settings.temperature, settings.top_p, settings.top_k, divmod(seed % 2**64, 2**32))


class Row(NamedTuple):
    """One request's part in one step."""

    request_id: int
    pages: memoryview  # uint32, read-only, as are the next two. NumPy would cost microseconds a row.
    generations: memoryview
    digests: memoryview  # of the pages that hold cached tokens
    start: int  # tokens already cached
    tokens: tuple[int, ...]  # that the step adds; see `result_of_row`
    draw: Draw | None
    forced: int  # the token to take, or -1
    wants_logits: bool


def result_of_row(row: int) -> int:
    """Stands for the token that the previous decode step chooses in that row. It is negative, as no id is."""
    return ~row


class StepPlan(NamedTuple):
    phase: Phase
    rows: tuple[Row, ...]


class HandoffPlan(NamedTuple):
    request_id: int
    source: Row | Sequence[object]  # a row of the prefill pool that adds no tokens, or an answer's parts
    first_entry: int  # earlier pages are already in the decode pool
    leases: tuple[Lease, ...]  # in the decode pool, for that entry and the rest of the prompt


class Prediction(NamedTuple):
    token: int
    logprob: float
    receipt: Receipt
    logits: np.ndarray | None = None


Plan = StepPlan | HandoffPlan
Outcomes = Sequence[Prediction | Fault]  # of a step, one for each row; of a handoff, its faults


class Pending(NamedTuple):
    wait: Callable[[], Outcomes]
    is_ready: Callable[[], bool]


class Device(Protocol):
    """What the scheduler needs of the workers."""

    def launch(self, plan: Plan) -> Pending:
        """Start the work, and do not wait for it."""
        ...

    def export(self, source: Row, first_entry: int) -> Sequence[object]:
        """The row's pages from that entry on, as the parts of an answer. This does not wait either."""
        ...

    def reset(self) -> None:
        """Forget what both pools hold."""
        ...


class PrefillRequest(NamedTuple):
    """What a request needs of a prefill process."""

    request_id: int
    prompt: Sequence[int]
    prefix_keys: Sequence[bytes]
    cache_salt: str
    entries: range  # the pages to send
    draw: Draw | None
    forced: int
    wants_logits: bool
    is_abandoned: threading.Event


class PrefillResult(NamedTuple):
    prediction: Prediction  # of the first token
    cached_tokens: int
    parts: Sequence[object]  # the pages, on a device


Fetch = Callable[[PrefillRequest], Future[PrefillResult | Fault]]
