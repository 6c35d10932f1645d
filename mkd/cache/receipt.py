"""What a step says that it did for a row. The host compares it with the request before it emits a token.

The table's check proves that a row's pages hold the tokens that the table names. The receipt proves that
the row is this request's, and that it took this request's input and settings.
"""

import operator
from typing import Any, NamedTuple

from mkd.cache.digest import WORD

# Odd, so that a change to any one word changes the sum.
_WEIGHTS = (0x2545F491, 0x4F6CDD1D, 0x6C078965, 0x41C64E6D, 0x5851F42D, 0x27D4EB2F)
NOT_FORCED = WORD  # -1, as a word


class Receipt(NamedTuple):
    """Python integers for one row, or uint32 arrays for all. A step returns them stacked: [rows, 5]."""

    page: Any  # the last that the row wrote
    generation: Any  # these three are that page's stamp after the write
    digest: Any
    length: Any
    seal: Any  # ties the token to all of the above, and to how it was chosen


def draw_word(temperature: Any, top_p: Any, top_k: Any, seed_high: Any, seed_low: Any) -> Any:
    """One word for the settings of a random draw, with floats given as their bits. A greedy row has 0."""
    return _weighted_sum(temperature, top_p, top_k, seed_high, seed_low)


def seal(page: Any, digest: Any, draw: Any, forced: Any, token: Any, logprob_bits: Any) -> Any:
    return _weighted_sum(page, digest, draw, forced, token, logprob_bits)


def _weighted_sum(*words: Any) -> Any:
    total = sum(map(operator.mul, words, _WEIGHTS))
    return total & WORD if isinstance(total, int) else total
