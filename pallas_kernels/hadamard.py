"""The rotation of `IntegerPages`, done to queries on their way in and to outputs on their way out.

64 columns are rotated by a product with a matrix of 1 and -1, which also puts them in the order in which
`latent_tiles` gives a page's. For 128 columns, one sum and one difference do the rest.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import tiles
from pallas_kernels.launch import Ref, fence_shared
from pallas_kernels.tiles import WGMMA

SIDE = 64


def signs(rows: np.ndarray, columns: np.ndarray, dtype: Any) -> jax.Array:
    """These rows and columns of the matrix."""
    return jnp.asarray((-1.0) ** np.bitwise_count(rows[:, None] & columns), dtype)


def across_bands(bands: list[jax.Array], together: int) -> list[jax.Array]:
    """The last stage, for bands of 64 columns of which `together` columns are rotated together."""
    if together == SIDE:
        return bands
    pairs = zip(bands[::2], bands[1::2], strict=True)
    return [band for first, second in pairs for band in (first + second, first - second)]


def each_run_times(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """Outside a kernel: each 64 columns times the matrix, in float32."""
    runs = x.astype(jnp.float32).reshape(-1, SIDE)
    return jnp.dot(runs, matrix.astype(jnp.float32), precision="highest").reshape(x.shape)


def rotated_queries(query_tile: Ref, matrix: Ref, together: int) -> list[jax.Array]:
    """Not normalised, in float32 bands of `[64, queries]`."""
    held = plgpu.load(matrix, layout=WGMMA, optimized=False)
    pieces = (query_tile.at[:, pl.ds(left, SIDE)] for left in range(0, query_tile.shape[1], SIDE))
    return across_bands([tiles.product(held, piece.transpose((1, 0))) for piece in pieces], together)


def output_scratch(matrix: jax.Array | None, queries: int) -> list[Any]:
    return [] if matrix is None else [tiles.swizzled((queries, SIDE), matrix.dtype)] * 2


def rotate_output(matrix: Ref | None, scratch: list[Ref], band: jax.Array) -> jax.Array:
    """Float32 `[64, queries]`. It is multiplied as two bfloat16 parts, which keep 16 bits of it."""
    if matrix is None:
        return band
    held = plgpu.load(matrix, layout=WGMMA, optimized=False)
    for part in scratch:
        rounded = band.astype(part.dtype)
        tiles.store_by_query(part, rounded)
        band -= rounded.astype(jnp.float32)
    fence_shared()
    high, low = (tiles.product(held, part.transpose((1, 0))) for part in scratch)
    return high + low
