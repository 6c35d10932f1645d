"""One request's pages in one pool, and its row of the page table.

The row is built from the leases that the request was granted and from its own tokens. Nothing in it is
read back from the allocator or the device, which is what makes the check more than a tautology.
"""

from collections.abc import Sequence

import numpy as np

from mkd.cache.digest import WORD, token_hash
from mkd.scheduler.allocator import Allocator, Lease

PAGE, GENERATION, DIGEST = range(3)


class Holding:
    def __init__(self, allocator: Allocator, page_size: int, most_tokens: int) -> None:
        self.allocator = allocator
        self.page_size = page_size
        self.leases: list[Lease] = []
        self.entries = np.zeros((3, -(-most_tokens // page_size)), np.uint32)
        self.length = 0  # tokens whose KV is in these pages
        self._digest = 0

    def add(self, lease: Lease) -> None:
        self.entries[PAGE, len(self.leases)], self.entries[GENERATION, len(self.leases)] = lease
        self.leases.append(lease)

    def shortfall(self, tokens: int) -> int:
        """Pages still to be granted before `tokens` fit."""
        return max(-(-tokens // self.page_size) - len(self.leases), 0)

    def grow(self, tokens: int) -> None:
        for _ in range(self.shortfall(tokens)):
            self.add(self.allocator.grant())

    def note_prefilled(self, tokens: Sequence[int]) -> None:
        if not tokens:
            return
        positions = np.arange(self.length, self.length + len(tokens), dtype=np.uint32)
        hashes = token_hash(np.array(tokens, np.uint32), positions, "prefill")
        digests = np.cumsum(hashes, dtype=np.uint32) + np.uint32(self._digest)
        ends_page = (positions + 1) % self.page_size == 0
        ends_page[-1] = True
        self.entries[DIGEST, positions[ends_page] // self.page_size] = digests[ends_page]
        self.length, self._digest = self.length + len(tokens), int(digests[-1])

    def note_decoded(self, token: int) -> None:
        self._digest = (self._digest + token_hash(token, self.length, "decode")) & WORD
        self.entries[DIGEST, self.length // self.page_size] = self._digest
        self.length += 1

    def release(self) -> None:
        # Last page first: a prefix's tail is of no use without its head, so the tail is evicted first.
        while self.leases:
            self.allocator.release(self.leases.pop())
