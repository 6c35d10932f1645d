"""Weight-only matmuls, `x @ weights.T`: INT4, INT8, FP8 or bfloat16 weights, dense or one expert per row.

Built for decode, where reading the weights is the whole cost. A block is one warpgroup; several share a
multiprocessor and hide each other's waits.

See `matmul_operands` for the layouts.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import cards
from pallas_kernels.launch import Ref, entry_point, kernel
from pallas_kernels.matmul_operands import Scales, check_operands
from pallas_kernels.row_tiles import DenseTiles, RowTiles, expected_load, tiles_by_expert
from pallas_kernels.weight_tiles import Step, TileLoop, WeightOnlyTiling, add_splits, store_transposed

# A block's fixed cost, in pipeline steps. An estimate, not a measurement.
_STEPS_TO_START_AND_STORE = 3


@entry_point("block_rows", "tiling")
def matmul(
    x: jax.Array,
    weights: jax.Array,
    scales: Scales,
    *,
    block_rows: int = 128,
    tiling: WeightOnlyTiling | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Return float32 [M, N] from `x` [M, K] and `weights` [N, K].

    `x` and the dequantised weights are rounded to bfloat16, and their products summed in float32.
    `block_rows` is the height of an FP8 scale block; other formats ignore it.
    """
    check_operands(x, weights, scales, None, block_rows)
    tiling = tiling or choose_tiling(x.shape[0], weights)
    tiles = DenseTiles(x.shape[0], tiling.tile_m)
    scales = jax.tree.map(lambda array: array[None], scales)
    return _multiply(x, weights[None], scales, tiles, tiling, block_rows)


@entry_point("block_rows", "tiling")
def grouped_matmul(
    x: jax.Array,
    weights: jax.Array,
    scales: Scales,
    experts: jax.Array,
    *,
    block_rows: int = 128,
    tiling: WeightOnlyTiling | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Like `matmul`, but `weights` is [E, N, K] and row m is multiplied by `weights[experts[m]]`.

    Rows come in any order, and only the experts in use are read. An id outside [0, E), such as -1,
    gives a row of zeros.
    """
    check_operands(x, weights, scales, experts, block_rows)
    tiling = tiling or choose_tiling(x.shape[0], weights)
    tiles = tiles_by_expert(experts, weights.shape[0], tiling.tile_m)
    return _multiply(x, weights, scales, tiles, tiling, block_rows)


def choose_tiling(rows: int, weights: jax.Array | jax.ShapeDtypeStruct) -> WeightOnlyTiling:
    """Return the default tiling for `rows` rows of x and weights [N, K] or [E, N, K]."""
    *stack, n, k = weights.shape
    matrices, rows_per_matrix = expected_load(rows, *stack)
    tile_m = min(max(pl.next_power_of_2(rows_per_matrix), 8), 128)
    # Every block reads its rows of x from the L2 afresh; with many rows, fewer and taller blocks read less.
    tile_n = 128 if tile_m >= 64 and n > 64 else 64
    # 128 bytes of each weight row per step, as long as they fit in registers beside the accumulator.
    bits = jax.dtypes.itemsize_bits(weights.dtype)
    tile_k = min(1024 // bits, {128: 64, 64: 128}.get(tile_m, 256), pl.next_power_of_2(k))

    blocks_per_multiprocessor = 4 if tile_m <= 16 else 2
    stage_bytes = tile_k * (tile_n * bits // 8 + tile_m * 2)
    stages = min(max(208 * 1024 // blocks_per_multiprocessor // stage_bytes, 2), 4)

    n_tiles = pl.cdiv(n, tile_n)
    steps = pl.cdiv(k, tile_k)
    blocks = max(matrices, pl.cdiv(rows, tile_m)) * n_tiles
    blocks_per_wave = blocks_per_multiprocessor * cards.current().multiprocessors
    if blocks >= 2 * blocks_per_wave:
        return WeightOnlyTiling(tile_m, tile_n, tile_k, stages, splits=1)

    def duration(splits: int) -> int:
        waves = pl.cdiv(blocks * splits, blocks_per_wave)
        return waves * (pl.cdiv(steps, splits) + _STEPS_TO_START_AND_STORE)

    # Split K to fill the GPU, but not so far that the partial results outweigh the weights. Of a single
    # request's experts, perhaps only one is on this device, so with few rows one tile has to fill it.
    most = max(min(k * bits // (64 * tile_m), steps), 1)
    fewest = min(pl.cdiv(cards.current().multiprocessors, n_tiles), most) if rows <= 16 else 1
    return WeightOnlyTiling(tile_m, tile_n, tile_k, stages, min(range(fewest, most + 1), key=duration))


def _multiply(
    x: jax.Array,
    weights: jax.Array,
    scales: Scales,
    tiles: RowTiles,
    tiling: WeightOnlyTiling,
    block_rows: int,
) -> jax.Array:
    _, n, k = weights.shape
    steps = pl.cdiv(k, tiling.tile_k)
    steps_per_split = pl.cdiv(steps, tiling.splits)
    splits = pl.cdiv(steps, steps_per_split)

    def weight_only_matmul(x: Ref, weights: Ref, scales: Ref, tables: tuple[Ref, ...], partials: Ref) -> None:
        tile, split, n_tile = map(lax.axis_index, ("tile", "split", "n_tile"))

        @pl.when(tile < tiles.count_in_use(tables))
        def _() -> None:
            expert, first_row = tiles.locate(tables, tile)
            loop = TileLoop(x.at[pl.ds(first_row, tiling.tile_m)], weights, scales, tiling, block_rows)
            (product,) = loop.products(
                (n_tile,), steps_per_split, lambda step: Step(0, expert, split * steps_per_split + step)
            )
            rows = pl.ds(tile * tiling.tile_m, tiling.tile_m)
            store_transposed(partials.at[split, rows, pl.ds(n_tile * tiling.tile_n, tiling.tile_n)], product)

    partials = kernel(
        weight_only_matmul,
        compiler_params=plgpu.CompilerParams(),
        out_type=jax.ShapeDtypeStruct((splits, tiles.result_rows, n), jnp.float32),
        grid=(tiles.count, splits, pl.cdiv(n, tiling.tile_n)),
        grid_names=("tile", "split", "n_tile"),
    )(tiles.arrange(x.astype(jnp.bfloat16)), weights, scales, tiles.tables)
    # Restoring before the sum touches only the rows that were asked for.
    return add_splits(jax.vmap(tiles.restore)(partials))
