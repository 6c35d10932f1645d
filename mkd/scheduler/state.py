"""The scheduler's side of a request. It has tokens known and tokens computed, and steps close the gap."""

import hashlib
from collections.abc import Hashable, Sequence

import numpy as np

from mkd.cache.table import FAULT_KINDS, RECEIPT
from mkd.errors import Fault, Stamp
from mkd.scheduler.allocator import Lease
from mkd.scheduler.ledger import Ledger
from mkd.scheduler.pool import Holding
from mkd.scheduler.request import Request
from mkd.scheduler.work import Prediction, Row


class RequestState:
    """Where an unfinished request's KV is, and how far it has got."""

    def __init__(self, request: Request, page_size: int, prefix_cache: bool) -> None:
        self.request, self.id = request, request.id
        self.group: Hashable = object() if request.group is None else request.group
        self.prompt_length = len(request.prompt_token_ids)
        self.prefix_keys = prefix_keys(request, page_size) if prefix_cache else []
        self.ledger = Ledger(request)
        self.holding: Holding | None = None
        self.computed = 0  # tokens, prompt first, whose KV is in the holding
        self.attempt = 0  # goes up whenever it loses its pages
        self.may_share_decode_pages = True
        self._page_size = page_size

    @property
    def known(self) -> int:
        return self.prompt_length + len(self.request.token_ids)

    @property
    def most_cached(self) -> int:
        """The last token is never fed back, so it needs no KV."""
        return self.prompt_length + self.request.settings.max_tokens - 1

    def known_inputs(self, start: int) -> int:
        """How many tokens from `start` on can go through decode with no choice to wait for."""
        known = max(self.known, self.prompt_length + len(self.request.forced))
        return min(known, self.most_cached) - start

    def tokens_at(self, position: int, count: int) -> tuple[int, ...]:
        """Up to so many, from a position after the prompt: as far as they are generated or forced."""
        generated, first = self.request.token_ids, position - self.prompt_length
        forced = self.request.forced[max(first, len(generated)) : first + count]
        return (*generated[first : first + count], *forced)

    def prefill_row(self, count: int) -> Row:
        """Only the choice after the whole prompt is kept."""
        tokens = self.request.prompt_token_ids[self.computed : self.computed + count]
        return self.row(self.computed, tokens, self.tokens_at(self.prompt_length, 1))

    def decode_row(self, start: int, tokens: Sequence[int]) -> Row:
        """Where the token after one of these is known, it is forced, so that it stands."""
        return self.row(start, tokens, self.tokens_at(start + 1, len(tokens)))

    def row(self, start: int, tokens: Sequence[int] = (), forced: tuple[int, ...] = ()) -> Row:
        assert self.holding
        return Row(
            tuple(held.pages.tobytes() for held in self.holding.groups),
            tuple(held.generations.tobytes() for held in self.holding.groups),
            self.ledger.page_digests(start, self._page_size).tobytes(),
            start,
            tuple(tokens),
            self.id,
            self.attempt,
            self.request.draw,
            forced,
            self.request.wants_logits,
        )

    def publish(self, start: int, end: int) -> None:
        """Offer the prompt's pages filled between these tokens. Pages that decode wrote have no key."""
        assert self.holding
        self.holding.publish(self.prefix_keys, range(start // self._page_size, end // self._page_size))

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


def prefix_keys(request: Request, page_size: int) -> list[bytes]:
    """A chained 256-bit hash for each full page of the prompt."""
    tokens, keys = np.array(request.prompt_token_ids, np.uint32), []
    key = hashlib.sha256(request.settings.cache_salt.encode(errors="surrogatepass")).digest()
    for end in range(page_size, len(tokens) + 1, page_size):
        key = hashlib.sha256(key + tokens[end - page_size : end].tobytes()).digest()
        keys.append(key)
    return keys
