"""Attention's two products with `IntegerPages`, inside a kernel.

The tensor cores multiply the bare codes, which are exact. A token's scale and offset are applied on the small
side of each product: to its scores, and to its softmax weights. A dead token's are not read, and count as 0.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import hadamard, latent_tiles, tiles
from pallas_kernels.attention_operands import PAGE_TOKENS, compute_dtype
from pallas_kernels.copies import load_rows
from pallas_kernels.integer_pages import SPAN, IntegerPages, Pool
from pallas_kernels.launch import Ref, fence_shared
from pallas_kernels.widening import CODE_UNIT, MIDDLE_NIBBLE

# A word for each span of each of 64 tokens: a scale in its low half, and any offset in its high half. They
# are fetched a step ahead and unpacked only then, so that nothing waits for them. Float pages have none.
Scales = list[jax.Array]


def query_rotation(keys: Pool) -> jax.Array | None:
    """The operand for `Queries.rotated`."""
    if not isinstance(keys, IntegerPages):
        return None
    return hadamard.signs(latent_tiles.key_order(keys.bits), np.arange(hadamard.SIDE), jnp.float16)


def output_rotation(values: Pool) -> jax.Array | None:
    """With which the merge finishes what `Mixed.total` gives."""
    if not isinstance(values, IntegerPages):
        return None
    return hadamard.signs(np.arange(hadamard.SIDE), latent_tiles.value_order(values.bits), jnp.bfloat16)


def weights_type(values: Pool, queries: int, width: int) -> Any:
    """Shared memory for a page's weights. Times a scale, they might lie outside float16's range."""
    if not isinstance(values, IntegerPages):
        return tiles.swizzled((queries, PAGE_TOKENS), compute_dtype(values))
    return tiles.swizzled((pl.cdiv(width, SPAN), queries, PAGE_TOKENS), jnp.bfloat16)


def fetch(pool: Any, rows: jax.Array) -> Scales:
    """Of the tokens that a `Gather` of these rows would copy."""
    if not isinstance(pool, IntegerPages):
        return []
    return load_rows(pool.scales, rows, 2 if pool.has_offsets else 1)


def _unpacked(word: jax.Array, like: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What multiplies a widened code, and for 4 bits what is then added, along the rows of `like`."""
    scale, offset = (lax.bitcast_convert_type(bits, jnp.float32) for bits in (word << 16, word & -(2**16)))
    return tiles.spread(scale * (1 / CODE_UNIT), like, 0), tiles.spread(
        offset + MIDDLE_NIBBLE * scale, like, 0
    )


class Queries(NamedTuple):
    """Rotated, in shared memory. Their scores are yet to be multiplied by `normaliser`."""

    tile: Ref
    sums: list[jax.Array]  # of each span's columns, if the keys have offsets
    normaliser: float

    @classmethod
    def rotated(cls, tile: Ref, rotation: Ref, keys: IntegerPages) -> "Queries":
        """From those that `tiles.stage_queries` left in `tile`."""
        bands = hadamard.rotate_queries(tile, rotation, keys.rotated_together)
        spans = itertools.batched(bands, SPAN // hadamard.SIDE) if keys.has_offsets else ()
        sums = [sum(span[1:], start=span[0]).sum(axis=0) for span in spans]
        return cls(tile, sums, keys.rotated_together**-0.5)

    def scores(self, page: Ref, scales: Scales) -> jax.Array:
        """`[64, queries]`."""
        columns, width = self.tile.shape
        total = tiles.filled((PAGE_TOKENS, columns), 0)
        for span, word in enumerate(scales):
            left, count = span * SPAN, min(SPAN, width - span * SPAN)
            right = self.tile.at[:, pl.ds(left, count)].transpose((1, 0))
            scale, offset = _unpacked(word, total)
            total += tiles.product(latent_tiles.keys(page, left, count), right) * scale
            if self.sums:
                total += offset * tiles.spread(self.sums[span], total, 1)
        return total


class Mixed(NamedTuple):
    """The weighted sum of the values so far, span by span."""

    products: list[jax.Array]  # [columns of the span, queries]
    offsets: list[jax.Array]  # [64, queries], if there are any. Summing over tokens waits until the end.

    @classmethod
    def empty(cls, values: IntegerPages, queries: int, width: int) -> "Mixed":
        spans = pl.cdiv(width, SPAN)
        offsets = [tiles.filled((PAGE_TOKENS, queries), 0)] * spans if values.has_offsets else []
        return cls([tiles.filled((min(width, SPAN), queries), 0)] * spans, offsets)

    def add_page(
        self, page: Ref, scales: Scales, weights: jax.Array, rescale: jax.Array, weight_tiles: Ref
    ) -> "Mixed":
        """`weights` and `rescale` are the softmax's. Each span has a tile of weights times its scales."""
        products, offsets = [], []
        for span in range(len(self.products)):
            scale, offset = _unpacked(scales[span], weights)
            tiles.store_weights(weight_tiles.at[span], weights * scale)
            if self.offsets:
                offsets.append(self.offsets[span] * tiles.spread(rescale, weights, 1) + weights * offset)
        fence_shared()
        for span, so_far in enumerate(self.products):
            codes = latent_tiles.values(page, span * SPAN, len(so_far))
            more = tiles.product(codes, weight_tiles.at[span].transpose((1, 0)))
            products.append(so_far * tiles.spread(rescale, so_far, 1) + more)
        return Mixed(products, offsets)

    def total(self, values: IntegerPages) -> jax.Array:
        """`[width, queries]`, rotated back but for the product with `output_rotation`."""
        bands = []
        for span, product in enumerate(self.products):
            if self.offsets:
                product += tiles.spread(self.offsets[span].sum(axis=0), product, 1)
            bands += tiles.cut(product * values.rotated_together**-0.5, len(product) // hadamard.SIDE)
        return jnp.concatenate(hadamard.across_bands(bands, values.rotated_together))
