"""Block-scaled FP8 x FP8 matmuls on the FP8 tensor cores, `x @ weights.T`, dense or one expert per row.

Built for prefill, where arithmetic is the whole cost. The tensor cores accumulate FP8 products in fewer
bits than float32, so every 128 columns, where the scales change anyway, the product moves to a float32 total.

See `matmul_operands` for the layouts.
"""

import jax
import jax.numpy as jnp

from pallas_kernels import cards, matmul_fp8_mma, matmul_fp8_wgmma
from pallas_kernels.launch import Unsupported, entry_point
from pallas_kernels.matmul_fp8_tiling import Fp8Tiling, choose_fp8_tiling
from pallas_kernels.matmul_operands import FP8_BLOCK_COLUMNS, Stack, check_operands
from pallas_kernels.row_tiles import DenseTiles, RowTiles, tiles_by_expert

_FP8_MAX = 448.0


@entry_point("block_rows", "tiling")
def fp8_matmul(
    x: jax.Array,
    weights: jax.Array,
    scales: jax.Array,
    *,
    block_rows: int = 128,
    tiling: Fp8Tiling | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Return float32 [M, N] from `x` [M, K], rounded by `quantize_activations`, and `weights` [N, K]."""
    _check_fp8_operands(x, weights, scales, None, block_rows)
    tiling = tiling or choose_fp8_tiling(x.shape[0], weights)
    tiles = DenseTiles(x.shape[0], tiling.tile_m)
    return _multiply(x, Stack.of(weights, scales, block_rows), tiles, tiling)


@entry_point("block_rows", "tiling")
def grouped_fp8_matmul(
    x: jax.Array,
    weights: jax.Array,
    scales: jax.Array,
    experts: jax.Array,
    *,
    block_rows: int = 128,
    tiling: Fp8Tiling | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Like `fp8_matmul`, but `weights` is [E, N, K] and row m is multiplied by `weights[experts[m]]`.

    Rows come in any order, and only the experts in use are read. An id outside [0, E), such as -1,
    gives a row of zeros.
    """
    _check_fp8_operands(x, weights, scales, experts, block_rows)
    tiling = tiling or choose_fp8_tiling(x.shape[0], weights)
    tiles = tiles_by_expert(experts, weights.shape[0], tiling.tile_m)
    return _multiply(x, Stack.of(weights, scales, block_rows), tiles, tiling)


def quantize_activations(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return `x` [M, K] as e4m3, padded with zeros to whole blocks of 128 columns, and its scales.

    The scales are float32 [M, blocks]: a block's largest magnitude over 448, or 1 for a block of zeros.
    """
    rows, k = x.shape
    padded = jnp.pad(x.astype(jnp.float32), ((0, 0), (0, -k % FP8_BLOCK_COLUMNS)))
    blocks = padded.reshape(rows, -1, FP8_BLOCK_COLUMNS)
    scales = jnp.max(jnp.abs(blocks), axis=-1) / _FP8_MAX
    scales = jnp.where(scales == 0, 1.0, scales)
    # The cast turns an overflow into NaN.
    values = jnp.clip(blocks / scales[..., None], -_FP8_MAX, _FP8_MAX).astype(jnp.float8_e4m3fn)
    return values.reshape(rows, -1), scales


def _check_fp8_operands(
    x: jax.Array, weights: jax.Array, scales: jax.Array, experts: jax.Array | None, block_rows: int
) -> None:
    if weights.dtype != jnp.float8_e4m3fn:
        raise Unsupported(f"weights must be float8_e4m3fn, got {weights.dtype}")
    check_operands(x, weights, scales, experts, block_rows)
    if block_rows == 1:
        raise Unsupported("FP8 activations need block_rows of 64 or 128; `matmul` takes a scale for each row")


def _multiply(x: jax.Array, stack: Stack, tiles: RowTiles, tiling: Fp8Tiling) -> jax.Array:
    values, scales = quantize_activations(tiles.arrange(x))
    multiply = matmul_fp8_wgmma.multiply if cards.current().is_hopper else matmul_fp8_mma.multiply
    return tiles.restore(multiply(values, scales.T, stack, tiles, tiling))
