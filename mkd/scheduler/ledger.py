"""What a request expects of the device, worked out from its own tokens by position.

Nothing here is shared with the code that picks a step's pages, inputs or settings, and nothing is
advanced by a step. So a mistake there cannot also change what is expected.
"""

import struct
from array import array
from collections.abc import Sequence

import numpy as np

from mkd.cache.digest import WORD, token_hash
from mkd.cache.receipt import NOT_FORCED, Receipt, draw_word, host_logits_word, seal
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
        if length >= len(self._digests):
            self._catch_up()
        return self._digests[page_size:length:page_size] + self._digests[length : length + 1]

    def receipt(
        self, length: int, lease: Lease, token: int, logprob: float, logits: np.ndarray | None = None
    ) -> Receipt:
        """The one that must come with `token` and `logits`, from a step that left `length` tokens cached."""
        digests, index = self._digests, len(self._generated)
        if length >= len(digests):
            self._catch_up()
        digest = digests[length] if length < len(digests) else digests[-1]
        forced = self._forced[index] if index < len(self._forced) else NOT_FORCED
        sealed = seal(lease.page, digest, self._draw, forced, token, _bits(logprob), host_logits_word(logits))
        return Receipt(lease.page, lease.generation, digest, length, sealed)

    def _catch_up(self) -> None:
        digests, prompt = self._digests, len(self._prompt)
        if len(digests) == 1:
            hashes = token_hash(
                np.array(self._prompt, np.uint32), np.arange(prompt, dtype=np.uint32), "prefill"
            )
            digests.frombytes(np.cumsum(hashes, dtype=np.uint32).tobytes())
        position = len(digests) - 1
        for token in self._generated[position - prompt :]:
            digests.append((digests[-1] + token_hash(token, position, "decode")) & WORD)
            position += 1


def _bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")
