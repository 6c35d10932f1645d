"""What a request expects of the device, worked out from its own tokens by position.

Nothing here is shared with the code that picks a step's pages, inputs or settings, and nothing is
advanced by a step. So a mistake there cannot also change what is expected.
"""

import struct
from array import array
from collections.abc import Sequence

import numpy as np

from mkd.cache.digest import WORD, token_hash
from mkd.cache.receipt import NOT_FORCED, Receipt, choice_word, draw_word, host_logits_word, seal
from mkd.config import Phase
from mkd.scheduler.allocator import Lease
from mkd.scheduler.request import Request
from mkd.scheduler.work import Prediction

_FEW_TOKENS = 16  # are hashed faster without NumPy


class Digests:
    """The digest of every prefix of one sequence."""

    def __init__(self, by_length: Sequence[int] = (0,)) -> None:
        self.by_length = array("I", by_length)

    @property
    def length(self) -> int:
        """How many tokens have been hashed."""
        return len(self.by_length) - 1

    def extend(self, tokens: Sequence[int], phase: Phase) -> None:
        digests, start = self.by_length, self.length
        if len(tokens) <= _FEW_TOKENS:
            for position, token in enumerate(tokens, start):
                digests.append((digests[-1] + token_hash(token, position, phase)) & WORD)
            return
        positions = np.arange(start, start + len(tokens), dtype=np.uint32)
        hashes = token_hash(np.array(tokens, np.uint32), positions, phase)
        digests.frombytes((np.cumsum(hashes, dtype=np.uint32) + np.uint32(digests[-1])).tobytes())

    def by_page(self, length: int, page_size: int) -> array:
        """What the pages' stamps hold when `length` tokens are cached."""
        return self.by_length[page_size:length:page_size] + self.by_length[length : length + 1]


class Ledger:
    """The digests and receipts that one request expects."""

    def __init__(self, request: Request) -> None:
        self._request, self._digests, self._draw = request, Digests(), 0
        if draw := request.draw:
            self._draw = draw_word(_bits(draw.temperature), _bits(draw.top_p), draw.top_k, *draw.seed)

    def page_digests(self, length: int, page_size: int) -> array:
        return self._digests_up_to(length).by_page(length, page_size)

    def receipt(self, length: int, lease: Lease, prediction: Prediction) -> Receipt:
        """The one that must come with this prediction, from a step that left `length` tokens cached."""
        request, count = self._request, len(prediction.tokens)
        digests = self._digests_up_to(length).by_length
        known = min(length, len(digests) - 1)
        digest = digests[known]
        # A draft that stood is the token that was chosen before it.
        for position, token in zip(range(length - 1, known - 1, -1), prediction.tokens[-2::-1], strict=False):
            digest = (digest + token_hash(token, position, "decode")) & WORD
        first = length - len(request.prompt_token_ids) - (count - 1)  # negative within the prompt
        forced = (
            self._new_tokens(first, first + count)
            if first >= 0
            else request.prompt_token_ids[length : length + 1]
        )
        choices = 0
        for index, (token, logprob) in enumerate(zip(prediction.tokens, prediction.logprobs, strict=True)):
            logits = 0 if prediction.logits is None else host_logits_word(prediction.logits[index])
            if index < len(forced):
                choices += choice_word(index, forced[index], token, _bits(logprob), logits)
            else:
                steering = request.steering.word(first + index) if request.steering else 0
                choices += choice_word(index, NOT_FORCED, token, _bits(logprob), logits, steering)
        return Receipt(
            lease.page, lease.generation, digest, length, seal(lease.page, digest, self._draw, choices)
        )

    def _digests_up_to(self, length: int) -> Digests:
        """Or as far as the request's tokens are known. An interrupt may have stopped this at any token."""
        digests, prompt = self._digests, self._request.prompt_token_ids
        if digests.length < len(prompt):
            digests.extend(prompt[digests.length :], "prefill")
        if digests.length < length:
            digests.extend(self._new_tokens(digests.length - len(prompt), length - len(prompt)), "decode")
        return digests

    def _new_tokens(self, start: int, stop: int) -> list[int]:
        """By index after the prompt: those generated, and then those that will be forced."""
        generated = self._request.token_ids
        return [*generated[start:stop], *self._request.forced[max(start, len(generated)) : stop]]


def _bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")
