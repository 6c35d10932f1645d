"""How the FP8 matmuls are cut into tiles."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import cards
from pallas_kernels.row_tiles import expected_load


@dataclass(frozen=True)
class Fp8Tiling:
    """How a matmul is cut into tiles. The default is `choose_fp8_tiling`'s; a benchmark can pass others."""

    tile_m: int  # rows of x per tile
    tile_n: int  # rows of the weights per tile
    stages: int  # steps of 128 columns in flight
    band: int = 16  # row tiles that sweep the weights together, sharing them through the L2
    blocks: int = cards.H100.multiprocessors  # on Hopper. Other cards have a block for each tile.

    def __post_init__(self) -> None:
        sizes_fit = self.tile_m in (64, 128) and self.tile_n in (128, 256)
        if not sizes_fit or min(self.stages, self.band, self.blocks) < 1:
            raise ValueError(
                f"tile_m must be 64 or 128, tile_n 128 or 256, and the rest positive, got {self}"
            )


def choose_fp8_tiling(rows: int, weights: jax.Array | jax.ShapeDtypeStruct) -> Fp8Tiling:
    """Return the default tiling for `rows` rows of x and weights [N, K] or [E, N, K]."""
    if not cards.current().is_hopper:  # one warpgroup has the registers for no more
        return Fp8Tiling(64, 128, stages=2)
    *stack, n, _ = weights.shape
    matrices, rows_per_matrix = expected_load(rows, *stack)
    tile_m = 64 if rows_per_matrix <= 64 else 128
    row_tiles = max(matrices, pl.cdiv(rows, tile_m))

    def duration(tile_n: int) -> int:
        return pl.cdiv(row_tiles * pl.cdiv(n, tile_n), cards.current().multiprocessors) * tile_n

    # A wide tile reads a quarter less from the L2 per product, which is worth a somewhat emptier last wave.
    # In a single wave it has no next tile to overlap its stores with, and JAX 0.11.2 can spill it.
    if 256 < duration(256) <= 4 * duration(128) / 3:
        return Fp8Tiling(tile_m, 256, stages=4)
    return Fp8Tiling(tile_m, 128, stages=5)


def tile_at(
    index: jax.Array, row_tiles: jax.Array | int, n_tiles: int, band: int
) -> tuple[jax.Array, jax.Array]:
    """Return the row tile and the N tile to do `index`-th: down a band of row tiles, then across it."""
    band_start = lax.div(index, band * n_tiles) * band
    within_band = lax.rem(index, band * n_tiles)
    height = jnp.minimum(band, row_tiles - band_start)
    return band_start + lax.rem(within_band, height), lax.div(within_band, height)
