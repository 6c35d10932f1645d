"""The scheduler's side of a request. It has tokens known and tokens computed, and steps close the gap."""

import hashlib
import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from mkd.cache.table import FAULT_KINDS, RECEIPT
from mkd.errors import Fault, Stamp
from mkd.scheduler.acceptance import Acceptance
from mkd.scheduler.allocator import Lease
from mkd.scheduler.ledger import Ledger
from mkd.scheduler.pool import Holding
from mkd.scheduler.request import Request
from mkd.scheduler.work import Hit, Prediction, Row, RowSteering


class RequestState:
    """Where an unfinished request's KV is, and how far it has got."""

    def __init__(self, request: Request, page_size: int, prefix_cache: bool, lookahead: int = 0) -> None:
        """A slot's contents depend on so many tokens after its own."""
        self.request, self.id = request, request.id
        self.group: Hashable = object() if request.group is None else request.group
        self.prompt_length = len(request.prompt_token_ids)
        self.prefix_keys = prefix_keys(request, page_size, lookahead) if prefix_cache else []
        self.ledger = Ledger(request)
        self.acceptance = Acceptance()
        self.holding: Holding | None = None
        self.computed = 0  # tokens, prompt first, whose KV is in the holding
        self.hit = Hit()  # with which its latest prefill began
        self.attempt = 0  # goes up whenever it loses its pages
        self.may_share_decode_pages = True
        self.snapshots_due: set[int] = set()  # the lengths at which its prefill is yet to leave one
        self._page_size = page_size

    @property
    def known(self) -> int:
        return self.prompt_length + len(self.request.token_ids)

    @property
    def reusable_keys(self) -> list[bytes]:
        """The last token is always computed, since its logits are needed."""
        return self.prefix_keys[: (self.prompt_length - 1) // self._page_size]

    @property
    def most_cached(self) -> int:
        """The last token is never fed back, so it needs no KV."""
        return self.prompt_length + self.request.settings.max_tokens - 1

    def known_inputs(self, start: int) -> int:
        """How many tokens from `start` on can go through decode with no choice to wait for."""
        # A step of known tokens is not steered, so it leaves the choice after the last to the next step.
        known = self._known_or_forced - (self.request.steering is not None)
        return min(known, self.most_cached) - start

    def room_for_drafts(self, start: int) -> int:
        """After the token at `start`. There is none where the next token is known."""
        return 0 if start + 1 < self._known_or_forced else max(self.most_cached - start - 1, 0)

    def make_room_for_drafts(self, tokens: int, checked: int, made: int) -> bool:
        """Pages for so many tokens and the drafts after them. The last that a drafter makes takes no slot."""
        assert self.holding
        return self.holding.grow(min(tokens + checked + max(made - 1, 0), self.most_cached))

    @property
    def _known_or_forced(self) -> int:
        return max(self.known, self.prompt_length + len(self.request.forced))

    def before_its_end(self, draft: Sequence[int]) -> list[int]:
        """An end token may be chosen, but nothing is chosen after it."""
        return list(itertools.takewhile(lambda token: token not in self.request.end_tokens, draft))

    def steering(self, drafts: int) -> RowSteering | None:
        """For a row of its last known token and so many tokens of its draft."""
        request, draft = self.request, self.acceptance.draft
        assert request.steering
        tokens = self.before_its_end(draft.tokens[:drafts]) if draft else []
        return request.steering.for_row(request.token_ids, request.unspoken, tokens, drafts + 1)

    def tokens_at(self, position: int, count: int) -> tuple[int, ...]:
        """Up to so many, from a position after the prompt: as far as they are generated or forced."""
        generated, first = self.request.token_ids, position - self.prompt_length
        forced = self.request.forced[max(first, len(generated)) : first + count]
        return (*generated[first : first + count], *forced)

    def chunk_end(self, start: int, most: int) -> int:
        """Of a prefill step that adds up to so many tokens. A snapshot can be taken only where one ends."""
        return min(start + most, self.prompt_length, *self.snapshots_due)

    def note_prefilled(self, length: int) -> None:
        """Any snapshot that the step started from is let go, and another is kept if it is due."""
        assert self.holding
        if held := self.holding.recurrent:
            held.release_before((length - 1) // self._page_size)
            if length in self.snapshots_due:
                self.snapshots_due.remove(length)
                held.keep_snapshot()

    def prefill_row(self, most: int) -> Row:
        """Within the prompt the choice is forced to be its next token, which a drafter reads."""
        prompt, end = self.request.prompt_token_ids, self.chunk_end(self.computed, most)
        following = tuple(prompt[end : end + 1]) or self.tokens_at(end, 1)
        return self.row(self.computed, prompt[self.computed : end], following)

    def decode_row(self, start: int, tokens: Sequence[int], draft: Sequence[int] = ()) -> Row:
        """Where the token after one of these is known, it is forced, so that it stands."""
        row = self.row(start, (*tokens, *draft), self.tokens_at(start + 1, len(tokens)))
        return row._replace(drafts=len(draft)) if draft else row

    def row(self, start: int, tokens: Sequence[int] = (), forced: tuple[int, ...] = ()) -> Row:
        assert self.holding
        return Row(
            *self.holding.table_lines(),
            self.ledger.page_digests(start, self._page_size).tobytes(),
            start,
            tuple(tokens),
            self.id,
            self.attempt,
            self.request.draw,
            forced,
            self.request.wants_logits,
            self.request.steering is not None and not forced,
        )

    def lease_of(self, position: int) -> Lease:
        """In the first cache group. The last, if it has no page for that position."""
        assert self.holding
        held = self.holding.groups[0]
        return held.leases.get(position // self._page_size) or held.leases[held.end - 1]

    def receipt_fault(self, prediction: Prediction, length: int, lease: Lease, stage: str) -> Fault | None:
        """If this is not the result of a step that left it so many tokens cached, ending in that page."""
        kind, found = FAULT_KINDS[RECEIPT], prediction.receipt
        if self.request.wants_logits and prediction.logits is None:
            return Fault(self.id, kind, stage, detail="it was given no logits")
        expected = self.ledger.receipt(length, lease, prediction)
        if found == expected:
            return None
        stamps = [Stamp(one.generation, one.digest, one.length) for one in (expected, found)]
        if stamps[0] == stamps[1]:
            return Fault(self.id, kind, stage, lease.page)
        return Fault(self.id, kind, stage, lease.page, stamps[0], stamps[1])


def prefix_keys(request: Request, page_size: int, lookahead: int = 0) -> list[bytes]:
    """A chained 256-bit hash for each full page of the prompt, with so many tokens after it."""
    tokens, keys = np.array(request.prompt_token_ids, np.uint32), []
    key = hashlib.sha256(request.settings.cache_salt.encode(errors="surrogatepass")).digest()
    for end in range(page_size, len(tokens) + 1 - lookahead, page_size):
        key = hashlib.sha256(key + tokens[end - page_size : end + lookahead].tobytes()).digest()
        keys.append(key)
    return keys
