"""What a step says that it did for a row. The host compares it with the request before it emits a token.

The table's check proves that a row's pages hold the tokens that the table names. The receipt proves that
the row is this request's, that it took this request's input, settings and steering, and that any logits which
the host is given are the ones that this row computed.
"""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from mkd.cache.digest import WORD, mix

# Odd, so that a change to any one word changes the sum.
_WEIGHTS = (0x2545F491, 0x4F6CDD1D, 0x6C078965, 0x41C64E6D, 0x5851F42D)
NOT_FORCED = WORD  # -1, as a word


class Receipt(NamedTuple):
    """Python integers for one row, or uint32 arrays for all. A step returns them stacked: [rows, 5]."""

    page: Any  # of the last token that stood, in the first cache group
    generation: Any  # these three are that page's stamp after the write
    digest: Any
    length: Any
    seal: Any  # ties the tokens to the above, to how they were chosen, and to any logits for the host


def draw_word(temperature: Any, top_p: Any, top_k: Any, seed_high: Any, seed_low: Any) -> Any:
    """One word for the settings of a random draw, with floats given as their bits. A greedy row has 0."""
    return _weighted_sum(temperature, top_p, top_k, seed_high, seed_low)


def logits_word(bits: Any, ids: Any) -> Any:
    """One word for each row of logits, from their bits and token ids. Any one changed logit changes it."""
    return _sum_of_logits(bits, _logit_weights(ids))


def host_logits_word(logits: np.ndarray) -> int:
    """The same for one row on the host, of logits or any other 32-bit values."""
    bits = logits.view(np.uint32)
    return int(_sum_of_logits(bits, _host_logit_weights(len(bits))))


def steering_word(banned: Any, biases: Any, uses: Any, penalties: Any) -> Any:
    """One word for how a choice was steered, from a `logits_word` of each array."""
    return _weighted_sum(banned, biases, uses, penalties)


def choice_word(
    index: Any, forced: Any, token: Any, logprob_bits: Any, logits: Any, steering: Any = 0
) -> Any:
    """One word for a row's choice of this index. `logits` is their word, or 0 if they stay on the device."""
    return _weighted_sum(forced, token, logprob_bits, logits, steering) * (2 * index + 1)


def seal(page: Any, digest: Any, draw: Any, choices: Any) -> Any:
    """`draw` is its word, and `choices` the sum of theirs."""
    return _weighted_sum(page, digest, draw, choices)


def _logit_weights(ids: Any) -> Any:
    return mix(ids + 1) | 1


@functools.cache
def _host_logit_weights(vocab: int) -> np.ndarray:
    return _logit_weights(np.arange(vocab, dtype=np.uint32))


def _sum_of_logits(bits: Any, weights: Any) -> Any:
    # The high bits are folded down, or any two changes of sign would cancel.
    return ((bits ^ bits >> 16) * weights).sum(-1, dtype=np.uint32)


def _weighted_sum(*words: Any) -> Any:
    total = sum(map(operator.mul, words, _WEIGHTS))
    return total & WORD if isinstance(total, int) else total
