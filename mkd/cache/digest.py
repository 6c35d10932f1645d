"""The hash behind page digests, written once for Python integers, NumPy and JAX.

A page's digest is the wrapping 32-bit sum of this hash over every token from the start of its sequence
to its last written slot. Host and device each keep that sum from their own data.
"""

from typing import Any

import numpy as np

from mkd.config import Phase

WORD = 0xFFFFFFFF
_WORD_OF_AN_ARRAY = np.uint32(WORD)  # JAX would take a Python integer for int32
_PHASE_SALTS = {"prefill": 0x243F6A88, "decode": 0x13198A2E}


def token_hash(tokens: Any, positions: Any, phase: Phase) -> Any:
    """Tokens and positions are both Python integers, or both uint32 arrays."""
    return mix(mix(positions ^ _PHASE_SALTS[phase]) ^ tokens)


def mix(x: Any) -> Any:
    """A bijection of 32-bit words in which each input bit flips about half of the output."""
    word = WORD if isinstance(x, int) else _WORD_OF_AN_ARRAY
    x = (x ^ x >> 16) * 0x21F0AAAD & word
    x = (x ^ x >> 15) * 0x735A2D97 & word
    return x ^ x >> 15
