"""What passes between the scheduler and the device. A plan is immutable, and refers to no live request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from mkd.base.arithmetic import ceil_div
from mkd.cache.receipt import Receipt
from mkd.config import Phase
from mkd.errors import Fault
from mkd.scheduler.allocator import Lease
from mkd.scheduler.settings import Settings


@dataclass(frozen=True)
class Sizes:
    page_size: int
    prefill_pages: int
    decode_pages: int
    max_context: int
    max_batch: int
    prefill_chunk: int
    max_queue: int

    @property
    def table_width(self) -> int:
        return self.pages_for(self.max_context)

    @property
    def longest_request(self) -> int:
        """The most tokens that one request can have, prompt and output together."""
        return min(self.max_context, self.decode_pages * self.page_size)

    def pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_size)


class Draw(NamedTuple):
    """How a row's token is drawn at random."""

    temperature: float
    top_p: float
    top_k: int
    seed: tuple[int, int]  # two words

    @classmethod
    def of(cls, settings: Settings, seed: int) -> "Draw | None":
        """None for greedy."""
        if not settings.temperature:
            return None
        return cls(settings.temperature, settings.top_p, settings.top_k, divmod(seed % 2**64, 2**32))


class Row(NamedTuple):
    """One request's part in one step."""

    request_id: int
    pages: np.ndarray  # uint32, read-only, as are the next two
    generations: np.ndarray
    digests: np.ndarray  # of the pages that hold cached tokens
    start: int  # tokens already cached
    tokens: tuple[int, ...]  # that the step adds
    draw: Draw | None
    forced: int  # the token to take, or -1
    wants_logits: bool


class StepPlan(NamedTuple):
    phase: Phase
    rows: tuple[Row, ...]


class HandoffPlan(NamedTuple):
    source: Row  # in the prefill pool; it adds no tokens
    first_entry: int  # earlier pages are already in the decode pool
    leases: tuple[Lease, ...]  # in the decode pool, for that entry and the rest of the prompt


class Prediction(NamedTuple):
    token: int
    logprob: float
    receipt: Receipt
    logits: np.ndarray | None = None


Plan = StepPlan | HandoffPlan
Outcomes = Sequence[Prediction | Fault]  # of a step, one for each row; of a handoff, its faults
Pending = Callable[[], Outcomes]  # waits for them


class Device(Protocol):
    """What the scheduler needs of the workers."""

    def launch(self, plan: Plan) -> Pending:
        """Start the work, and do not wait for it."""
        ...

    def reset(self) -> None:
        """Forget what both pools hold."""
        ...
