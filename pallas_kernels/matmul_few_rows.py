"""bfloat16 weights times a few float32 rows, with nothing to launch before or after.

A layer's dense matrices are small enough for all their tiles to be in flight at once. So a block takes one
tile with no pipeline, and rounds its own columns of `x` while that tile arrives.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import tiles
from pallas_kernels.copies import Ring, Window
from pallas_kernels.launch import (
    STRIP_ROWS,
    Ref,
    Unsupported,
    describe,
    entry_point,
    fence_shared,
    kernel,
    store_uncoalesced,
    whole_strips,
)
from pallas_kernels.tiles import WGMMA

_TILE_N = 64
_MOST_ROWS = 32
_MOST_SPLITS = 32
_MOST_WEIGHTS = 2**25  # beyond which rereading x for every tile costs more than the launches saved


def _tile_k(k: int, exact: bool) -> int:
    return next((size for size in range(256 if exact else 512, 0, -64) if k % size == 0), 0)


def suits(x: jax.Array, weights: jax.Array, exact: bool) -> bool:
    n, k = weights.shape[-2:]
    tile_k = _tile_k(weights.shape[-1], exact)
    is_small = len(x) <= _MOST_ROWS and weights.size <= _MOST_WEIGHTS
    return is_small and n % _TILE_N == 0 and 0 < k <= tile_k * _MOST_SPLITS


@entry_point("exact")
def few_rows_matmul(
    x: jax.Array, weights: jax.Array, *, exact: bool = False, interpret: bool = False
) -> jax.Array:
    """From float32 `[M, B, K]` and bfloat16 `[B, N, K]`, float32 `[splits, M, B, N]`, to be added up.

    `x` is rounded to bfloat16. If `exact`, it is instead cut into three bfloat16 terms that add up to it.
    """
    rows, stack, k = x.shape
    if (
        x.dtype != jnp.float32
        or weights.dtype != jnp.bfloat16
        or weights.shape[::2] != (stack, k)
        or not suits(x, weights, exact)
    ):
        raise Unsupported(f"few_rows_matmul cannot take {describe(x)} and {describe(weights)}")
    tile_k = _tile_k(k, exact)
    n = weights.shape[1]
    return kernel(
        _multiply_tile,
        out_type=jax.ShapeDtypeStruct((k // tile_k, rows, stack, n), jnp.float32),
        scratch_types=(
            tiles.swizzled((3 if exact else 1, whole_strips(rows), tile_k), jnp.bfloat16),
            tiles.swizzled((1, _TILE_N, tile_k), jnp.bfloat16),
            Ring.barriers(1, 1),
        ),
        grid=(stack, k // tile_k, n // _TILE_N),
        grid_names=("matrix", "split", "n_tile"),
        kernel_name="few_rows_matmul",
    )(x, weights)


def _multiply_tile(
    x: Ref, weights: Ref, partials: Ref, term_tiles: Ref, stage: Ref, loaded: Ref | None
) -> None:
    matrix, split, n_tile = map(lax.axis_index, ("matrix", "split", "n_tile"))
    rows = x.shape[0]
    tile_k = stage.shape[2]
    columns = pl.ds(split * tile_k, tile_k)
    outputs = pl.ds(n_tile * _TILE_N, _TILE_N)
    strips = [(top, min(STRIP_ROWS, rows - top)) for top in range(0, rows, STRIP_ROWS)]

    ring = Ring([stage], loaded, 1, lambda _: [Window(weights, (matrix,), outputs.start, columns.start)])
    ring.start()
    for top, height in strips:
        rest = _load_strip(x.at[pl.ds(top, height), matrix, columns])
        for index in range(term_tiles.shape[0]):
            term = rest.astype(jnp.bfloat16)
            term_tiles.at[index, pl.ds(top, STRIP_ROWS)].transpose((1, 0))[...] = term
            rest -= term.astype(jnp.float32)
    fence_shared()
    (weight_tile,) = ring.wait(jnp.int32(0))

    def add_term(index: jax.Array, total: jax.Array) -> jax.Array:
        return total + tiles.product(weight_tile, term_tiles.at[index].transpose((1, 0)))

    # Unrolled, mma would hold all the terms in registers at once.
    product = lax.fori_loop(0, term_tiles.shape[0], add_term, tiles.filled((_TILE_N, term_tiles.shape[1]), 0))
    for top, height in strips:
        _store_strip(
            partials.at[split, pl.ds(top, height), matrix, outputs], product[:, top : top + STRIP_ROWS]
        )


def _load_strip(strip: Ref) -> jax.Array:
    """Up to 8 rows, transposed and padded with zeros."""
    height, width = strip.shape
    if height == STRIP_ROWS:
        return tiles.load_transposed(strip)
    tile = tiles.filled((width, STRIP_ROWS), 0)
    for row in range(height):
        values = plgpu.load(strip.at[row], layout=WGMMA.reduce(1), optimized=False)
        tile = jnp.where(tiles.indices(tile.shape, 1) == row, tiles.spread(values, tile, 0), tile)
    return tiles.for_transposing(tile)


def _store_strip(strip: Ref, tile: jax.Array) -> None:
    if strip.shape[0] == STRIP_ROWS:
        tiles.store_transposed(strip, tile)
        return
    for row in range(strip.shape[0]):
        store_uncoalesced(strip.at[row], jnp.where(tiles.indices(tile.shape, 1) == row, tile, 0).sum(axis=1))
