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


def rotate_queries(query_tile: Ref, matrix: Ref, together: int) -> list[jax.Array]:
    """In place, and not normalised. Returns the result as well, in float32 bands of `[64, queries]`."""
    held = plgpu.load(matrix, layout=WGMMA, optimized=False)
    pieces = (query_tile.at[:, pl.ds(left, SIDE)] for left in range(0, query_tile.shape[1], SIDE))
    bands = across_bands([tiles.product(held, piece.transpose((1, 0))) for piece in pieces], together)
    query_tile.transpose((1, 0))[...] = tiles.for_transposing(jnp.concatenate(bands).astype(query_tile.dtype))
    fence_shared()
    return bands


def output_scratch(queries: int) -> Any:
    return [tiles.swizzled((queries, SIDE), jnp.bfloat16)] * 2


def rotate_output(matrix: Ref, scratch: list[Ref], band: jax.Array) -> jax.Array:
    """Float32 `[64, queries]`. It is multiplied as two bfloat16 parts, which keep 16 bits of it."""
    held = plgpu.load(matrix, layout=WGMMA, optimized=False)
    for part in scratch:
        rounded = band.astype(part.dtype)
        part.transpose((1, 0))[...] = tiles.for_transposing(rounded)
        band -= rounded.astype(jnp.float32)
    fence_shared()
    high, low = (tiles.product(held, part.transpose((1, 0))) for part in scratch)
    return high + low
