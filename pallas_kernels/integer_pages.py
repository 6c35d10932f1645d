"""Pages of rotated 8-bit or 4-bit integers, with scales for each token."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

SPAN = 128  # columns that share a scale


class IntegerPages(NamedTuple):
    """Pages whose vectors were rotated, and then rounded to whole numbers. Values are not transposed.

    The rotation is Sylvester's Hadamard matrix, normalised, on each run of `gcd(width, 128)` columns. Each
    128 rotated columns of a token, or its last 64, are a span with one scale.
    """

    # int8 [pages, heads, 64, width]. Or uint8 [pages, heads, 64, width / 2]: two codes from 0 to 15, of
    # which the even column's is in the low bits.
    codes: Any
    # The bits of bfloat16, as uint16 [pages, heads, 64, spans]. A column is `code * scale`. With 4 bits it is
    # `code * scale + offset`, and the last axis has a scale and then an offset for each span.
    scales: Any

    @property
    def dtype(self) -> Any:
        return self.codes.dtype

    @property
    def bits(self) -> int:
        return bits_of(self.codes.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values that they stand for."""
        return *self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.bits

    @property
    def has_offsets(self) -> bool:
        return self.bits == 4

    @property
    def spans(self) -> int:
        return math.ceil(self.shape[-1] / SPAN)

    @property
    def rotated_together(self) -> int:
        """Columns."""
        return math.gcd(self.shape[-1], SPAN)


Pool = jax.Array | IntegerPages


def bits_of(code_dtype: Any) -> int:
    """Of one column."""
    return 4 if code_dtype == jnp.uint8 else 8 * jnp.dtype(code_dtype).itemsize


def codes_of(pool: Any) -> Any:
    """Of a `Pool`, or of its references in a kernel."""
    return pool.codes if isinstance(pool, IntegerPages) else pool
