"""What a request expects of the device, worked out from its own tokens by position.

Nothing here is shared with the code that picks a step's pages, inputs or settings, and nothing is
advanced by a step. So a mistake there cannot also change what is expected.
"""

import struct
from array import array
from collections.abc import Sequence

import numpy as np

from mkd.cache.digest import WORD, token_hash
from mkd.cache.receipt import NOT_FORCED, Receipt, draw_word, seal
from mkd.scheduler.allocator import Lease
from mkd.scheduler.plans import Draw


class Ledger:
    def __init__(
        self, prompt: list[int], generated: list[int], forced: Sequence[int], draw: Draw | None
    ) -> None:
        """The lists are the request's own, and `generated` grows."""
        self._prompt, self._generated, self._forced = prompt, generated, forced
        self._draw = (
            draw_word(_bits(draw.temperature), _bits(draw.top_p), draw.top_k, *draw.seed) if draw else 0
        )
        self._digests = array("I", [0])  # entry n is the digest of the first n tokens

    def page_digests(self, length: int, page_size: int) -> array:
        """For each page, when `length` tokens are cached."""
        self._catch_up()
        return self._digests[page_size:length:page_size] + self._digests[length : length + 1]

    def receipt(self, length: int, lease: Lease, token: int, logprob: float) -> Receipt:
        """The one that must come with `token`, from a step that left `length` tokens cached."""
        self._catch_up()
        digest, index = self._digests[min(length, len(self._digests) - 1)], len(self._generated)
        forced = self._forced[index] if index < len(self._forced) else NOT_FORCED
        sealed = seal(lease.page, digest, self._draw, forced, token, _bits(logprob))
        return Receipt(lease.page, lease.generation, digest, length, sealed)

    def _catch_up(self) -> None:
        digests = self._digests
        if len(digests) == 1:
            positions = np.arange(len(self._prompt), dtype=np.uint32)
            hashes = token_hash(np.array(self._prompt, np.uint32), positions, "prefill")
            digests.frombytes(np.cumsum(hashes, dtype=np.uint32).tobytes())
        for position in range(len(digests) - 1, len(self._prompt) + len(self._generated)):
            token = self._generated[position - len(self._prompt)]
            digests.append((digests[-1] + token_hash(token, position, "decode")) & WORD)


def _bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")
