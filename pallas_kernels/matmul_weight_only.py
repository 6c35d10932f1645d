"""Weight-only matmuls, `x @ weights.T`, dense or one expert per row: INT4, FP4, INT8, FP8 or bfloat16.

Built for decode, where reading the weights is the whole cost. A block is one warpgroup; several share a
multiprocessor and hide each other's waits.

See `matmul_operands` for the layouts.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import cards
from pallas_kernels.launch import Ref, entry_point, kernel
from pallas_kernels.matmul_operands import Scales, Stack, bits_of, check_operands, deinterleave, shape_of
from pallas_kernels.row_tiles import DenseTiles, RowTiles, expected_load, tiles_by_expert
from pallas_kernels.tiles import store_transposed
from pallas_kernels.weight_tiles import Rows, Step, TileLoop, WeightOnlyTiling, add_splits, stages_and_blocks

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
    stack = Stack.of(weights, scales, block_rows)
    product = _multiply(x, stack, tiles, tiling)
    return product * stack.gain if stack.is_nvfp4 else product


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
    stack = Stack.of(weights, scales, block_rows)
    product = _multiply(x, stack, tiles, tiling)
    if stack.is_nvfp4:
        product *= stack.gain.at[experts].get(mode="fill", fill_value=0, wrap_negative_indices=False)[:, None]
    return product


def choose_tiling(rows: int, weights: jax.Array | jax.ShapeDtypeStruct) -> WeightOnlyTiling:
    """Return the default tiling for `rows` rows of x and weights [N, K] or [E, N, K]."""
    *stack, n, k = shape_of(weights)
    matrices, rows_per_matrix = expected_load(rows, *stack)
    tallest = 128 if cards.current().is_hopper else 64  # mma holds x in registers too
    tile_m = min(max(pl.next_power_of_2(rows_per_matrix), 8), tallest)
    # Every block reads its rows of x from the L2 afresh; with many rows, fewer and taller blocks read less.
    tile_n = 128 if tile_m >= 64 and n > 64 else 64
    # 128 bytes of each weight row per step, as long as they fit in registers beside the accumulator.
    bits = bits_of(weights)
    tile_k = min(1024 // bits, {128: 64, 64: 128}.get(tile_m, 256), pl.next_power_of_2(k))

    stages, blocks_per_multiprocessor = stages_and_blocks(tile_m, tile_n, tile_k, bits)
    multiprocessors = cards.current().multiprocessors

    n_tiles = pl.cdiv(n, tile_n)
    steps = pl.cdiv(k, tile_k)
    blocks = max(matrices, pl.cdiv(rows, tile_m)) * n_tiles
    blocks_per_wave = blocks_per_multiprocessor * multiprocessors
    if blocks >= 2 * blocks_per_wave:
        return WeightOnlyTiling(tile_m, tile_n, tile_k, stages, splits=1)

    def duration(splits: int) -> int:
        waves = pl.cdiv(blocks * splits, blocks_per_wave)
        return waves * (pl.cdiv(steps, splits) + _STEPS_TO_START_AND_STORE)

    # Split K to fill the GPU, but not so far that the partial results outweigh the weights. Of a single
    # request's experts, perhaps only one is on this device, so with few rows one tile has to fill it.
    most = max(min(k * bits // (64 * tile_m), steps), 1)
    fewest = min(pl.cdiv(multiprocessors, n_tiles), most) if rows <= 16 else 1
    return WeightOnlyTiling(tile_m, tile_n, tile_k, stages, min(range(fewest, most + 1), key=duration))


def _multiply(x: jax.Array, stack: Stack, tiles: RowTiles, tiling: WeightOnlyTiling) -> jax.Array:
    _, n, k = stack.shape
    n_tiles = pl.cdiv(n, tiling.tile_n)
    steps = pl.cdiv(k, tiling.tile_k)
    steps_per_split = pl.cdiv(steps, tiling.splits)
    splits = pl.cdiv(steps, steps_per_split)
    if stack.codes.dtype == jnp.int4:
        x = deinterleave(x)  # as the kernel does to nibbles, which it takes to have been interleaved

    def weight_only_matmul(x: Ref, stack: Stack, tables: tuple[Ref, ...], partials: Ref) -> None:
        tile, split, n_tile = map(lax.axis_index, ("tile", "split", "n_tile"))

        @pl.when(tile < tiles.count_in_use(tables))
        def _() -> None:
            expert, first_row = tiles.locate(tables, tile)

            def locate(step: jax.Array) -> Step:
                return Step(first_row, expert, split * steps_per_split + step)

            (product,) = TileLoop(x, [Rows(stack, n_tile)], tiling, locate).products(steps_per_split)
            rows = pl.ds(tile * tiling.tile_m, tiling.tile_m)
            store_transposed(partials.at[split, rows, pl.ds(n_tile * tiling.tile_n, tiling.tile_n)], product)

    partials = kernel(
        weight_only_matmul,
        out_type=jax.ShapeDtypeStruct((splits, tiles.result_rows, n_tiles * tiling.tile_n), jnp.float32),
        grid=(tiles.count, splits, n_tiles),
        grid_names=("tile", "split", "n_tile"),
    )(tiles.arrange(x.astype(jnp.bfloat16)), stack, tiles.tables)
    # Restoring before the sum touches only the rows that were asked for.
    return add_splits(jax.vmap(tiles.restore)(partials[..., :n]))
