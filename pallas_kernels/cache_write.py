"""Rotate new tokens, round them to integers and store them in their pages, in one launch.

XLA takes launches for the rotation, for the ranges and for each scatter. Here a block takes one head of one
token, and every warp holds a whole span, so that both the rotation and the range are shuffles.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import attention_operands as operands
from pallas_kernels import hadamard, vectors
from pallas_kernels.attention_operands import PAGE_TOKENS
from pallas_kernels.integer_pages import SPAN, IntegerPages
from pallas_kernels.launch import (
    EXACT_PARAMS,
    Ref,
    Unsupported,
    describe,
    entry_point,
    kernel,
    store_uncoalesced,
)


@entry_point()
def write_tokens(
    pages: IntegerPages, page_ids: jax.Array, slots: jax.Array, x: jax.Array, *, interpret: bool = False
) -> IntegerPages:
    """Store float32 `[tokens, heads, width]` at `[tokens]` int32 places, in place if `pages` is donated.

    `width` is a multiple of 64. A token whose place is outside the pool is dropped. With 8 bits, a span's
    largest magnitude becomes 127. With 4, its least value becomes 0 and its greatest 15.
    """
    if x.ndim != 3 or x.dtype != jnp.float32 or 0 in x.shape or x.shape[2] % hadamard.SIDE:
        raise Unsupported(f"x must be float32 [tokens, heads, a multiple of 64], got {describe(x)}")
    tokens, heads, width = x.shape
    operands.check_pages("pages", pages, width)
    operands.check_indices(tokens, ndim=1, page_ids=page_ids, slots=slots)
    if heads != pages.shape[1]:
        raise Unsupported(f"x must have the pages' {pages.shape[1]} heads, got {heads}")
    held = IntegerPages(*map(jax.new_ref, pages))
    kernel(
        functools.partial(_write_head, held),
        out_type=(),
        grid=(tokens * heads,),
        grid_names=("written_head",),
        kernel_name="write_tokens",
        compiler_params=EXACT_PARAMS,
    )(x.reshape(tokens * heads, -1, 8 // pages.bits), page_ids, slots)
    return IntegerPages(*map(jax.freeze, held))


def _write_head(pages: IntegerPages, x: Ref, page_ids: Ref, slots: Ref) -> None:
    """`x` is `[tokens * heads, bytes, columns in a byte]`."""
    block = lax.axis_index("written_head")
    token, head = lax.div(block, pages.shape[1]), lax.rem(block, pages.shape[1])
    page, slot = page_ids[token], slots[token]
    row_bytes, in_byte = x.shape[1:]
    round_span = _to_nibbles if pages.has_offsets else _to_bytes

    @pl.when((page >= 0) & (page < pages.shape[0]) & (slot >= 0) & (slot < PAGE_TOKENS))
    def _() -> None:
        lefts = range(0, row_bytes, SPAN // in_byte)
        spans = [pl.ds(left, min(SPAN // in_byte, row_bytes - left)) for left in lefts]
        # Every load comes first, since none could pass a store.
        loaded = [[vectors.load(x.at[block, span, column]) for column in range(in_byte)] for span in spans]
        for index, (span, parts) in enumerate(zip(spans, loaded, strict=True)):
            codes, scales = round_span(*_rotated(parts, pages.rotated_together))
            store_uncoalesced(pages.codes.at[page, head, slot, span], codes)
            for place, scale in enumerate(scales, start=index * len(scales)):
                pages.scales[page, head, slot, place] = lax.bitcast_convert_type(scale, jnp.uint16)


def _rotated(parts: list[jax.Array], together: int) -> list[jax.Array]:
    """Of a span's columns, or of its even and its odd ones. Near columns are added first."""
    if len(parts) == 2:
        parts = [parts[0] + parts[1], parts[0] - parts[1]]
    places = vectors.indices(len(parts[0]))
    for stage in range((together // len(parts)).bit_length() - 1):
        is_first = places & 1 << stage == 0
        parts = [vectors.exchanged(part, 1 << stage) + jnp.where(is_first, part, -part) for part in parts]
    return [part * together**-0.5 for part in parts]


def _to_bytes(values: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
    scale = (jnp.abs(values).max() * (1 / 127)).astype(jnp.bfloat16)
    return _steps(values, scale, -127, 127).astype(jnp.int8), [scale]


def _to_nibbles(even: jax.Array, odd: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
    low, high = jnp.minimum(even, odd).min(), jnp.maximum(even, odd).max()
    scale, offset = ((high - low) * (1 / 15)).astype(jnp.bfloat16), low.astype(jnp.bfloat16)
    lower, upper = (_steps(part - offset.astype(jnp.float32), scale, 0, 15) for part in (even, odd))
    return (lower | upper << 4).astype(jnp.uint8), [scale, offset]


def _steps(values: jax.Array, scale: Any, least: int, most: int) -> jax.Array:
    scale = scale.astype(jnp.float32)
    return jnp.clip(jnp.round(values / jnp.where(scale == 0, 1.0, scale)), least, most).astype(jnp.int32)
