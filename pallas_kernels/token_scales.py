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
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hadamard, latent_tiles, tiles
from pallas_kernels.attention_operands import PAGE_TOKENS, compute_dtype
from pallas_kernels.copies import load_rows
from pallas_kernels.integer_pages import SPAN, IntegerPages, Pool
from pallas_kernels.launch import Ref, fence_shared, store_uncoalesced
from pallas_kernels.widening import CODE_UNIT, MIDDLE_NIBBLE, halves_of

# A word for each span of each of 64 tokens: a scale in its low half, and any offset in its high half. They
# are fetched a step ahead and unpacked only then, so that nothing waits for them. Float pages have none.
Scales = list[jax.Array]

_LEAST_NORMAL = 2.0**-126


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


def sums_type(keys: Pool, queries: int) -> Any:
    """Shared memory for `Queries.sums`, if they are needed."""
    has_offsets = isinstance(keys, IntegerPages) and keys.has_offsets
    return plgpu.SMEM((pl.cdiv(keys.shape[3], SPAN), queries), jnp.float32) if has_offsets else None


def weights_type(values: Pool, queries: int, width: int) -> Any:
    """Shared memory for a page's weights. Times a scale, they might lie outside float16's range."""
    if not isinstance(values, IntegerPages):
        return tiles.swizzled((queries, PAGE_TOKENS), compute_dtype(values))
    return tiles.swizzled((queries, pl.cdiv(width, SPAN) * PAGE_TOKENS), jnp.bfloat16)


def fetch(pool: Any, rows: jax.Array) -> Scales:
    """Of the tokens that a `Gather` of these rows would copy."""
    if not isinstance(pool, IntegerPages):
        return []
    return load_rows(pool.scales, rows, 2 if pool.has_offsets else 1)


def _now(value: jax.Array) -> jax.Array:
    """Or the compiler would work it out elsewhere, and hold what that takes until the registers spill."""
    return lax.optimization_barrier(value)


def _unpacked(word: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What multiplies a widened code, and for 4 bits what is then added."""
    scale, offset = halves_of(word)
    return scale * (1 / CODE_UNIT), offset + MIDDLE_NIBBLE * scale


def _in_steps(scale: jax.Array, offset: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The scale, and the offset as a multiple of it. A scale of 0 becomes one too small to matter."""
    least = jnp.abs(offset) * 2.0**-24
    scale = jnp.where(scale < least, least, scale)
    return scale, offset / jnp.where(scale < _LEAST_NORMAL, 1.0, scale)


class Queries(NamedTuple):
    """Rotated, in shared memory. Their scores are yet to be multiplied by `normaliser`."""

    tile: Ref
    sums: Ref | None  # [spans, queries]: of each span's columns, which the keys' offsets multiply
    normaliser: float

    @classmethod
    def rotated(cls, tile: Ref, sums: Ref | None, rotation: Ref, keys: IntegerPages) -> "Queries":
        """From those that `tiles.stage_queries` left in `tile`."""
        bands = hadamard.rotated_queries(tile, rotation, keys.rotated_together)
        tiles.store_by_query(tile, jnp.concatenate(bands))
        fence_shared()
        if sums is not None:
            for span, (first, *others) in enumerate(itertools.batched(bands, SPAN // hadamard.SIDE)):
                store_uncoalesced(sums.at[span], sum(others, start=first).sum(axis=0))
        return cls(tile, sums, keys.rotated_together**-0.5)

    def scores(self, page: Ref, scales: Scales) -> jax.Array:
        """`[64, queries]`."""
        columns, width = self.tile.shape
        total = tiles.filled((PAGE_TOKENS, columns), 0)
        # Or the compiler would hoist a descriptor per 16 columns out of the loop over pages, and spill them.
        first = lax.optimization_barrier(jnp.int32(0))
        for span, word in enumerate(scales):
            left, count = span * SPAN, min(SPAN, width - span * SPAN)
            right = self.tile.at[:, pl.ds(first * SPAN + left, count)].transpose((1, 0))
            scale, offset = (tiles.spread(one, total, 0) for one in _unpacked(word))
            total += tiles.product(latent_tiles.keys(page, left, count), right) * scale
            if self.sums is not None:
                sums = plgpu.load(self.sums.at[span], layout=tiles.WGMMA.reduce(0), optimized=False)
                total += offset * tiles.spread(sums, total, 1)
            total = _now(total)
        return total


class Mixed(NamedTuple):
    """The weighted sum of the values so far, span by span."""

    products: list[jax.Array]  # [columns of the span, queries]
    offsets: list[jax.Array]  # as `tiles.lane_sums` gives them, if there are any

    @classmethod
    def empty(cls, values: IntegerPages, queries: int, width: int) -> "Mixed":
        spans = pl.cdiv(width, SPAN)
        offsets = [tiles.filled((queries,), 0, tiles.WGMMA.reduce(0))] * spans if values.has_offsets else []
        return cls([tiles.filled((min(width, SPAN), queries), 0)] * spans, offsets)

    def weigh(self, weights: jax.Array, rescale: jax.Array, scales: Scales, weight_tile: Ref) -> "Mixed":
        """Store a page's softmax weights times each span's scales, and add its offsets."""
        scaled, offsets = [], []
        for span in range(len(self.products)):
            scale, offset = _unpacked(_now(scales[span]))
            if self.offsets:
                scale, offset = _in_steps(scale, offset)
            scaled.append(_now((weights * tiles.spread(scale, weights, 0)).astype(weight_tile.dtype)))
            if self.offsets:
                # With the weights as they were rounded. Otherwise a rounding's error would be alike in every
                # column of a lopsided span, and the rotation would gather it all in one.
                more = scaled[span].astype(jnp.float32) * tiles.spread(offset, weights, 0)
                offsets.append(_now(self.offsets[span] * rescale + tiles.lane_sums(more)))
        tiles.store_by_query(weight_tile, jnp.concatenate(scaled))
        fence_shared()
        return Mixed(self.products, offsets)

    def add_codes(self, page: Ref, rescale: jax.Array, weight_tile: Ref) -> "Mixed":
        """After `weigh`."""
        products = []
        for span, so_far in enumerate(self.products):
            codes = latent_tiles.values(page, span * SPAN, len(so_far))
            weights = weight_tile.at[:, pl.ds(span * PAGE_TOKENS, PAGE_TOKENS)]
            more = tiles.product(codes, weights.transpose((1, 0)))
            products.append(_now(so_far * tiles.spread(rescale, so_far, 1) + more))
        return Mixed(products, self.offsets)

    def total(self, values: IntegerPages) -> jax.Array:
        """`[width, queries]`, rotated back but for the product with `output_rotation`."""
        bands = []
        for span, product in enumerate(self.products):
            if self.offsets:
                product += tiles.spread(tiles.sum_of_lanes(self.offsets[span]), product, 1)
            bands += tiles.cut(product * values.rotated_together**-0.5, len(product) // hadamard.SIDE)
        return jnp.concatenate(hadamard.across_bands(bands, values.rotated_together))
