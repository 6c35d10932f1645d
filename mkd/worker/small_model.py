"""A smaller model as a drafter. It reads a request only when a draft is wanted, and otherwise costs nothing.

It has a pool of its own, with the page check off: whatever goes wrong there can only spoil a draft.
Recurrent state cannot go back, so guesses start from a snapshot, and those that were right are read again.
"""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

from mkd.backends.deferred import Packed
from mkd.base import jax_settings
from mkd.model.weights import Weights
from mkd.scheduler.acceptance import Draft
from mkd.scheduler.drafting import MODEL_PRIOR, Wanted
from mkd.scheduler.pool import Holding, Pool
from mkd.scheduler.request import Request
from mkd.scheduler.sizes import Sizes
from mkd.scheduler.work import Prediction, Row, Step, result_of_row
from mkd.worker.meter import Meter
from mkd.worker.worker import Launched, Worker

_WORD_BYTES = 4


@dataclass
class _Read:
    """What the small model has cached of one request."""

    holding: Holding
    settled: int = 0  # tokens that are the request's own
    guessed: list[int] = field(default_factory=list)  # and those after them, which may not be
    snapshot_length: int = 0

    def row(self, request: Request, start: int, tokens: Sequence[int], forced: Sequence[int] = ()) -> Row:
        pages, generations = self.holding.table_lines()
        if self.holding.recurrent and start != self.snapshot_length:  # it goes on in its own slot
            generations = *generations[:-1], generations[-1][:_WORD_BYTES]
        return Row(pages, generations, b"", start, tuple(tokens), draw=request.draw, forced=tuple(forced))


class SmallModel:
    """It uses each request's own draws, so it tends to draw what the large model will."""

    prior = MODEL_PRIOR

    @jax_settings.standalone
    def __init__(self, weights: Weights, packed: Packed, sizes: Sizes, vocab: int, meter: Meter) -> None:
        """`vocab` is the large model's, and `meter` the engine's."""
        self._sizes, self._vocab, self._meter = sizes, vocab, meter
        self._worker = Worker(weights, packed, sizes, "off", Meter(phases_are_apart=False))
        self._forget_requests()

    def draft(self, wanted: Sequence[Wanted]) -> list[Draft]:
        began = self._meter.now()
        drafts = self._draft(wanted)
        self._meter.seconds["decode"] += self._meter.now() - began
        return [Draft(tokens, [MODEL_PRIOR] * len(tokens)) for tokens in drafts]

    def note_ended(self, request: Request) -> None:
        if read := self._read.pop(request, None):
            read.holding.release()

    def reset(self) -> None:
        self._worker.reset()
        self._forget_requests()

    @jax_settings.standalone
    def warm_up(self) -> None:
        self._meter.noting_compilations(lambda: self._worker.warm_up(with_steering=False))

    def _forget_requests(self) -> None:
        sizes = self._sizes
        self._pool = Pool(
            sizes.decode_groups, sizes.group_pages("decode"), sizes.page_size, sizes.decode_chunk
        )
        self._read: dict[Request, _Read] = {}

    @jax_settings.running
    def _draft(self, wanted: Sequence[Wanted]) -> list[list[int]]:
        count = max(one.most for one in wanted)
        lasts = {one.request: row for one in wanted if (row := self._catch_up(one, count))}
        rows, launched = tuple(lasts.values()), []
        for _ in range(count if rows else 0):  # each step takes its tokens from the last, on the device
            launched.append(self._launch(rows))
            rows = tuple(
                self._read[request].row(request, row.start + 1, (result_of_row(at),))
                for at, (request, row) in enumerate(zip(lasts, rows, strict=True))
            )
        drafts: dict[Request, list[int]] = {one.request: [] for one in wanted}
        for step in launched:
            for request, outcome in zip(lasts, self._worker.outcomes(step), strict=True):
                drafts[request] += outcome.tokens if isinstance(outcome, Prediction) else [-1]
        for request in lasts:
            self._read[request].guessed += drafts[request][:-1]
        return [self._usable(drafts[one.request][: one.most]) for one in wanted]

    def _catch_up(self, wanted: Wanted, count: int) -> Row | None:
        """Cache all its tokens but the last, and give the row for that. None if there is no room."""
        request, sizes = wanted.request, self._sizes
        tokens = [*request.prompt_token_ids, *request.token_ids, *wanted.forced]
        if request not in self._read:
            nothing = self._pool.pages_of([], 0)
            if not self._pool.has_free(self._pool.pages_to_start([], nothing, 0)):
                return None
            self._read[request] = _Read(Holding(self._pool, [], nothing))
        read, last = self._read[request], len(tokens) - 1
        if last + count > sizes.max_context or not read.holding.grow(last + count):
            return None
        were_right = map(operator.eq, read.guessed, tokens[read.settled : last])
        cached = read.settled + sum(itertools.takewhile(bool, were_right))
        read.settled, read.guessed = len(tokens) - len(wanted.forced), list(wanted.forced)
        if held := read.holding.recurrent:
            cached = read.settled - 1
            if cached > read.snapshot_length:
                self._take_known(request, tokens, read.snapshot_length, cached)
                held.keep_snapshot()
                read.snapshot_length = cached if held.has_snapshot else 0
        self._take_known(request, tokens, cached, last)
        return read.row(request, last, tokens[last:])

    def _take_known(self, request: Request, tokens: Sequence[int], start: int, stop: int) -> None:
        while start < stop:
            end = min(start + self._sizes.decode_chunk, stop) if stop - start > 2 else start + 1
            self._launch(
                (self._read[request].row(request, start, tokens[start:end], tokens[start + 1 : end + 1]),)
            )
            start = end

    def _launch(self, rows: tuple[Row, ...]) -> Launched:
        return self._meter.noting_compilations(lambda: self._worker.launch(Step("decode", rows)))

    def _usable(self, tokens: list[int]) -> list[int]:
        """A model's vocabulary may be padded further than its target's."""
        return list(itertools.takewhile(lambda token: 0 <= token < self._vocab, tokens))
